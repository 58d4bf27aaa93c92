"""The GPU that kernels are made for. Nothing of CUDA is loaded before one is asked for."""

import ctypes
from dataclasses import dataclass
from functools import cache

import jax
from jax.sharding import AbstractMesh, Mesh

from partition.errors import UsageError
from partition.kernels.cuda.nvrtc import compile_tile, library
from partition.kernels.cuda.tiles import Kernel
from partition.kernels.libraries import built_library

_OLDEST = 80  # the first with TF32 and asynchronous copies
_TARGET = "partition_cuda"


@dataclass(frozen=True)
class Card:
    architecture: int
    device: jax.Device | None  # None for one that is only compiled for
    timed: bool = True  # not in a program of several processes, which must all compile the same
    target: str = _TARGET  # the launcher's name in XLA

    def compile(self, tile: Kernel) -> bytes:
        return compile_tile(tile, self.architecture).cubin


def find_card(mesh: Mesh | AbstractMesh) -> Card:
    devices = [*mesh.devices.flat] if isinstance(mesh, Mesh) else []
    here = [device for device in devices if device in jax.local_devices()]
    first = next(iter(here or devices), None)
    generation = getattr(first, "compute_capability", "").replace(".", "")
    if not generation.isdigit() or int(generation) < _OLDEST:
        found = f"devices are {first.device_kind!r}" if first else "mesh names no devices"
        raise UsageError(
            f"kernel is 'cuda', which needs NVIDIA GPUs of compute capability 8.0 or later, but "
            f"the {found}; use kernel='auto'"
        )
    library()
    _register()
    if here:
        open_driver("libcuda.so.1")
    return Card(int(generation), first if here else None, timed=len(here) == len(devices))


def launcher() -> ctypes.CDLL:
    if not (built := built_library("cuda")):
        raise UsageError(
            "kernel is 'cuda', but partition was installed without a C++ compiler; install GCC or "
            "Clang and then reinstall jax-partition, or use kernel='auto'"
        )
    return built


@cache
def open_driver(path: str) -> None:
    function = launcher().partition_open_driver
    function.restype = ctypes.c_char_p
    if reason := function(path.encode()):
        raise UsageError(
            f"kernel is 'cuda', but NVIDIA's driver cannot be used ({reason.decode()}); "
            "use kernel='auto'"
        )


@cache
def _register() -> None:
    stages = {
        stage: jax.ffi.pycapsule(getattr(launcher(), f"partition_{stage}"))
        for stage in ("initialize", "execute")
    }
    jax.ffi.register_ffi_target(_TARGET, stages, platform="CUDA")
