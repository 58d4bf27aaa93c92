"""The checks of `partition verify`, each with a verdict and what it found."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from rich.filesize import decimal

from partition.hardware.presets import platform_of
from partition.kernels.choice import kernel_for_cpu
from partition.planning.cost.memory import memory
from partition.planning.plans import Plan
from partition.runtime.mesh.absent import absent_mesh
from partition.runtime.mesh.devices import MOST_CPU_DEVICES, device_memory
from partition.verification.agreement import bytes_to_compare, differences
from partition.verification.compiled import compile_step, memory_bytes, sent_bytes, trained_bytes

# Rounding can tip a ReLU or a maximum the other way, which changes gradients more than outputs.
_TOLERANCES = {"float32": (1e-4, 1e-2), "bfloat16": (2e-2, 2e-1)}
# A prediction may be off by a share, or by some bytes. A GPU's libraries keep a few MB.
_CPU_MEMORY, _ACCELERATOR_MEMORY = (0.2, 1_000_000), (0.25, 10_000_000)
_MOST_PADDING, _SLIGHT_PADDING = 1.3, 1_000_000


class Check(NamedTuple):
    name: str
    passed: bool | None  # None if it could not be run
    finding: str


def checks(plan: Plan, kernel: str = "auto") -> Iterator[Check]:
    if plan.hardware.name == "cpu":
        compiled = compile_step(plan, None, kernel)
        yield _bytes(plan, compiled)
        yield _memory(plan, kernel, compiled, *_CPU_MEMORY)
    else:
        yield from _for_accelerators(plan, kernel)
    yield from _results(plan, kernel_for_cpu(kernel))


def _for_accelerators(plan: Plan, kernel: str) -> Iterator[Check]:
    target = f"{plan.devices:,} × {plan.hardware.name}"
    if (mesh := absent_mesh(plan.hardware, plan.devices)) is None:
        extra = "tpu" if platform_of(plan.hardware) == "tpu" else "cuda"
        yield Check("compile", None, f"for {target}, install partition with its extra [{extra}]")
        if plan.devices <= MOST_CPU_DEVICES:
            yield _bytes(plan, compile_step(plan, None, kernel_for_cpu(kernel)), " for CPUs")
        yield Check("memory", None, f"{decimal(_predicted(plan, kernel))} predicted")
        return
    try:
        compiled = compile_step(plan, mesh, kernel)
    except jax.errors.JaxRuntimeError as error:  # as for a step that a TPU has no room for
        yield Check("compile", False, f"for {target}: {str(error).splitlines()[0]}")
        return
    used, room = memory_bytes(compiled), plan.costs.capacity()
    yield Check("compile", used <= room, f"for {target}, in {decimal(used)} of {decimal(room)}")
    yield _bytes(plan, compiled)
    yield _memory(plan, kernel, compiled, *_ACCELERATOR_MEMORY)
    unpadded, found = plan.costs.memory.optimizer, trained_bytes(compiled)
    tight = found <= max(_MOST_PADDING * unpadded, unpadded + _SLIGHT_PADDING)
    yield Check("weights", tight, f"{decimal(unpadded)} without tiles, {decimal(found)} compiled")


def _bytes(plan: Plan, compiled: Any, note: str = "") -> Check:
    planned, found = plan.summary()["sent_bytes"], sent_bytes(compiled, plan.devices)
    return Check("bytes", planned == found, f"{planned:,} planned, {found:,} compiled{note}")


def _predicted(plan: Plan, kernel: str) -> int:
    step = plan.dataflow, plan.step, plan.batch_size, plan.hardware
    return sum(memory(*step, kernel=kernel))


def _memory(plan: Plan, kernel: str, compiled: Any, share: float, slight: int) -> Check:
    planned, found = _predicted(plan, kernel), memory_bytes(compiled)
    finding = (
        f"{decimal(planned)} predicted, {decimal(found)} compiled ({planned / found - 1:+.0%})"
    )
    return Check("memory", abs(planned - found) <= max(share * found, slight), finding)


def _results(plan: Plan, kernel: str) -> Iterator[Check]:
    reason = None
    if plan.devices > MOST_CPU_DEVICES:
        reason = f"there are at most {MOST_CPU_DEVICES} CPU devices; verify on fewer too"
    elif (needed := bytes_to_compare(plan)) > (room := device_memory()):
        reason = (
            f"it takes {decimal(needed)}, and there are {decimal(room)}; verify a smaller build of "
            "the model too"
        )
    if reason:
        yield Check("outputs", None, reason)
        yield Check("gradients", None, "likewise")
        return
    outputs, gradients = differences(plan, kernel)
    yield _agreement("outputs", outputs, _TOLERANCES[plan.dtype][0])
    yield _agreement("gradients", gradients, _TOLERANCES[plan.dtype][1])


def _agreement(name: str, errors: dict[str, float], tolerance: float) -> Check:
    if not errors:
        return Check(name, None, "the model has no weights")
    worst = max(errors, key=lambda key: (math.isnan(errors[key]), errors[key]))
    finding = f"{errors[worst]:.1e} from one device's at most, in {worst!r} (limit {tolerance:.0e})"
    return Check(name, errors[worst] <= tolerance, finding)
