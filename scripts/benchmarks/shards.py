"""Times a push, an Adagrad update and a fetch of 160 MB on a private Ray, beside bare Ray calls.

    python scripts/benchmarks/shards.py

The bare calls send the same bytes to an actor and get as many back, and compute nothing. The target
is 3 GB/s for the 320 MB that move, or at most 1.5 times their time.
"""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import optax
import ray

import partition as pt
from partition.training.server import OptimizingShard
from partition.training.server.shards import Holding, Push
from partition.workers.actors import Actor, answers, ask_all
from partition.workers.ray.backend import RayBackend

VALUES, TURNS, CALLS = 40_000_000, 7, 5


class Bare:
    def __init__(self, size: int) -> None:
        self.weights = np.ones(size, np.float32)

    def push(self, gradient: np.ndarray) -> None:
        pass

    def fetch(self) -> np.ndarray:
        return self.weights


class Sender:
    """Stands where a replica does, with a gradient ready."""

    def __init__(self, shards: Sequence[Actor], bare: Sequence[Any], _: object) -> None:
        self.shards, self.bare, self.task = shards, bare, 0
        self.gradient = np.full(VALUES // len(shards), 0.1, np.float32)

    def ours(self) -> None:
        self.task += 1
        push = Push(0, self.task, {"a": {"kernel": self.gradient}}, 0, {}, {}, 1)
        ask_all(self.shards, "push", push)
        held = ask_all(self.shards, "fetch")
        assert all(own.version == self.task and own.weights["a"]["kernel"][-1] < 1 for own in held)

    def theirs(self) -> None:
        ray.get([actor.push.remote(self.gradient) for actor in self.bare], timeout=60)
        ray.get([actor.fetch.remote() for actor in self.bare], timeout=60)

    def race(self) -> tuple[float, float]:
        """In turns, so that both meet the same noise. The first turn warms up."""
        turns = [(_seconds(self.ours), _seconds(self.theirs)) for _ in range(TURNS + 1)]
        ours, theirs = zip(*turns[1:], strict=True)
        return statistics.median(ours), min(theirs)  # theirs is slow whenever it meets new pages


def _seconds(call: Callable[[], None]) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS


def main() -> int:
    missed = False
    for count in (1, 2):
        plan = pt.plan(pt.sequential((1,), pt.Dense(1)), 1, 1)
        with closing(
            RayBackend("local", plan, replicas=1, together=False, module="partition.training")
        ) as backend:
            start = Holding({"a": {"kernel": np.ones(VALUES // count, np.float32)}}, {}, {})
            make = partial(OptimizingShard, optax.adagrad(0.01), {}, {}, True, start, {})
            shards = [backend.shard(part, make) for part in range(count)]
            ask_all(shards, "open", 0)
            bare = [ray.remote(num_cpus=0)(Bare).remote(VALUES // count) for _ in shards]
            sender = backend.replica(0, partial(Sender, shards, bare))
            ((ours, theirs),) = answers([sender.call("race")])
        speed = 8 * VALUES / ours / 1e9
        print(
            f"{count} shard(s): {ours * 1e3:.0f} ms, {speed:.1f} GB/s; bare Ray "
            f"{theirs * 1e3:.0f} ms; ratio {ours / theirs:.2f}",
            flush=True,
        )
        missed |= speed < 3 and ours > 1.5 * theirs
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
