"""Measures this machine, and prints the text that `--hardware` takes for it. It takes minutes.

It times training steps of a few plain stacks, and finds the figures with which the cost model comes
closest to those times.
"""

import os
import tempfile
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from scipy.optimize import nnls
from timing import seconds

import partition as pt
from partition.runtime.mesh.devices import PART, along, device_memory, part_mesh
from partition.training.examples.feeding import Feeder
from partition.training.stepping.step import TrainingStep
from partition.verification.probe import probe_job, random_batch

ROUNDS = 3

# A shape, a layer, a depth and a batch size: bound by arithmetic, weights, values and overhead.
STACKS = [
    ((1024,), pt.Dense(1024), 4, 1024),
    ((20, 20, 32), pt.Local(32, 5), 3, 256),
    ((64, 64, 16), pt.Local(16, 5), 3, 8),
    ((128, 128, 4), pt.Local(4, 3, activation="relu"), 4, 128),
    ((4, 4, 2), pt.Local(2, 3, activation="relu"), 8, 4),
]


def probes(hardware: pt.Hardware | None = None) -> list[pt.Plan]:
    return [
        pt.plan(pt.sequential(shape, *[layer] * n, pt.Dense(1)), devices, batch, hardware=hardware)
        for shape, layer, n, batch in STACKS
        for devices in (1, 2)
    ]


def calibrate(times: np.ndarray) -> pt.Hardware:
    """Given the seconds of the `probes`."""
    cores = os.cpu_count() or 1
    known = {
        "devices_per_host": cores,
        "memory": device_memory() / cores,
        "link_bandwidth": _link(),
        "step_latency": 0,  # which those steps leave out
    }
    ones = pt.Hardware("cpu", flops=1, memory_bandwidth=1, link_latency=1, layer_latency=1, **known)
    waits = np.array([np.sum([*plan.costs.seconds().values()], 0) for plan in probes(ones)])
    shares = waits / times[:, None]  # so that errors are relative
    terms = shares[:, [0, 1, 3, 4]]
    factors = nnls(terms / terms.max(0), 1 - shares[:, 2])[0] / terms.max(0)
    flop, byte, message, layer = np.maximum(factors, 1e-15)
    found = {"flops": 1 / flop, "memory_bandwidth": 1 / byte}
    found |= {"link_latency": message, "layer_latency": layer, "step_latency": _start(times[-2:])}
    rounded = {key: float(f"{value:.2g}") for key, value in (known | found).items()}
    return pt.Hardware("cpu", **rounded | {"devices_per_host": cores})


def least_seconds(plans: Sequence[pt.Plan]) -> np.ndarray:
    """Each plan's fastest step in several rounds, since no prediction knows a machine's noise."""
    with tempfile.TemporaryDirectory() as compiled:
        jax.config.update("jax_compilation_cache_dir", compiled)
        rounds = [[seconds(_training_step(plan), min) for plan in plans] for _ in range(ROUNDS)]
    return np.min(rounds, 0)


def _training_step(plan: pt.Plan) -> Callable[[], None]:
    """That of `Sync` with Adagrad, on a batch that is on the devices already."""
    job = probe_job(plan)
    net = job.network()
    step, (weights, running, _) = TrainingStep(job, net), job.leaves(net)
    batch = random_batch(plan, plan.batch_size)
    batch = Feeder(net.program).place(batch, plan.batch_size)
    state: list[Any] = [weights, step.start(weights), running]

    def run() -> None:
        _, *state[:] = jax.block_until_ready(step.run(*state, step.fixed, batch))

    return run


def trained_seconds(plan: pt.Plan) -> float:
    """A step of `pt.train` in its fastest epoch, with reading and feeding its batch."""
    steps = 50
    data = random_batch(plan, steps * plan.batch_size).arrays
    run = pt.train(plan, data, epochs=10, loss=probe_job(plan).loss, verbose=False)
    return plan.batch_size / max(line["examples_per_second"] for line in run.history)


def _start(bare: np.ndarray) -> float:
    """What training adds for each device to the `bare` steps of the smallest probes."""
    plans = probes()[-2:]
    added = sum(map(trained_seconds, plans)) - bare.sum()
    return max(added, 0) / sum(plan.devices for plan in plans)


def _link(size: int = 8 << 20) -> float:
    """The bytes a second at which two devices swap messages."""
    sharding = along(part_mesh(2), PART)

    @jax.jit
    @jax.shard_map(mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)
    def swap(x: jax.Array) -> jax.Array:
        return jax.lax.ppermute(x, PART, [(0, 1), (1, 0)])

    x = jax.device_put(np.ones(2 * size // 4, np.float32), sharding)
    return size / min(timeit.repeat(lambda: swap(x).block_until_ready(), number=1, repeat=200))


if __name__ == "__main__":
    pt.use_cpu_devices(2)
    print(calibrate(least_seconds(probes())))
