"""A replica that trains its own copy of the weights, and pushes how far that has moved."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from partition.runtime.mesh.devices import spans_processes
from partition.runtime.mesh.processes import everywhere
from partition.runtime.network import share_cores, without_weights
from partition.training.job import Job, Outcome
from partition.training.server.division import Division
from partition.training.server.replicas import Order, Receipt, from_shards
from partition.training.server.shards import Holding, Push
from partition.training.stepping.descent import Descent
from partition.workers.actors import Actor


class InnerReplica:
    """Each task starts from the shards' weights, and goes on with this replica's optimiser."""

    def __init__(
        self, job: Job, single: bool, shards: Sequence[Actor], crowd: int, mesh: Mesh
    ) -> None:
        self._job, self._spans = job, spans_processes(mesh)
        self._network = without_weights(job.plan, mesh, job.kernel)
        share_cores(self._network, crowd)
        self._division = Division(self._network.program, single)
        self._descent: Descent | None = None  # until there are weights to start its state from
        self._abandoned, self._steps = -1, 0
        self.connect(shards)

    def connect(self, shards: Sequence[Actor]) -> None:
        """Uses these shards from now on. Their frozen weights may be new too."""
        self._shards, self._has_frozen = [shards[n] for n in self._division.shards], False

    def prepare(self) -> list[Receipt]:
        """Compiles, so that no round waits for a replica that joins a run under way."""
        self._started().compile()
        return []

    def work(self, order: Order) -> list[Receipt]:
        """Gives the task's receipt once every shard has its push."""
        start, outcomes = self._fetch(), list[Outcome]()

        def on_step(outcome: Outcome) -> None:
            outcomes.append(outcome)
            self._steps += 1

        def abandoned() -> bool:
            return order.generation <= self._abandoned and not self._spans

        self._started().take(order.batches, on_step, abandoned)
        if len(outcomes) < len(order.batches):
            return []
        trained, running = map(self._division.divide, self._job.leaves(self._network)[:2])
        calls = []
        for shard, held, own, after in zip(self._shards, start, trained, running, strict=True):
            moved = jax.tree.map(self._difference, held.weights, own)
            after = jax.tree.map(np.array, after)
            push = Push(order.generation, order.ticket, moved, held.version, {}, after, 0)
            calls.append(shard.call("push", push))
        with everywhere():
            from_shards(calls)
        losses = [(outcome.loss, outcome.examples) for outcome in outcomes]
        return [Receipt(order.generation, order.task, losses, ticket=order.ticket)]

    def abandon(self, generation: int) -> None:
        self._abandoned = generation

    def progress(self) -> int:
        return self._steps

    def state(self) -> dict[str, np.ndarray]:
        return {name: make() for name, make in self._started().state().items()}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        self._started().restore(state)

    def _started(self) -> Descent:
        if self._descent is None:
            if not self._has_frozen:
                self._fetch()
            self._descent = Descent(self._job, self._network)
        return self._descent

    def _fetch(self) -> list[Holding]:
        with everywhere():
            held = from_shards(
                [shard.call("fetch", not self._has_frozen) for shard in self._shards]
            )
        trained, running, frozen = map(self._division.join, [*zip(*held, strict=True)][:3])
        # A step writes over its weights, which may still be the shards' own memory.
        groups = jax.tree.map(jnp.copy, trained), running, frozen
        nnx.update(self._network, *({"layers": group} for group in groups))
        self._has_frozen = True
        return held

    def _difference(self, start: np.ndarray, end: np.ndarray) -> Any:
        with np.errstate(over="ignore", invalid="ignore"):  # the run reports that it has diverged
            return (start - end).astype(jnp.dtype(self._job.plan.dtype), copy=False)
