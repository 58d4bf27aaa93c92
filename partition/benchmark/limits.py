"""The most that the devices can do, as measured now, and the least that a step asks of them."""

import math
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp

from partition.hardware.machine import cores
from partition.kernels.cpu import backend as native
from partition.planning.cost.memory import untouched_bytes
from partition.planning.plans import Plan
from partition.runtime.mesh.devices import PART, along, part_mesh

_TRIES = 10
_SPIN = 1 << 31  # multiply-adds, which take a core some tens of milliseconds
_STREAMED = 1 << 27  # floats, far more than a cache holds
# A weight is read by the forward pass. Then it and its Adagrad sum are each read and written.
_BYTES_A_WEIGHT = 20


class StepWork(NamedTuple):
    flops: float
    bytes: float


class Limits(NamedTuple):
    """The most arithmetic and memory traffic in one second."""

    flops: float
    bytes: float

    def seconds(self, work: StepWork) -> float:
        return max(work.flops / self.flops, work.bytes / self.bytes)

    def or_higher(self, other: "Limits") -> "Limits":
        """Noise can only lower a measured limit."""
        return Limits(*map(max, self, other))


def step_work(plan: Plan) -> StepWork:
    """Only the products with weights count, and no gradient that training does not need."""
    flow, multiply_adds = plan.dataflow, 0.0
    for node in (x for x in flow.primitives if x.mixes):
        passes = 2 + (node.source.name in flow.learned)
        multiply_adds += passes * node.times * node.multiply_adds
    ends = [*flow.inputs, *map(flow.nodes.__getitem__, flow.output_names)]
    values = sum(x.sites * x.features for x in ends) * plan.batch_size  # of at least a byte each
    places = plan.placements.values()
    untouched = sum(untouched_bytes(place, plan.batch_size) for place in places) * plan.devices // 4
    moved = _BYTES_A_WEIGHT * (plan.model.num_parameters - untouched) + values
    return StepWork(2 * multiply_adds * plan.batch_size, moved)


def measure_limits(devices: int, dtype: str = "float32") -> Limits:
    """Of that many accelerators, or of all the cores that this process may use."""
    if jax.default_backend() != "cpu":
        return Limits(_multiplying(devices, 8192, dtype), _streaming(devices, devices * _STREAMED))
    flops = _spinning() if native.builds() else _multiplying(1, 2048, "float32")
    return Limits(flops, _streaming(1, _STREAMED))


def _fastest(action: Callable[[], object]) -> float:
    return min(timeit.repeat(action, number=1, repeat=_TRIES))


def _spinning() -> float:
    count = cores()
    with ThreadPoolExecutor(count) as pool:
        seconds = _fastest(lambda: [*pool.map(native.spin, [_SPIN] * count, timeout=600)])
    return 2 * _SPIN * count / seconds


def _ones(devices: int, shape: tuple[int, ...], dtype: str) -> jax.Array:
    mesh = part_mesh(devices)
    return jnp.ones((devices, *shape), dtype, device=along(mesh, PART))


def _multiplying(devices: int, side: int, dtype: str) -> float:
    x, square = _ones(devices, (side, side), dtype), jax.jit(lambda x: x @ x)
    return 2 * devices * math.pow(side, 3) / _fastest(lambda: square(x).block_until_ready())


def _streaming(devices: int, floats: int) -> float:
    """In place, so that no fresh memory is mapped. Reading and writing both count."""
    held = [_ones(devices, (floats // devices,), "float32")]
    bump = jax.jit(lambda x: x + 1, donate_argnums=0)
    return 8 * floats / _fastest(lambda: held.append(bump(held.pop()).block_until_ready()))
