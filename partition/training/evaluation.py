"""What is measured after each epoch, and the best weights by that measure."""

import math
from dataclasses import dataclass, replace
from functools import partial

import jax

from partition.data import Batches, Position
from partition.dsl.inputs import Weights
from partition.errors import UsageError
from partition.runtime import Network
from partition.runtime.processes import everywhere, highest
from partition.storage.runs import Line
from partition.training.datasets import Test, Validation, do_without
from partition.training.feeding import Feeder
from partition.training.job import Job
from partition.training.metrics import measure
from partition.training.objective import Objective


@dataclass(frozen=True)
class Best:
    """The epoch with the lowest validation loss so far."""

    epoch: int
    loss: float
    weights: Weights


class Evaluation:
    def __init__(
        self, job: Job, network: Network, validation: Validation | None, test: Test | None
    ) -> None:
        size = len(validation.examples) if validation else 0
        if highest(size) != -highest(-size):  # some would wait for the others for ever
            asked_for = bool(highest(bool(validation and validation.asked_for)))
            error = UsageError("the processes have different validation data; give all the same")
            validation = do_without(error, asked_for)
        self._job, self._network, self._validation, self._test = job, network, validation, test
        if validation:
            self._objective = Objective(replace(job, loss=validation.loss, pulled=()), network)
            self._summed = jax.jit(partial(self._objective.loss, examples=1))

    def __call__(self) -> Line:
        """Of the network as it is now, for an epoch's line."""
        line: Line = {"test_accuracy": None}
        if validation := self._validation:
            try:
                found = {"loss": self._loss(validation)}
                found |= measure(self._network, validation.examples, validation.metrics)
                line |= {f"validation_{name}": value for name, value in found.items()}
            except Exception as error:  # the user's loss may raise any
                self._validation = do_without(error, validation.asked_for)
        if self._test:
            line |= {f"test_{k}": x for k, x in measure(self._network, *self._test).items()}
        return line

    def _loss(self, validation: Validation) -> float | None:
        size, total = len(validation.examples), 0.0
        batches = Batches(validation.examples, min(self._job.plan.batch_size, size), None)
        feeder, leaves = Feeder(self._network.program), self._job.leaves(self._network)
        for position in batches.ahead(Position()):
            with everywhere():
                batch = feeder.load(batches, position)
            total += float(self._summed(leaves, self._objective.tables, batch))
        return total / size if math.isfinite(total) else None
