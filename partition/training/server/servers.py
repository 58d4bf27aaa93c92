"""Starts a job's shards and replicas, and moves a network's weights to and from the shards."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from flax import nnx

from partition.dsl.inputs import Weights
from partition.training.division import Division
from partition.training.job import Job
from partition.training.server.actors import Backend, answers, ask_all
from partition.training.server.replicas import Habits, Replica
from partition.training.server.shards import Holding, Shard


class Server:
    """There is one shard for each part, so a device talks only to its own."""

    def __init__(
        self,
        job: Job,
        backend: Backend,
        make_shard: Callable[[Holding, Weights, jax.Device], Shard],
        replicas: int,
        habits: Habits,
    ) -> None:
        self._job, self.network = job, job.network()
        program = self.network._program
        self.division = Division(program)
        real = self.division.divide(program.real_rows(job.leaves(self.network).trained))
        self.shards = [
            backend.shard(part, partial(make_shard, holding, real[part]))
            for part, holding in enumerate(self._holdings())
        ]
        make = partial(Replica, job, habits, self.shards)
        self.replicas = [backend.replica(number, make) for number in range(replicas)]

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        return ask_all(self.shards, method, *arguments)

    def give(self, method: str, each: list[Any]) -> None:
        """Calls every shard with an argument of its own."""
        answers([shard.call(method, own) for shard, own in zip(self.shards, each, strict=True)])

    def publish(self) -> None:
        """Gives the network the shards' weights."""
        weights, running, *_ = zip(*self.ask("fetch"), strict=True)
        for pieces in (weights, running):
            nnx.update(self.network, {"layers": self.division.join(pieces)})

    def adopt(self) -> None:
        """Gives the shards the network's weights."""
        self.give("replace", self._holdings())

    def _holdings(self) -> list[Holding]:
        groups = map(self.division.divide, self._job.leaves(self.network))
        return [Holding(*own) for own in zip(*groups, strict=True)]
