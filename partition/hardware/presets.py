"""The machines that a plan's costs are predicted for."""

import math
import numbers
from dataclasses import dataclass, fields

from partition.errors import UsageError, check_name, whole_number


def _gpu(flops: float, memory: float, bandwidth: float, link: float) -> dict[str, float]:
    """Eight on NVLink, with an InfiniBand port each. JAX multiplies float32 in TF32 there."""
    device = {"flops": flops, "memory": memory, "memory_bandwidth": bandwidth}
    device |= {"layer_latency": 30e-6, "step_latency": 25e-6}
    links = {"link_bandwidth": link, "network_bandwidth": 50e9}
    return device | links | {"devices_per_host": 8, "link_latency": 5e-6, "network_latency": 15e-6}


def _tpu(flops: float, memory: float, bandwidth: float, link: float) -> dict[str, float]:
    """The same links join all chips of a slice. JAX multiplies float32 in bfloat16 there."""
    return _gpu(flops, memory, bandwidth, link) | {
        "devices_per_host": 4,
        "network_bandwidth": link,
        "network_latency": 5e-6,
    }


# Accelerators have their makers' peaks. Latencies, and the CPU's network, are round guesses.
PRESETS: dict[str, dict[str, float]] = {
    # One core of an EPYC with AVX-512, as `partition calibrate` measures it.
    "cpu": {
        "flops": 170e9,
        "memory": 12e9,
        "memory_bandwidth": 20e9,
        "layer_latency": 11e-6,
        "step_latency": 230e-6,
        "devices_per_host": 2,
        "link_bandwidth": 12e9,
        "link_latency": 17e-6,
        "network_bandwidth": 1.25e9,
        "network_latency": 50e-6,
    },
    "a100": _gpu(156e12, 80e9, 2000e9, 300e9) | {"network_bandwidth": 25e9},
    "h100": _gpu(495e12, 80e9, 3350e9, 450e9),
    "h200": _gpu(495e12, 141e9, 4800e9, 450e9),
    "tpu-v4": _tpu(275e12, 32e9, 1200e9, 45e9),
    "tpu-v5e": _tpu(197e12, 16e9, 819e9, 45e9),
    "tpu-v5p": _tpu(459e12, 95e9, 2765e9, 90e9),
}


@dataclass(frozen=True, init=False, repr=False)
class Hardware:
    """A preset, with any of its figures changed. They are for one device, in bytes and seconds.

    Links join the devices of one host, and the network joins hosts. A "cpu" device is a core, and
    where a host has fewer devices than cores, they share all of its speed and memory.

    >>> Hardware("h100", devices_per_host=4) == Hardware("h100,devices_per_host=4")
    True
    >>> Hardware("tpu-v5e").memory
    16000000000.0
    """

    name: str
    flops: float
    memory: float
    memory_bandwidth: float
    layer_latency: float
    step_latency: float
    devices_per_host: int
    link_bandwidth: float
    link_latency: float
    network_bandwidth: float
    network_latency: float

    def __init__(self, name: str = "cpu", **figures: float) -> None:
        name, *written = map(str.strip, name.split(",")) if isinstance(name, str) else [name]
        check_name("hardware", name, PRESETS)
        object.__setattr__(self, "name", name)
        for key, value in (PRESETS[name] | dict(map(_read, written)) | figures).items():
            check_name("hardware", key, PRESETS[name])
            object.__setattr__(self, key, _check(key, value))

    def __str__(self) -> str:
        """The text that `--hardware` takes."""
        return _text(self, PRESETS[self.name])

    def __repr__(self) -> str:
        return f"Hardware({str(self)!r})"


def _text(hardware: Hardware, left_out: dict[str, float]) -> str:
    figures = ((field.name, getattr(hardware, field.name)) for field in fields(hardware)[1:])
    changed = [f"{k}={_write(v)}" for k, v in figures if v != left_out.get(k)]
    return ",".join([hardware.name, *changed])


def in_full(hardware: Hardware) -> str:
    """As `str` gives it, but with every figure."""
    return _text(hardware, {})


def platform_of(hardware: Hardware) -> str:
    """As JAX's devices name it."""
    return "cpu" if hardware.name == "cpu" else "tpu" if hardware.name.startswith("tpu") else "gpu"


def usable_share(hardware: Hardware) -> float:
    """Of its memory, which JAX takes by default."""
    return 0.75 if platform_of(hardware) == "gpu" else 1


def speed_in(hardware: Hardware, dtype: str) -> float:
    return hardware.flops * (2 if platform_of(hardware) == "gpu" and dtype == "bfloat16" else 1)


def share_of_a_host(hardware: Hardware, devices: int) -> float:
    """How many devices' arithmetic and memory each one has, if only `devices` are in use."""
    return max(hardware.devices_per_host / devices, 1) if hardware.name == "cpu" else 1


def as_hardware(given: Hardware | str | None) -> Hardware:
    return given if isinstance(given, Hardware) else Hardware("cpu" if given is None else given)


def _read(text: str) -> tuple[str, float]:
    key, _, value = text.partition("=")
    try:
        return key.strip(), int(value) if value.strip().isdecimal() else float(value)
    except ValueError:
        raise UsageError(
            f"hardware has {text!r}; after the preset, give figures in bytes and seconds, as in "
            "'h100,memory=40e9,devices_per_host=4'"
        ) from None


def _write(value: float) -> str:
    return f"{value:g}" if isinstance(value, float) and float(f"{value:g}") == value else str(value)


def _check(key: str, value: float) -> float:
    if key == "devices_per_host":
        return whole_number(f"hardware: {key}", value)
    least = 0 if key.endswith("latency") else 1
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and least <= value < math.inf):
        raise UsageError(
            f"hardware: {key} is {value!r}; give a number, {least} or more, in bytes and seconds"
        )
    return float(value)
