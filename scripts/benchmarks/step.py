"""Whole training steps: beside the machine's limit, and on two cores beside one.

    python scripts/benchmarks/step.py

The exit status is 1 if a figure is below its target.
"""

import sys

from partition.models import deepface
from timing import meets, speed_up

import partition as pt
from partition.benchmark.limits import measure_limits, step_work
from partition.benchmark.steps import time_steps

LOCAL_LAYERS = pt.sequential(
    (63, 63, 16),
    pt.Local(16, 9, padding="VALID", activation="relu"),
    pt.Local(16, 7, strides=2, padding="VALID", activation="relu"),
    pt.Local(16, 5, padding="VALID", activation="relu"),
)


def share_of_limit() -> float:
    plan = pt.plan(deepface.model, 1, deepface.training["batch_size"])
    before, step = measure_limits(1), time_steps(plan, 10)[0]
    limits = before.or_higher(measure_limits(1))
    least = limits.seconds(step_work(plan))
    print(
        f"DeepFace: {step * 1e3:.0f} ms; {least * 1e3:.0f} ms at {limits.flops / 1e9:.0f} GFLOP/s"
    )
    return least / step


def with_devices(count: int) -> float:
    return 128 / time_steps(pt.plan(LOCAL_LAYERS, count, 128), 3)[0]


if __name__ == "__main__":
    pt.use_cpu_devices(2)
    met = [
        meets("share of the limit", share_of_limit(), 0.5),
        meets("two devices", speed_up("DeepFace's local layers", with_devices), 1.7),
    ]
    sys.exit(not all(met))
