"""What Downpour costs: beside Sync, on two cores beside one, and on Ray beside threads.

    python scripts/benchmarks/downpour.py [sync] [cores] [ray]

The data is random, in the shape of Fashion-MNIST. The first epoch compiles, and is not counted.
The exit status is 1 if a figure misses its target.
"""

import statistics
import sys
from typing import Any

import numpy as np
from partition.models import fashion
from timing import TURNS, meets, speed_up

import partition as pt

SMALL = pt.sequential(  # that of scripts/papers/compare_strategies.py
    (28, 28, 1),
    pt.Rescale(1 / 255),
    pt.Local(16, (4, 4), strides=2, padding="VALID", activation="relu"),
    pt.Local(16, (3, 3), strides=2, padding="VALID", activation="relu"),
    pt.Dense(10),
)


def rate(model: pt.Model, examples: int, **options: Any) -> float:
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(examples, 28, 28, 1), dtype=np.uint8)
    run = pt.train(model, (x, rng.integers(10, size=examples)), epochs=3, verbose=False, **options)
    return max(line["examples_per_second"] for line in run.history[1:])


def beside(name: str, model: pt.Model, examples: int, ours: Any, theirs: Any, **both: Any) -> float:
    """The speed with the options `ours`, over that with `theirs`."""
    turns = [[rate(model, examples, **x, **both) for x in (ours, theirs)] for _ in range(TURNS)]
    first, second = map(statistics.median, zip(*turns, strict=True))
    print(f"{name}: {first:,.0f} and {second:,.0f} examples a second")
    return first / second


def beside_sync() -> bool:
    each = ({"strategy": kind(8)} for kind in (pt.Downpour, pt.Sync))
    found = beside("Downpour and Sync", SMALL, 40_000, next(each), next(each), batch_size=64)
    return meets("Downpour's speed over Sync's", found, 1 / 1.5)


def on_cores() -> bool:
    found = speed_up("fashion", lambda n: rate(fashion.model, 15_000, strategy=pt.Downpour(n)))
    return meets("two replicas over one", found, 1.7)


def on_ray() -> bool:
    both = {"strategy": pt.Downpour(2), "devices": 2}
    found = beside("Ray and threads", fashion.model, 15_000, {"backend": "ray"}, {}, **both)
    return meets("Ray's speed over that of threads", found, 1 / 1.5)


if __name__ == "__main__":
    figures = {"sync": beside_sync, "cores": on_cores, "ray": on_ray}
    if not set(sys.argv[1:]) <= set(figures):
        sys.exit(__doc__)
    pt.use_cpu_devices(8)
    met = [figures[name]() for name in sys.argv[1:] or figures]
    sys.exit(not all(met))
