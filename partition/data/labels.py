"""What the array "y" must hold for a loss."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from partition.errors import UsageError
from partition.ir.connectivity import On

Kind = Literal["classes", "probabilities", "values"]

# A batch's mask of the labels that are not ignored, if any may be.
COUNTED = "y counted"


def one_hot_values(y: np.ndarray) -> np.ndarray:
    """Which values are a 0 or a 1, in a row that adds up to 1."""
    return ((y == 0) | (y == 1)) & (y.sum(-1, keepdims=True) == 1)


@dataclass(frozen=True)
class Labels:
    """Labels for an output of `shape`: a class number for its last axis, or a number for each of
    its values. Class numbers may be one-hot, and also serve as probabilities, one against all."""

    kind: Kind
    shape: tuple[int, ...]
    ignored: float | None = None
    as_given: bool = False  # for a loss that does not name its labels, and expects the user's form
    on: On | None = (
        None  # for an output on a GraphInput. Each of its rows then counts as an example
    )

    def shaped(self, y: Any, place: str = "") -> Any:
        """A last axis of size 1 is added or removed as needed."""
        grid, given = self.shape[:-1], y.shape[1:]
        if self.kind != "classes" and self.shape in (given, (*given, 1)):
            return y.reshape(*y.shape[:1], *self.shape)
        if self.kind != "values" and given in (grid, (*grid, 1)):
            return y.reshape(*y.shape[:1], *grid)
        if self.kind == "classes" and given == self.shape:
            return y
        wanted, fix = self.shape, "give a number for each of the model's outputs"
        if self.kind == "classes":
            wanted, fix = grid, f"give class numbers, or one-hot rows of {self.shape[-1]}"
        raise UsageError(
            f"{place}: 'y' has shape {y.shape}, but labels need the shape "
            f"{(*y.shape[:1], *wanted)}; {fix}"
        )

    def good(self, y: np.ndarray) -> tuple[np.ndarray, str]:
        """Which of the shaped labels are allowed, and what to say of the others."""
        allowed, fix = self._allowed(y)
        if self.ignored is not None:
            return allowed | self._is_ignored(y), fix
        return allowed, f"{fix} (ignore_label names a value that stands for no label)"

    def for_batch(self, given: np.ndarray) -> dict[str, np.ndarray]:
        """Ignored labels become 0, so that no loss meets a NaN or a class that does not exist."""
        y, mask = self.shaped(given), {}
        if self.ignored is not None:
            ignored = self._is_ignored(y)
            y = np.where(ignored, np.zeros((), y.dtype), y)
            mask[COUNTED] = ~(ignored[..., 0] if self._one_hot(y) else ignored)
        return {"y": y.reshape(given.shape) if self.as_given else self.converted(y), **mask}

    def converted(self, y: Any) -> Any:
        y = y.argmax(-1) if self._one_hot(y) else y
        return y.astype(np.int32 if self.numbered(y) else np.float32)

    def numbered(self, y: Any) -> bool:
        return y.ndim == len(self.shape)

    def counts(self, batch: dict[str, np.ndarray]) -> np.ndarray:
        """Of the labels that count, by class. Values are all of one class."""
        y = self.converted(self.shaped(batch["y"]))
        own = y[batch[COUNTED]] if COUNTED in batch else y.ravel()
        if self.numbered(y):
            return np.bincount(own, minlength=self.shape[-1])
        ones = own.sum(dtype=float)
        return np.array([own.size] if self.kind == "values" else [own.size - ones, ones])

    def _allowed(self, y: np.ndarray) -> tuple[np.ndarray, str]:
        if self.numbered(y):
            count = self.shape[-1]
            fix = f"the model has {count} outputs, so labels are the whole numbers 0 to {count - 1}"
            return (y >= 0) & (y < count) & (y == np.round(y)), fix
        if self.kind == "classes":
            fix = "a one-hot row has one 1 among zeros; for other targets, use another loss"
            return one_hot_values(y), fix
        if self.kind == "probabilities":
            return (y >= 0) & (y <= 1), "binary labels are 0 and 1, or probabilities between them"
        return np.isfinite(y), "replace or drop it"

    def _is_ignored(self, y: np.ndarray) -> np.ndarray:
        assert self.ignored is not None
        found = np.isnan(y) if math.isnan(self.ignored) else y == self.ignored
        return found.all(-1, keepdims=True) if self._one_hot(y) else found

    def _one_hot(self, y: Any) -> bool:
        return self.kind == "classes" and not self.numbered(y)
