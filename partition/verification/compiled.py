"""What the compiler makes of a plan's training step. No weight is allocated for this."""

import math
import re
from functools import partial
from typing import Any

import numpy as np
from flax import nnx
from jax.sharding import Mesh

from partition.planning.plans import Plan
from partition.runtime import Network
from partition.training.examples.feeding import Feeder, abstract
from partition.training.stepping.step import TrainingStep
from partition.training.stepping.touched import with_pulled
from partition.verification.probe import probe_batch, probe_job

_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-start)?\((.*)"
)
_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) [^\n]*\{$(.*?)^\}", re.MULTILINE | re.DOTALL)
_CALLED = re.compile(r"%([\w.-]+)")
_SHAPE = re.compile(r"[a-z]+(\d+)\[([\d,]*)\]")


def trace_step(plan: Plan, mesh: Mesh | None = None, kernel: str = "auto") -> Any:
    """The step of `Sync`, with Adagrad. The mesh's devices need not be there."""
    job = with_pulled(probe_job(plan))
    network = nnx.eval_shape(lambda: Network(plan, rngs=nnx.Rngs(0), mesh=mesh, kernel=kernel))
    step, (weights, running, _) = TrainingStep(job, network), job.leaves(network)
    zeros = probe_batch(plan, plan.batch_size, partial(np.broadcast_to, np.float32(0)))
    batch = Feeder(network.program).place(zeros, plan.batch_size, make=abstract)
    return step.run.trace(weights, step.start.eval_shape(weights), running, step.fixed, batch)


def compile_step(plan: Plan, mesh: Mesh | None = None, kernel: str = "auto") -> Any:
    return trace_step(plan, mesh, kernel).lower().compile()


def sent_bytes(compiled: Any, devices: int) -> int:
    """A permute counts its size times its pairs; any other, its result's size times the devices."""
    totals: dict[str, int] = {}  # of each computation, which comes after those that it calls
    for name, text in _COMPUTATION.findall(compiled.as_text()):
        total = sum(_bytes_of(devices, *found) for found in _COLLECTIVE.findall(text))
        for line in text.splitlines():
            trips = re.search(r'known_trip_count":\{"n":"(\d+)"', line)
            called = sum(totals.get(each, 0) for each in _CALLED.findall(line))
            total += called * (int(trips[1]) if trips else 1)
        totals[name] = total
    return total


def _bytes_of(devices: int, result: str, kind: str, started: str, rest: str) -> int:
    sizes = [
        int(bits) // 8 * math.prod(int(n) for n in shape.split(",") if n)
        for bits, shape in _SHAPE.findall(result.replace("u32[]", ""))  # a TPU's handles
    ]
    # The start of an asynchronous one, other than a sum, lists its operands before its results.
    size = sum(sizes[len(sizes) // 2 :] if started and kind != "all-reduce" else sizes)
    pairs = re.search(r"source_target_pairs=\{(.*?\})\}", rest)
    return size * (pairs[1].count("{") if pairs else devices)


def memory_bytes(compiled: Any) -> int:
    """Of one device."""
    used = compiled.memory_analysis()
    fresh = used.output_size_in_bytes - used.alias_size_in_bytes
    return used.argument_size_in_bytes + used.temp_size_in_bytes + fresh


def trained_bytes(compiled: Any) -> int:
    """Of one device's trained weights. The step updates them and Adagrad's sums where they lie."""
    return compiled.memory_analysis().alias_size_in_bytes // 2
