"""Replicas in step: one program over all of their devices."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from partition.data import Batch, Position
from partition.errors import check_name, whole_number
from partition.runtime.all_reduce import ALL_REDUCES
from partition.runtime.devices import PART, REPLICA, along, device_grid
from partition.storage import LazyArrays
from partition.training.job import Halted, Job, OnStep, Outcome, Trainer
from partition.training.server import Backend
from partition.training.states import export_state, import_state
from partition.training.step import Step


@dataclass(frozen=True)
class Sync:
    """Each step averages the gradients of all replicas, as one replica would on a larger batch.

    `all_reduce` is "native" (XLA's own, which is NCCL on GPUs), "ring", "halving_doubling",
    "shuffle" or "hierarchical". All give the same result, to rounding.
    """

    replicas: int = 1
    _: KW_ONLY
    all_reduce: str = "native"

    def __post_init__(self) -> None:
        object.__setattr__(self, "replicas", whole_number("Sync: replicas", self.replicas))
        check_name("Sync: all_reduce", self.all_reduce, ALL_REDUCES)

    def _start(self, job: Job, backend: Backend) -> Trainer:
        mesh = Mesh(device_grid(self.replicas, job.plan.devices), (REPLICA, PART))
        return _InStep(job, mesh, self.all_reduce)


class _InStep:
    converged, failed_replicas = False, 0

    def __init__(self, job: Job, mesh: Mesh, all_reduce: str) -> None:
        self._job, self.network = job, job.network(mesh)
        self._batches = job.batches(job.plan.batch_size * mesh.shape[REPLICA])
        self._step = Step(job, self.network, all_reduce)
        self._state = self._step.start(job.leaves(self.network).trained)
        self._whole, self._split = along(mesh, None), along(mesh, REPLICA)

    def _load(self, position: Position) -> Batch:
        batch = self._batches[position]
        even = len(next(iter(batch.arrays.values()))) % self._split.mesh.shape[REPLICA] == 0
        arrays = jax.device_put(batch.arrays, self._split if even else self._whole)
        return batch._replace(arrays=arrays)

    def advance(self, first: Position, most: int | None, on_step: OnStep, halted: Halted) -> None:
        weights, running, frozen = self._job.leaves(self.network)
        self._step.fixed = fixed = frozen, *self._step.fixed[1:]
        batches = map(self._load, self._batches.ahead(first, most))
        batch = next(batches, None)
        while batch is not None and not halted():
            loss, weights, self._state, running = self._step.run(
                weights, self._state, running, fixed, batch
            )
            real, batch = batch.real, next(batches, None)  # while the devices compute
            # Waiting here matters: CPU devices deadlock when many collectives are queued.
            on_step(Outcome(float(loss), real))
        nnx.update(self.network, {"layers": weights}, {"layers": running})

    def adopt(self, changed: bool) -> None:
        for layer, own in self._job.leaves(self.network).trained.items():
            for name in [*own]:  # a step uses up the arrays that it is given
                self.network.layers[layer][name].set_value(jnp.copy(own.pop(name)))

    def state(self) -> LazyArrays:
        return export_state(self.network, self._job.leaves(self.network).trained, [self._state])

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        weights = self._job.leaves(self.network).trained
        (restored,) = import_state(self.network, weights, [self._state], state)
        self._state = jax.device_put(restored, jax.tree.map(lambda x: x.sharding, self._state))
