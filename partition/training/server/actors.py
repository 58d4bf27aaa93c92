"""All that a strategy knows of where replicas and shards run: it calls them, and gets futures."""

from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any, Protocol

import jax
from jax.sharding import Mesh

from partition.errors import TrainingError

# A run in which nothing ends for this long is stuck. It allows for compiling a very large model.
STALL_SECONDS = 1800.0
POLL_SECONDS = 0.1  # some platforms deliver no signal during a wait


class ShardError(TrainingError):
    """A shard has failed, which no replica can make up for."""


class Actor(Protocol):
    """An object that lives elsewhere. Arguments and results are plain data and NumPy arrays."""

    name: str

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Calls run one at a time, in order, except that those in the object's `ANYTIME` may run
        beside another. A failure of any kind is the future's exception."""


class Backend(Protocol):
    """Starts actors. `make` is called where the actor lives, with the devices that it has there."""

    def shard(self, part: int, make: Callable[[jax.Device], object]) -> Actor: ...

    def replica(self, number: int, make: Callable[[Mesh], object]) -> Actor: ...

    def close(self) -> None: ...


def answers(calls: Sequence[Future[Any]], who: str = "a parameter shard") -> list[Any]:
    # Polls are counted, not the clock, so that a suspended job is not taken for a stuck one.
    for _ in range(round(STALL_SECONDS / POLL_SECONDS)):
        if not futures.wait(calls, POLL_SECONDS).not_done:
            return [call.result() for call in calls]
    raise TrainingError(f"{who} gave no answer in {STALL_SECONDS:g} s")


def ask_all(shards: Sequence[Actor], method: str, *arguments: Any) -> list[Any]:
    return answers([shard.call(method, *arguments) for shard in shards])
