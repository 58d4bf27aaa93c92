"""A plan's predictions beside the compiled step's bytes and memory, and beside its measured time.

    python scripts/benchmarks/costs.py compiled [HARDWARE] | timed

An accelerator's compiler must be installed. Times are predicted with figures that are measured
in the same run, as by `partition calibrate`.
"""

import sys
import tempfile
from importlib import import_module
from typing import Any

import jax
import numpy as np
from meshes import mesh

import partition as pt
from partition.benchmark.calibration import fitted, probes
from partition.benchmark.steps import time_steps
from partition.runtime.mesh.absent import absent_mesh
from partition.runtime.mesh.devices import keep_to_cpu
from partition.verification.compiled import compile_step, memory_bytes, sent_bytes

ROUNDS = 2

# With the arguments that make a model small enough to run in 8 GB.
ZOO: dict[str, dict[str, Any]] = {
    "digits": {},
    "fashion": {},
    "distbelief_speech": {},
    "distbelief_image": {"size": 70, "maps": 16, "classes": 4000},
    "le_autoencoder": {"size": 100},
    "deepface": {},
    "all_tnn": {},
    "genome": {},
}
ALSO_TIMED: dict[str, dict[str, Any]] = {
    "unet": {"size": 256},
    "gcn": {"graph": mesh(50_000), "features": 64, "classes": 8},
    "gat": {"graph": mesh(50_000), "features": 64, "classes": 8},
    "meshgraphnet": {"graph": mesh(5000), "blocks": 4},
}


def planned(name: str, devices: int, hardware: Any = None, **smaller: Any) -> pt.Plan:
    module = import_module(f"partition.models.{name}")
    model = module.build(**smaller) if smaller else module.model
    return pt.plan(model, devices, module.training["batch_size"], hardware=hardware)


def compiled(hardware: str = "cpu") -> bool:
    on_cpu, equal, worst = hardware == "cpu", True, 0.0
    counts, target = ((1, 2, 8, 64), 0.2) if on_cpu else ((1, 8), 0.25)
    keep_to_cpu(max(counts))
    print(f"predicted over compiled memory, on {counts} devices")
    for name in ZOO:
        print(f"{name:18}", end="")
        for devices in counts:
            plan = planned(name, devices, hardware)
            if (absent := absent_mesh(plan.hardware, plan.devices)) is None and not on_cpu:
                sys.exit(f"no compiler for {hardware} is installed; see docs/accelerators.md")
            summary, step = plan.summary(), compile_step(plan, absent)
            equal &= summary["sent_bytes"] == sent_bytes(step, devices)
            ratio = max(summary["memory_bytes"]) / memory_bytes(step)
            worst = max(worst, abs(ratio - 1))
            print(f"{ratio:6.2f}", end="", flush=True)
        print()
    print(f"at most {worst:.0%} off (target {target:.0%}); all bytes are as compiled: {equal}")
    return equal and worst <= target


def timed() -> bool:
    pt.use_cpu_devices(2)
    zoo = ZOO | ALSO_TIMED
    cases = [(name, devices) for name in zoo for devices in (1, 2)]
    plans = [*(planned(name, devices, **zoo[name]) for name, devices in cases), *probes()]
    with tempfile.TemporaryDirectory() as folder:
        jax.config.update("jax_compilation_cache_dir", folder)
        # The quicker round counts, since no prediction knows a machine's noise.
        times = np.min([[time_steps(x, 0.5)[0] for x in plans] for _ in range(ROUNDS)], 0)
    print(hardware := fitted(times[len(cases) :]))
    print("model            devices   predicted, ms   measured, ms   ratio")
    worst = 0.0
    for (name, devices), found in zip(cases, times, strict=False):
        plan = planned(name, devices, hardware, **zoo[name])
        predicted = plan.summary()["step_seconds"]
        worst = max(worst, abs(predicted / found - 1))
        print(
            f"{name:18} {devices:5} {predicted * 1e3:15.2f} {found * 1e3:14.2f} "
            f"{predicted / found:7.2f}"
        )
    print(f"at most {worst:.0%} off (target 30%)")
    return worst <= 0.3


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["compiled", *hardware] if len(hardware) <= 1:
            sys.exit(not compiled(*hardware))
        case ["timed"]:
            sys.exit(not timed())
    sys.exit(f"usage: {sys.argv[0]} compiled [HARDWARE] | timed")
