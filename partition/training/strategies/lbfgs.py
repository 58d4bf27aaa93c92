"""L-BFGS on vectors kept elsewhere. It knows only their names, and scalars."""

import itertools
import logging
import math
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from partition.errors import TrainingError
from partition.training.strategies.line_search import Point, fall, line_search

# It has converged when the gradient's norm, or an iteration's fall of the loss, is below these.
# They are SciPy's, and shrink with a first gradient or a first loss that is less than 1.
_GRADIENT, _FALL = 1e-5, 2.2e-9
_SMALL = 1e-3  # a loss that no longer falls is at a minimum only with this relative gradient

WORKING_VECTORS = 5  # besides the weights and the history; the fifth is one that is being replaced


class Vectors(Protocol):
    def evaluate(self) -> float:
        """The loss at the vector "weights". It leaves the vector "gradient"."""

    def dot(self, a: str, b: str) -> float: ...

    def combine(self, target: str, terms: Mapping[str, float]) -> None: ...

    def drop(self, *names: str) -> None: ...


class Pair(NamedTuple):
    """A change of the weights, and the change of the gradient that came with it."""

    s: str
    y: str
    sy: float


class Lbfgs:
    def __init__(self, vectors: Vectors, history: int) -> None:
        self._vectors, self._history, self._numbers = vectors, history, itertools.count()
        self.pairs: list[Pair] = []
        self.loss: float | None = None  # None until the weights are evaluated
        self.scales: tuple[float, float] | None = None  # of the gradient and of the loss
        self.ended: str | None = None

    def iterate(self) -> float:
        """Gives the new loss. If it finds no lower one, or fails, the weights stay as they were."""
        vectors = self._vectors
        if self.loss is None:
            self.loss = vectors.evaluate()
            if not math.isfinite(self.loss):
                raise TrainingError(
                    "the loss or its gradient is not finite at the first weights; scale the input "
                    "with pt.Rescale, and check the loss function"
                )
        start = self.loss
        self.scales = self.scales or (min(self._norm(), 1), min(abs(start), 1))
        vectors.combine("last weights", {"weights": 1})
        vectors.combine("last gradient", {"gradient": 1})
        found = self._search(start)
        if found is None and self.pairs:  # the history may have misled it
            self.forget()
            found = self._search(start)
        if found is None:
            self.ended = "converged" if self._is_level(start, self.scales[0]) else "stalled"
            if self.ended == "stalled":
                logging.getLogger("partition").warning(
                    "Sandblaster has stalled: its line search finds no lower loss, though the "
                    "gradient's norm is still %.3g, so this may be no minimum. Check that the "
                    "loss is smooth and the inputs are standardised.",
                    self._norm(),
                )
            return start
        self.loss, fallen = found
        s, y = self.new_names()
        vectors.combine(s, {"weights": 1, "last weights": -1})
        vectors.combine(y, {"gradient": 1, "last gradient": -1})
        self.remember(s, y)
        flat = self._norm() <= _GRADIENT * self.scales[0]
        slow = fallen <= _FALL * max(abs(start), self.scales[1])
        if flat or (slow and self._is_level(start, self.scales[0])):
            self.ended = "converged"
        return self.loss

    def new_names(self) -> tuple[str, str]:
        number = next(self._numbers)
        return f"s{number}", f"y{number}"

    def remember(self, s: str, y: str) -> None:
        if (sy := self._vectors.dot(s, y)) > 0:
            self.pairs.append(Pair(s, y, sy))
        else:  # it would make a direction that leads uphill
            self._vectors.drop(s, y)
        self.forget(keep=self._history)

    def forget(self, keep: int = 0) -> None:
        while len(self.pairs) > keep:
            self._vectors.drop(*self.pairs.pop(0)[:2])

    def _is_level(self, loss: float, first: float) -> bool:
        """A squared error's gradient, and so its rounding, grows with the root of the loss."""
        return self._norm() <= _SMALL * max(first, math.sqrt(abs(loss)))

    def _norm(self) -> float:
        return math.sqrt(self._vectors.dot("gradient", "gradient"))

    def _search(self, loss: float) -> tuple[float, float] | None:
        """The loss along a new direction, and how far it fell."""
        vectors, tried, found = self._vectors, [], None

        def at(step: float) -> Point:
            vectors.combine("weights", {"last weights": 1, "direction": step})
            tried.append(vectors.evaluate())
            return Point(step, tried[-1], vectors.dot("gradient", "direction"))

        self._choose_direction()
        start = Point(0, loss, vectors.dot("gradient", "direction"))
        try:
            if start.slope < 0:
                found = line_search(at, start, 1 if self.pairs else (-start.slope) ** -0.5)
        finally:
            if found is None:
                vectors.combine("weights", {"last weights": 1})
                vectors.combine("gradient", {"last gradient": 1})
        if tried and not self.pairs and not any(map(math.isfinite, tried)):
            raise TrainingError(
                "the loss or its gradient is not finite after even the shortest step downhill; "
                "check that the loss function is defined around these weights"
            )
        return None if found is None else (found.loss, fall(start, found))

    def _choose_direction(self) -> None:
        """The two-loop recursion."""
        dot, combine = self._vectors.dot, self._vectors.combine
        combine("direction", {"gradient": -1})
        shares = []
        for s, y, sy in reversed(self.pairs):
            shares.append(dot(s, "direction") / sy)
            combine("direction", {"direction": 1, y: -shares[-1]})
        for _, y, sy in self.pairs[-1:]:
            combine("direction", {"direction": sy / dot(y, y)})
        for (s, y, sy), share in zip(self.pairs, reversed(shares), strict=True):
            combine("direction", {"direction": 1, s: share - dot(y, "direction") / sy})
