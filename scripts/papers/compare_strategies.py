"""Repeats the comparison of Dean et al. 2012 on Fashion-MNIST, and plots it.

    python scripts/papers/compare_strategies.py DATA PICTURE.png

Each rate is tuned on the last sixth of the training set, by doubling or halving it until that no
longer helps. Each method then trains on all of the set with three seeds, and is tested after every
epoch. The exit status is 1 if Downpour with Adagrad ends more than one point below Sync.
"""

import argparse
import math
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import optax
from matplotlib.figure import Figure

import partition as pt
from partition.data import open_data

REPLICAS, BATCH, PORTION, WARMUP = 8, 64, 250, 200

MODEL = pt.sequential(
    (28, 28, 1),
    pt.Rescale(1 / 255),
    pt.Local(16, (4, 4), strides=2, padding="VALID", activation="relu"),
    pt.Local(16, (3, 3), strides=2, padding="VALID", activation="relu"),
    pt.Dense(10),
)


class Method(NamedTuple):
    strategy: Any
    optimizer: Callable[[float], Any] | None = None
    first_rate: float = 0.0


ADAGRAD = partial(optax.adagrad, initial_accumulator_value=1e-6)
DOWNPOUR = pt.Downpour(REPLICAS, warmup_steps=WARMUP)
METHODS = {
    "SGD, one replica": Method(pt.Sync(), optax.sgd, 0.2),
    "Downpour, fixed rate": Method(DOWNPOUR, optax.sgd, 0.05),
    "Downpour, Adagrad": Method(DOWNPOUR, ADAGRAD, 0.02),
    "Sandblaster": Method(pt.Sandblaster(REPLICAS)),
    "Sync, Adagrad": Method(pt.Sync(REPLICAS), ADAGRAD, 0.04),
}
History = list[dict[str, Any]]


def train(method: Method, rate: float, seed: int, data: Any, test: Any, epochs: int) -> History:
    return pt.train(
        MODEL,
        data,
        test_data=test,
        epochs=epochs,
        strategy=method.strategy,
        optimizer=method.optimizer(rate) if method.optimizer else None,
        batch_size=BATCH if method.optimizer else PORTION,
        seed=seed,
        verbose=False,
    ).history


def tune(method: Method, data: dict[str, np.ndarray], epochs: int) -> float:
    cut = len(data["y"]) * 5 // 6
    fit, held = ({k: v[rows] for k, v in data.items()} for rows in (slice(cut), slice(cut, None)))

    @cache
    def score(doublings: int) -> float:
        rate = method.first_rate * 2**doublings
        try:
            history = train(method, rate, 100, fit, held, epochs)
            found = float(np.mean([line["test_accuracy"] for line in history[-3:]]))
        except RuntimeError:  # it diverged
            found = 0.0
        print(f"  rate {rate:g}: {found:.2%}", flush=True)
        return found

    best = 0
    while (better := max((best, best - 1, best + 1), key=score)) != best:
        best = better
    return method.first_rate * 2**best


def describe(runs: list[History], examples: int) -> str:
    ends = {key: np.array([run[-1][key] for run in runs]) for key in runs[0][-1]}
    accuracy = ends["test_accuracy"]
    good = ([line["seconds"] for line in run if line["test_accuracy"] >= 0.87] for run in runs)
    reached = np.median([min(seconds, default=math.inf) for seconds in good])
    return (
        f"ends at {accuracy.mean():.2%} ({accuracy.min():.2%} to {accuracy.max():.2%}) after "
        f"{ends['seconds'].mean():.0f} s and {ends['examples'].mean() / examples:.0f} passes; "
        f"87% after {reached:.1f} s; staleness {np.mean(ends.get('staleness', 0)):.1f}"
    )


def plot(results: dict[str, list[History]], picture: str) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    titles = "seconds on this machine", "examples, all replicas", "examples for each replica"
    for panel, axes in enumerate(figure.subplots(1, 3, sharey=True)):
        for name, runs in results.items():
            strategy, epochs = METHODS[name].strategy, min(map(len, runs))
            seconds, examples, accuracy = (
                np.array([[line[key] for line in run[:epochs]] for run in runs])
                for key in ("seconds", "examples", "test_accuracy")
            )
            alone = getattr(strategy, "warmup_steps", 0) * BATCH
            x = (seconds, examples, alone + (examples - alone) / strategy.replicas)[panel].mean(0)
            axes.semilogx(x, 100 * accuracy.mean(0), label=name)
            axes.fill_between(x, 100 * accuracy.min(0), 100 * accuracy.max(0), alpha=0.2, lw=0)
        axes.set(xlabel=titles[panel], ylim=(78, 91))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("test accuracy, %")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(picture, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare the strategies on Fashion-MNIST.")
    parser.add_argument("data")
    parser.add_argument("picture")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--iterations", type=int, default=120, help="of Sandblaster")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--untuned", action="store_true", help="keep each method's first rate")
    options = parser.parse_args()
    pt.use_cpu_devices(REPLICAS)
    sources = open_data(options.data, "DATA")
    data, test = (dict(sources[k][np.arange(len(sources[k]))]) for k in ("train", "test"))

    results, ends = {}, {}
    for name, method in METHODS.items():
        print(name, flush=True)
        rate, epochs = method.first_rate, options.epochs if method.optimizer else options.iterations
        if method.optimizer and not options.untuned:
            rate = tune(method, data, epochs)
        runs = [train(method, rate, seed, data, test, epochs) for seed in range(options.seeds)]
        results[name], ends[name] = runs, [run[-1]["test_accuracy"] for run in runs]
        print(f"  {f'chose {rate:g}; ' * bool(rate)}{describe(runs, len(data['y']))}", flush=True)
    plot(results, options.picture)
    gap = 100 * (np.mean(ends["Sync, Adagrad"]) - np.mean(ends["Downpour, Adagrad"]))
    print(f"Sync less Downpour with Adagrad: {gap:.2f} points (target: at most 1)")
    return int(gap > 1)


if __name__ == "__main__":
    sys.exit(main())
