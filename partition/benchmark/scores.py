"""What `partition bench` finds, as plain data."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from partition.benchmark.cores import only_cores
from partition.benchmark.limits import measure_limits, step_work
from partition.benchmark.sizes import fitting_build
from partition.benchmark.steps import time_steps
from partition.data import open_data
from partition.dsl import Model
from partition.errors import UsageError
from partition.hardware.machine import cores
from partition.planning.making import plan as make_plan
from partition.planning.plans import Plan
from partition.runtime.mesh.devices import device_grid
from partition.training import train
from partition.training.driver.run import Run


class BenchOptions(NamedTuple):
    devices: int  # the most
    batch_size: int
    dtype: str
    seconds: float  # for each count of devices
    data: str | None = None
    accuracy: float | None = None  # at which training on the data stops
    training: dict[str, Any] | None = None  # arguments of `train`
    kernel: str = "auto"


def bench(
    name: str, model: Model | None, options: BenchOptions, say: Callable[[str], None]
) -> dict[str, Any]:
    """Without a `model`, the zoo's of that name is sized to the machine."""
    device, build = device_grid(1, options.devices)[0, 0], dict[str, Any]()
    if model is None:
        limits = measure_limits(options.devices, options.dtype)
        model, build = fitting_build(name, options.batch_size, limits)
    counts = [2**i for i in range((options.devices - 1).bit_length())] + [options.devices]
    plans = [make_plan(model, n, options.batch_size, dtype=options.dtype) for n in counts]
    # First, so that a mistake in the data is found before the wait.
    learning = None if options.data is None else _learn(plans[-1], options)
    rows = []
    for plan in plans:
        say(f"timing {name} on {plan.devices} of {options.devices} devices")
        rows.append(_throughput(plan, options))
    for row in rows:
        row["speed_up"] = row["examples_per_second"] / rows[0]["examples_per_second"]
    facts = {"model": name, "build": build, "parameters": model.num_parameters}
    facts |= {"batch_size": options.batch_size, "dtype": options.dtype}
    facts |= {"flops_per_example": step_work(plans[0]).flops / options.batch_size}
    facts |= {"platform": device.platform, "device_kind": device.device_kind}
    facts["jax"] = jax.__version__
    return facts | rows[-1] | {"scaling": rows, "training": learning}


def _throughput(plan: Plan, options: BenchOptions) -> dict[str, Any]:
    on_cpu, work = jax.default_backend() == "cpu", step_work(plan)
    with only_cores(plan.devices):
        used, before = cores() if on_cpu else None, measure_limits(plan.devices, plan.dtype)
        step, kernel = time_steps(plan, options.seconds, options.kernel)
        limits = before.or_higher(measure_limits(plan.devices, plan.dtype))
    return {
        "devices": plan.devices,
        "cores": used,
        "kernel": kernel,
        "step_seconds": step,
        "examples_per_second": plan.batch_size / step,
        "flops_per_second": work.flops / step,
        "peak_flops_per_second": limits.flops,
        "peak_bytes_per_second": limits.bytes,
        "share_of_limit": limits.seconds(work) / step,
    }


def _learn(plan: Plan, options: BenchOptions) -> dict[str, Any]:
    """The regulated score is that of AIPerf: FLOP/s times -ln(error)."""
    if not (tested := len(open_data(options.data, "--data").get("test", ()))):
        raise UsageError(f"--data {options.data} has no test examples; add x_test and y_test")

    def watch(run: Run) -> None:
        if (reached := run.history[-1]["test_accuracy"]) is None:
            raise UsageError(f"--data {options.data} gives no accuracy; give class numbers as y")
        if options.accuracy is not None and reached >= options.accuracy:
            run.stop()

    with only_cores(plan.devices):
        history = train(plan, options.data, on_epoch=watch, **options.training or {}).history
    best, last = max(line["test_accuracy"] for line in history), history[-1]
    target = best if options.accuracy is None else options.accuracy
    times = (line["seconds"] for line in history if line["test_accuracy"] >= target)
    flops = step_work(plan).flops / plan.batch_size * last["examples"] / last["seconds"]
    return {
        "epochs": len(history),
        "seconds": last["seconds"],
        "test_accuracy": best,
        "target_accuracy": target,
        "seconds_to_accuracy": next(times, None),
        "flops_per_second": flops,
        "regulated_score": -math.log(max(1 - best, 0.5 / tested)) * flops,
    }
