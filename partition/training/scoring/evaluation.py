"""What is measured after each epoch, and the best weights by that measure."""

import math
from dataclasses import dataclass, replace
from functools import partial

import jax

from partition.data import Batches, Position
from partition.dsl.inputs import Weights
from partition.errors import UsageError
from partition.runtime import Network
from partition.runtime.mesh.processes import everywhere, highest
from partition.storage.runs import Line
from partition.training.examples.datasets import Test, Validation
from partition.training.examples.feeding import Feeder
from partition.training.job import Job
from partition.training.scoring.metrics import measure
from partition.training.stepping.objective import Objective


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
            raise UsageError("the processes have different validation data; give all the same")
        self._job, self._network, self._validation, self._test = job, network, validation, test
        if validation:
            self._objective = Objective(replace(job, loss=validation.loss, pulled=()), network)
            self._summed = jax.jit(partial(self._objective.loss, examples=1))
            size = min(job.plan.batch_size, size)
            self._batches = Batches(validation.examples, size, None)
            self._feeder = Feeder(network.program)
            self._try_loss()

    def __call__(self) -> Line:
        """Of the network as it is now, for an epoch's line."""
        line: Line = {"test_accuracy": None}
        if validation := self._validation:
            found = {"loss": self._loss(len(validation.examples))}
            found |= measure(self._network, validation.examples, validation.metrics)
            line |= {f"validation_{name}": value for name, value in found.items()}
        if self._test:
            line |= {f"test_{k}": x for k, x in measure(self._network, *self._test).items()}
        return line

    def _try_loss(self) -> None:
        """Traces it, so that a mistake is found before the first step."""
        with everywhere():
            batch = self._feeder.load(self._batches, Position())
            try:
                self._summed.trace(self._job.leaves(self._network), self._objective.tables, batch)
            except KeyError as error:
                raise UsageError(
                    f"the loss reads {error}, but the validation data has the arrays "
                    f"{[*batch.arrays]}; give it every array that the loss reads"
                ) from error

    def _loss(self, examples: int) -> float | None:
        total, leaves = 0.0, self._job.leaves(self._network)
        for position in self._batches.ahead(Position()):
            with everywhere():
                batch = self._feeder.load(self._batches, position)
            total += float(self._summed(leaves, self._objective.tables, batch))
        return total / examples if math.isfinite(total) else None
