"""An optimiser's steps on a network's own devices, with the state that it keeps there."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

from partition.data import Position
from partition.runtime import Network
from partition.runtime.mesh.processes import everywhere
from partition.storage import LazyArrays
from partition.training.examples.feeding import Feeder
from partition.training.job import Halted, Job, OnStep, Outcome
from partition.training.optimizer.states import export_state, import_state
from partition.training.stepping.step import TrainingStep


class Descent:
    """`replicas` is the number of those in the network's mesh, which take each step together."""

    def __init__(
        self, job: Job, network: Network, replicas: int = 1, all_reduce: str = "native"
    ) -> None:
        self._job, self.network, self._feeder = job, network, Feeder(network.program)
        self.batches = job.batches(job.plan.batch_size * replicas)
        self._step = TrainingStep(job, network, all_reduce)
        self._state: Any = self._step.start(job.leaves(network).trained)
        self._checked = False

    def compile(self) -> None:
        weights, running, frozen = self._job.leaves(self.network)
        fixed, batch = (frozen, *self._step.fixed[1:]), self._feeder.load(self.batches, Position())
        self._step.run.lower(weights, self._state, running, fixed, batch).compile()

    def take(self, positions: Sequence[Position], on_step: OnStep, halted: Halted) -> None:
        """It uses up the network's arrays, and gives it new ones."""
        weights, running, frozen = self._job.leaves(self.network)
        self._step.fixed = fixed = frozen, *self._step.fixed[1:]
        batches = map(partial(self._feeder.load, self.batches), positions)
        with everywhere():
            batch = next(batches, None)
        if not self._checked:
            self._feeder.check_alike()
            self._checked = True
        while batch is not None and not halted():
            loss, weights, self._state, running = self._step.run(
                weights, self._state, running, fixed, batch
            )
            with everywhere():
                try:
                    real, batch = batch.real, next(batches, None)  # while the devices compute
                finally:
                    # Waiting here matters: CPU devices deadlock when many collectives are queued.
                    jax.block_until_ready((loss, weights))
            on_step(Outcome(float(loss), real))
        nnx.update(self.network, {"layers": weights}, {"layers": running})

    def state(self) -> LazyArrays:
        return export_state(self.network, self._job.leaves(self.network).trained, [self._state])

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        weights = self._job.leaves(self.network).trained
        (restored,) = import_state(self.network, weights, [self._state], state)
        shardings = jax.tree.map(lambda x: x.sharding, self._state)
        # A copy, since a step writes over its state, and the caller may keep these arrays.
        self._state = jax.tree.map(jax.numpy.copy, jax.device_put(restored, shardings))
