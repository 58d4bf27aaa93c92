"""Keeps what a trainer needs to go on after processes that held its state are lost.

All shards go back, not just the dead one, so that a deterministic run ends as an undisturbed one.
"""

import logging
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from flax import nnx

from partition.data import Position
from partition.errors import ClusterError, LostError
from partition.storage import LazyArrays
from partition.training.job import Halted, Job, OnStep, Trainer
from partition.workers import actors


class Recovering:
    """A trainer whose network and `state` are always those of the last `advance` that came to its
    end, which is where checkpoints are taken. After a `LostError`, the next starts from there.

    Everything goes back, and not just what was lost, so that all parts are at the same step.
    """

    def __init__(self, job: Job, trainer: Trainer) -> None:
        self._job, self._trainer, self.network = job, trainer, trainer.network
        self._state: LazyArrays | None = None
        self._losses = 0  # in a row

    @property
    def ended(self) -> str | None:
        return self._trainer.ended

    @property
    def failed_replicas(self) -> int:
        return self._trainer.failed_replicas

    def advance(self, first: Position, most: int | None, on_step: OnStep, halted: Halted) -> None:
        self.state()
        self._attempt(partial(self._trainer.advance, first, most, on_step, halted))

    def adopt(self, changed: bool) -> None:
        if changed:
            self._insist(partial(self._trainer.adopt, changed))

    def state(self) -> LazyArrays:
        if self._state is None:
            self._insist(lambda: None)
        assert self._state is not None
        return self._state

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        self._insist(partial(self._trainer.restore, state))

    def mend(self) -> None:
        self._trainer.mend()
        self._trainer.adopt(changed=True)
        if self._state is not None:
            self._trainer.restore({name: make() for name, make in self._state.items()})

    def _insist(self, action: Callable[[], None]) -> None:
        while True:
            try:
                return self._attempt(action)
            except LostError as error:
                logging.getLogger("partition").warning("No update is lost, though %s.", error)

    def _attempt(self, action: Callable[[], None]) -> None:
        leaves = self._job.leaves(self.network)
        try:
            if self._losses:
                self.mend()
            action()
            self._state, self._losses = self._trainer.state(), 0
        except (LostError, ClusterError) as error:
            nnx.update(self.network, *({"layers": group} for group in leaves))
            self._losses += 1
            if isinstance(error, LostError) and self._losses >= actors.LIVES:
                raise ClusterError(
                    f"{error}, and the run has now been set back {self._losses} times in a row"
                ) from error
            raise
