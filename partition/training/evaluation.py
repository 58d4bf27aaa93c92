"""What is measured after each epoch, and the best weights by that measure."""

import math
from dataclasses import dataclass, replace
from functools import partial

import jax

from partition.data import Batches, Position
from partition.dsl.inputs import Weights
from partition.runtime import Network
from partition.runtime.network import program_of
from partition.runtime.processes import everywhere
from partition.storage.runs import Line
from partition.training.datasets import Test, Validation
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
        self._job, self._network, self._validation, self._test = job, network, validation, test
        if validation:
            self._objective = Objective(replace(job, loss=validation.loss, pulled=()), network)
            self._summed = jax.jit(partial(self._objective.loss, examples=1))

    def __call__(self) -> Line:
        """Of the network as it is now, for an epoch's line."""
        line: Line = {"test_accuracy": None}
        if self._validation:
            line["validation_loss"] = self._loss(self._validation)
        for name, own in {"validation": self._validation, "test": self._test}.items():
            found = measure(self._network, own.examples, own.metrics) if own else {}
            line |= {f"{name}_{metric}": value for metric, value in found.items()}
        return line

    def _loss(self, validation: Validation) -> float | None:
        size, total = len(validation.examples), 0.0
        batches = Batches(validation.examples, min(self._job.plan.batch_size, size), None)
        feeder, leaves = Feeder(program_of(self._network)), self._job.leaves(self._network)
        for position in batches.ahead(Position()):
            with everywhere():
                batch = feeder.load(batches, position)
            total += float(self._summed(leaves, self._objective.tables, batch))
        return total / size if math.isfinite(total) else None
