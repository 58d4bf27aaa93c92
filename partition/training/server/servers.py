"""Starts a job's shards and replicas, and moves a network's weights to and from the shards."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
from flax import nnx

from partition.errors import LostError
from partition.training.job import Job
from partition.training.optimizer.dependence import trace, traces_alike
from partition.training.server.division import Division
from partition.training.server.shards import Holding, Shard
from partition.workers.actors import Actor, Backend, answers, ask_all


class Server:
    """There is one shard for each part, so a device talks only to its own. An optimiser that needs
    more than a part of the weights gets a single shard, with all of them.

    `make_replica` is given whether there is a single shard, the shards, the crowd and a mesh.
    """

    def __init__(
        self,
        job: Job,
        backend: Backend,
        make_shard: Callable[..., Shard],
        replicas: int,
        make_replica: Callable[..., object],
    ) -> None:
        self._job, self._backend, self._make_shard = job, backend, make_shard
        self.network = job.network_at(backend.home)
        self.division = Division(self.network.program)
        if job.plan.devices > 1 and not self._works_in_parts():
            self.division = Division(self.network.program, single=True)
        self.shards = self._new_shards(self.division.shards)
        self._make_replica = partial(make_replica, self.division.single, self.shards, backend.crowd)
        self.replicas = [backend.replica(number, self._make_replica) for number in range(replicas)]

    def renew(self, number: int) -> Actor:
        """A new replica for one that is lost."""
        self.replicas[number] = self._backend.replica(number, self._make_replica)
        return self.replicas[number]

    def mend(self, generation: int) -> None:
        """Replaces the shards that are lost, and opens a `generation` that has no push under way.

        All shards must then be given weights and a state.
        """
        calls, lost = [shard.call("open", generation) for shard in self.shards], []
        for part, call in enumerate(calls):
            try:
                answers([call])
            except LostError:
                lost.append(part)
        for part, shard in zip(lost, self._new_shards(lost), strict=True):
            self.shards[part] = shard
        self.reconnect()
        self.ask("open", generation)

    def reconnect(self) -> None:
        """Replicas then keep nothing that they have fetched."""
        for replica in self.replicas:
            replica.call("connect", self.shards)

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

    def _works_in_parts(self) -> bool:
        if (optimizer := self._job.optimizer) is None or not self._job.elementwise:
            return optimizer is None
        whole = self._job.leaves(self.network).trained
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), [whole, *self.division.divide(whole)]
        )
        traced = trace(optimizer, shapes[0])

        def state(weights: Any) -> Any:
            return jax.tree.structure(jax.eval_shape(optimizer.init, weights))

        def same(pieces: Any) -> bool:
            # JAX takes short cuts for an empty array, whose result does not matter.
            some = jax.tree.map(lambda x, leaf: x if x.size else leaf, pieces, shapes[0])
            return traces_alike(optimizer, traced, some) and state(pieces) == state(shapes[0])

        return all(map(same, {str(own): own for own in shapes[1:]}.values()))

    def _new_shards(self, parts: Iterable[int]) -> list[Actor]:
        trained, holdings = self._job.leaves(self.network).trained, self._holdings()
        real = self.network.program.real_rows(trained)

        def shard(part: int) -> Actor:
            own = real if self.division.single else jax.tree.map(lambda x: x[part, None], real)
            make = partial(self._make_shard, holdings[part], own, pulled=self._job.pulled)
            return self._backend.shard(part, make)

        return [*map(shard, parts)]

    def _holdings(self) -> list[Holding]:
        groups = map(self.division.divide, self._job.leaves(self.network))
        return [Holding(*own) for own in zip(*groups, strict=True)]
