"""The checks of `partition verify`, each with a verdict and what it found."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rich.filesize import decimal

from partition.planning import Plan
from partition.training.capacity import device_memory
from partition.verification.agreement import bytes_to_compare, differences
from partition.verification.compiled import compile_step, memory_bytes, sent_bytes

# Rounding can tip a ReLU or a maximum the other way, which changes gradients more than outputs.
_TOLERANCES = {"float32": (1e-4, 1e-2), "bfloat16": (2e-2, 2e-1)}
_MEMORY_TOLERANCE = 0.2
_SLIGHT_BYTES = 1_000_000


class Check(NamedTuple):
    name: str
    passed: bool | None  # None if it could not be run
    finding: str


def checks(plan: Plan) -> Iterator[Check]:
    summary, compiled = plan.summary(), compile_step(plan)
    planned, found = summary["sent_bytes"], sent_bytes(compiled, plan.devices)
    yield Check("bytes", planned == found, f"{planned:,} planned, {found:,} compiled")
    planned, found = max(summary["memory_bytes"]), memory_bytes(compiled)
    close = abs(planned - found) <= max(_MEMORY_TOLERANCE * found, _SLIGHT_BYTES)
    finding = (
        f"{decimal(planned)} predicted, {decimal(found)} compiled ({planned / found - 1:+.0%})"
    )
    yield Check("memory", close, finding)

    if (needed := bytes_to_compare(plan)) > device_memory():
        reason = f"it takes {decimal(needed)}, and there are {decimal(device_memory())}"
        yield Check("outputs", None, f"{reason}; verify a smaller build of the model too")
        yield Check("gradients", None, "likewise")
        return
    outputs, gradients = differences(plan)
    yield _agreement("outputs", outputs, _TOLERANCES[plan.dtype][0])
    yield _agreement("gradients", gradients, _TOLERANCES[plan.dtype][1])


def _agreement(name: str, errors: dict[str, float], tolerance: float) -> Check:
    if not errors:
        return Check(name, None, "the model has no weights")
    worst = max(errors, key=lambda key: (math.isnan(errors[key]), errors[key]))
    finding = f"{errors[worst]:.1e} from one device's at most, in {worst!r} (limit {tolerance:.0e})"
    return Check(name, errors[worst] <= tolerance, finding)
