"""Replicas in step: one program over all of their devices."""

from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from partition.data import Batch, Batches
from partition.errors import whole_number
from partition.runtime import Network
from partition.runtime.devices import PART, REPLICA, along, device_grid
from partition.runtime.program import ByLayer
from partition.training.job import Job, Objective, OnStep, Trainer, apply_gradient, weights_of


@dataclass(frozen=True)
class Sync:
    """Each step averages the gradients of all replicas, as one replica would on a larger batch."""

    replicas: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "replicas", whole_number("Sync: replicas", self.replicas))

    def _start(self, job: Job) -> Trainer:
        return _InStep(job, Mesh(device_grid(self.replicas, job.plan.devices), (REPLICA, PART)))


class _InStep:
    def __init__(self, job: Job, mesh: Mesh) -> None:
        self.network = Network(job.plan, rngs=nnx.Rngs(job.seed), mesh=mesh)
        self._batches = Batches(job.examples, job.plan.batch_size * mesh.shape[REPLICA], job.seed)
        objective = Objective(self.network, job.loss)
        self._weights, self._tables = weights_of(self.network), objective.tables

        # Left to itself, jit would put the optimiser's whole state on one device.
        by_part, whole = along(mesh, PART), along(mesh, None)
        shapes = {leaf.shape for leaf in jax.tree.leaves(self._weights)}
        abstract = jax.eval_shape(job.optimizer.init, self._weights)
        state = jax.tree.map(lambda leaf: by_part if leaf.shape in shapes else whole, abstract)
        self._state = jax.jit(job.optimizer.init, out_shardings=state)(self._weights)

        def step(weights: ByLayer, state: Any, tables: Any, batch: Batch) -> tuple[Any, ...]:
            loss, gradient = objective.gradient(weights, tables, batch)
            return loss, *apply_gradient(job.optimizer, weights, state, gradient)

        self._step = jax.jit(step, donate_argnums=(0, 1), out_shardings=(whole, by_part, state))
        self._split = along(mesh, REPLICA)

    def _load(self, step: int) -> Batch:
        batch = self._batches[step]
        return batch._replace(arrays=jax.device_put(batch.arrays, self._split))

    def run_epoch(self, epoch: int, on_step: OnStep) -> None:
        steps = self._batches.steps(epoch)
        batch = self._load(steps[0])
        for step in steps:
            loss, self._weights, self._state = self._step(
                self._weights, self._state, self._tables, batch
            )
            real = batch.real
            if step + 1 in steps:
                batch = self._load(step + 1)  # while the devices compute
            # Waiting here matters: CPU devices deadlock when many collectives are queued.
            on_step(float(loss), real)
        nnx.update(self.network, {"layers": self._weights})
