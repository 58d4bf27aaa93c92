"""What a run has done so far: as its caller sees it, and as the sums of the epoch under way."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from partition.errors import UsageError
from partition.runtime import Network
from partition.storage.runs import OWN_METRICS, Line
from partition.training.job import Outcome


@dataclass
class Run:
    """The result of `train`, which `on_epoch` is given too.

    `history` and `summary` are what the run's folder holds, and `epoch` counts finished epochs.
    """

    network: Network = field(repr=False)
    epoch: int = 0
    step: int = 0
    history: list[Line] = field(default_factory=list, repr=False)
    summary: dict[str, Any] = field(default_factory=dict)
    _amend: Callable[[Line, Line], None] | None = field(default=None, repr=False)
    _stopped: bool = field(default=False, repr=False)

    def log(self, **scalars: Any) -> None:
        """Adds numbers to the latest epoch's line. One that is not finite is kept as null."""
        line = self.history[-1] | {name: _scalar(name, value) for name, value in scalars.items()}
        if self._amend:
            self._amend(line, self.history[-1])
        self.history[-1].update(line)

    def stop(self) -> None:
        """Ends the run, normally, after this epoch."""
        self._stopped = True


def _scalar(name: str, value: Any) -> float | None:
    if name in OWN_METRICS:
        raise UsageError(f"log: the run keeps {name!r} itself; use a name such as 'my_{name}'")
    array = np.asarray(value)
    if array.size != 1 or not np.can_cast(array.dtype, np.longdouble):
        given = repr(value) if array.size == 1 else f"an array of shape {array.shape}"
        raise UsageError(f"log: {name} is {given}; give one number")
    number = array.item() if array.dtype.kind in "biu" else float(array.item())
    return number if math.isfinite(number) else None


@dataclass
class Tally:
    """Of the epoch under way."""

    start: int = 0  # the examples that it has used up
    computed: int = 0  # each as often as it was passed over
    counted: int = 0  # in the loss
    loss: float = 0.0  # their sum
    seconds: float = 0.0
    rejected: int = 0
    pushed: int = 0  # the steps with a staleness
    staleness: int = 0  # their sum
    stalest: int = 0

    def add(self, outcome: Outcome) -> None:
        self.start += outcome.examples
        self.computed += outcome.examples * outcome.passes
        if outcome.loss is None:
            self.rejected += 1
            return
        self.counted += outcome.examples
        self.loss += outcome.loss * outcome.examples
        if outcome.staleness is not None:
            self.pushed, self.staleness = self.pushed + 1, self.staleness + outcome.staleness
            self.stalest = max(self.stalest, outcome.staleness)

    def line(self, run: Run) -> Line:
        before = run.history[-1] if run.history else {"seconds": 0, "examples": 0}
        line = {
            "epoch": run.epoch + 1,
            "step": run.step,
            "loss": self.loss / self.counted,
            "seconds": before["seconds"] + self.seconds,
            "examples": before["examples"] + self.computed,
            "examples_per_second": self.computed / self.seconds,
        }
        if self.pushed:
            line["staleness"], line["worst_staleness"] = self.staleness / self.pushed, self.stalest
            line["rejected"] = self.rejected
        return line
