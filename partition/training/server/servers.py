"""Starts a job's shards and replicas, and moves a network's weights to and from the shards."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from flax import nnx

from partition.backends.actors import Actor, Backend, LostError, answers, ask_all
from partition.runtime.network import Network
from partition.training.job import Job
from partition.training.optimizer.dependence import Dependence, dependence
from partition.training.server.division import Division
from partition.training.server.replicas import Replica, ReplicaOptions
from partition.training.server.shards import Holding, Shard


class Server:
    """There is one shard for each part, so a device talks only to its own."""

    def __init__(
        self,
        job: Job,
        backend: Backend,
        make_shard: Callable[..., Shard],
        replicas: int,
        options: ReplicaOptions,
    ) -> None:
        self._job, self._backend, self._make_shard = job, backend, make_shard
        self.network = job.network_at(backend.home)
        options = options._replace(
            spread=job.plan.devices > 1 and _is_elementwise(job, self.network)
        )
        self.division = Division(self.network.program, options.spread)
        self.shards = self._new_shards(range(job.plan.devices))
        shared = backend.share(replace(job, weights={}))
        self._make_replica = partial(Replica, shared, options, self.shards, backend.crowd)
        self.replicas = [backend.replica(number, self._make_replica) for number in range(replicas)]

    def renew(self, number: int) -> Actor:
        """A new replica for one that is lost."""
        self.replicas[number] = self._backend.replica(number, self._make_replica)
        return self.replicas[number]

    def mend(self, round: int) -> None:
        """Replaces the shards that are lost, and opens a `round` in which no push is under way.

        All shards must then be given weights and a state.
        """
        calls, lost = [shard.call("open", round) for shard in self.shards], []
        for part, call in enumerate(calls):
            try:
                answers([call])
            except LostError:
                lost.append(part)
        for part, shard in zip(lost, self._new_shards(lost), strict=True):
            self.shards[part] = shard
        for replica in self.replicas:
            replica.call("connect", self.shards)
        self.ask("open", round)

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        return ask_all(self.shards, method, *arguments)

    def give(self, method: str, each: list[Any]) -> None:
        """Calls every shard with an argument of its own."""
        answers([shard.call(method, own) for shard, own in zip(self.shards, each, strict=True)])

    def publish(self) -> None:
        """Gives the network the shards' weights."""
        weights, running, *_ = zip(*self.ask("whole"), strict=True)
        for pieces in (weights, running):
            nnx.update(self.network, {"layers": self.division.join(pieces)})

    def adopt(self) -> None:
        """Gives the shards the network's weights."""
        self.give("replace", self._holdings())

    def _new_shards(self, parts: Iterable[int]) -> list[Actor]:
        trained, holdings = self._job.leaves(self.network).trained, self._holdings()
        real = self.network.program.real_rows(trained)

        def shard(part: int) -> Actor:
            own = jax.tree.map(lambda counts: counts[part, None], real)
            make = partial(self._make_shard, holdings[part], own, pulled=self._job.pulled)
            return self._backend.shard(part, make)

        return [*map(shard, parts)]

    def _holdings(self) -> list[Holding]:
        groups = map(self.division.divide, self._job.leaves(self.network))
        return [Holding(*own) for own in zip(*groups, strict=True)]


def _is_elementwise(job: Job, network: Network) -> bool:
    weights = jax.eval_shape(lambda same: same, job.leaves(network).trained)
    return job.optimizer is None or dependence(job.optimizer, weights, weights) is Dependence.NONE
