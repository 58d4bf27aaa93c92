"""Measures this machine's CPU.

It times training steps of a few plain stacks, and finds the figures with which the cost model comes
closest to those times.
"""

import timeit
from collections.abc import Sequence

import jax
import numpy as np
from scipy.optimize import nnls

from partition.benchmark.steps import time_steps
from partition.dsl import Conv, Dense, Local, sequential
from partition.hardware.machine import cores
from partition.hardware.presets import Hardware
from partition.planning.cost.seconds import Seconds
from partition.planning.making import plan
from partition.planning.plans import Plan
from partition.runtime.mesh.devices import PART, along, device_memory, part_mesh

# A shape, a layer, a depth and a batch size: bound by arithmetic, weights, values and overhead.
_STACKS = [
    ((1024,), Dense(1024), 4, 1024),
    ((20, 20, 32), Local(32, 5), 3, 256),
    ((96, 96, 32), Conv(32, 3), 4, 2),
    ((64, 64, 16), Local(16, 5), 3, 8),
    ((128, 128, 4), Local(4, 3, activation="relu"), 4, 128),
    ((28, 28, 4), Local(4, 3, activation="relu"), 3, 128),
    ((4, 4, 2), Local(2, 3, activation="relu"), 12, 4),
    ((4, 4, 2), Local(2, 3, activation="relu"), 1, 4),
]
_FITTED = "flops", "memory_bandwidth", "link_latency", "layer_latency", "step_latency"


def probes(hardware: Hardware | None = None) -> list[Plan]:
    return [
        plan(sequential(shape, *[layer] * n, Dense(1)), devices, batch, hardware=hardware)
        for shape, layer, n, batch in _STACKS
        for devices in (1, 2)
    ]


def calibrate(seconds: float = 1) -> Hardware:
    """It needs two CPU devices, and times each stack for that long."""
    return fitted([time_steps(each, seconds)[0] for each in probes()])


def fitted(times: Sequence[float]) -> Hardware:
    """Given the seconds of the `probes`."""
    known = {"memory": device_memory() / cores(), "link_bandwidth": _link()}
    ones = dict.fromkeys(_FITTED, 1) | {"step_latency": 0, "devices_per_host": cores()}
    plans = probes(Hardware("cpu", **known | ones))
    waits = np.array([np.sum([*each.costs.seconds().values()], 0) for each in plans])
    fed = [min(each.devices, cores()) for each in plans]
    shares = np.column_stack([waits, fed]) / np.array(times)[:, None]  # for relative errors
    terms = np.delete(shares, links := Seconds._fields.index("links"), 1)
    factors = nnls(terms / terms.max(0), 1 - shares[:, links])[0] / terms.max(0)
    flop, byte, *latencies = factors
    found = 1 / max(flop, 1e-15), 1 / max(byte, 1e-15), *latencies
    figures = known | dict(zip(_FITTED, found, strict=True))
    rounded = {key: float(f"{value:.2g}") for key, value in figures.items()}
    return Hardware("cpu", **rounded, devices_per_host=cores())


def _link(size: int = 8 << 20) -> float:
    """The bytes a second at which two devices swap messages."""
    sharding = along(part_mesh(2), PART)

    @jax.jit
    @jax.shard_map(mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)
    def swap(x: jax.Array) -> jax.Array:
        return jax.lax.ppermute(x, PART, [(0, 1), (1, 0)])

    x = jax.device_put(np.ones(2 * size // 4, np.float32), sharding)
    return size / min(timeit.repeat(lambda: swap(x).block_until_ready(), number=1, repeat=200))
