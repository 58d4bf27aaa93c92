"""Meshes of accelerators that are not there, on which a step can be compiled but not run."""

import math
import os
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies
from jax.sharding import Mesh

from partition.errors import UsageError
from partition.hardware.presets import Hardware, platform_of
from partition.runtime.mesh.devices import PART


class _Card(NamedTuple):
    """What XLA asks about a GPU, besides the figures of its preset."""

    generation: int
    multiprocessors: int
    lanes: int  # of float32, in each
    shared_kib: int  # likewise
    cache_mib: int
    gigahertz: float


_HOPPER = _Card(9, 132, 128, 228, 50, 1.98)
_CARDS = {"a100": _Card(8, 108, 64, 164, 40, 1.41), "h100": _HOPPER, "h200": _HOPPER}
# libtpu's name, the axes of a slice, and the most chips.
_SLICES = {"tpu-v4": ("v4", 3, 2048), "tpu-v5e": ("v5e", 2, 256), "tpu-v5p": ("v5", 3, 4096)}
_COMPILERS = {"gpu": ("jax_cuda12_plugin", "jax_cuda13_plugin"), "tpu": ("libtpu",)}


def absent_mesh(hardware: Hardware, devices: int) -> Mesh | None:
    """If their compiler is installed."""
    platform = platform_of(hardware)
    if not any(map(find_spec, _COMPILERS.get(platform, ()))):
        return None
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # or libtpu asks a cloud's metadata server who it is
    jax.devices()  # which loads the plug-ins
    options = (_slice if platform == "tpu" else _hosts)(hardware, devices)
    return Mesh(topologies.get_topology_desc(**options).devices[:devices], (PART,))


def _slice(hardware: Hardware, devices: int) -> dict[str, Any]:
    """The smallest slice with that many chips whose sides are powers of two."""
    generation, axes, most = _SLICES[hardware.name]
    if devices > most:
        raise UsageError(
            f"devices is {devices:,}, but a slice of {hardware.name} can be compiled for with at "
            f"most {most:,} chips; use fewer for one replica"
        )
    doublings = max((devices - 1).bit_length(), 2)
    sides = [2 ** ((doublings + axis) // axes) for axis in range(axes)]
    if sides[0] == 1:  # one host's four chips lie in the first two axes
        sides.reverse()
    name = f"{generation}:{'x'.join(map(str, sides))}"
    # Where a chip has two cores, they work as one device.
    cores = {"chip_config_name": "megacore"} if axes == 3 else {}
    return {"topology_name": name, "platform": "tpu"} | cores


def _hosts(hardware: Hardware, devices: int) -> dict[str, Any]:
    each = min(devices, hardware.devices_per_host)
    return {
        "topology_name": hardware.name,
        "platform": "cuda",
        "topology": f"1x{math.ceil(devices / each)}x{each}",
        "target_config": _describe(hardware),
    }


def _describe(hardware: Hardware) -> str:
    card = _CARDS[hardware.name]
    figures = {
        "cuda_compute_capability": f"{{ major: {card.generation} }}",
        "core_count": card.multiprocessors,
        "fpus_per_core": card.lanes,
        "clock_rate_ghz": card.gigahertz,
        "device_memory_size": int(hardware.memory),
        "memory_bandwidth": int(hardware.memory_bandwidth),
        "l2_cache_size": card.cache_mib << 20,
        "shared_memory_per_core": card.shared_kib << 10,
        "shared_memory_per_block_optin": (card.shared_kib - 1) << 10,
        "shared_memory_per_block": 48 << 10,
        "registers_per_core_limit": 1 << 16,
        "registers_per_block_limit": 1 << 16,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    device = " ".join(f"{name}: {value}" for name, value in figures.items())
    versions = "runtime_version { major: 12 minor: 9 } dnn_version_info { major: 9 minor: 10 }"
    return f'platform_name: "CUDA" {versions} gpu_device_info {{ {device} }}'
