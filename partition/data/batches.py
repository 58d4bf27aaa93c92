"""The order of the examples. It depends on the seed and the epoch alone, whoever asks and when."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from partition.data.examples import Examples


class Position(NamedTuple):
    """Where a batch begins. It counts examples, so that a run can go on with another batch size."""

    step: int = 0
    epoch: int = 0
    start: int = 0  # the examples of this epoch that come before


class Batch(NamedTuple):
    """The arrays of one step. The rows past the first `real` are padding."""

    arrays: dict[str, Any]
    real: int
    step: int


class Batches:
    """Without a `seed`, the examples keep their own order."""

    def __init__(
        self, examples: Examples, size: int, seed: int | None, *, pad: bool = True
    ) -> None:
        self._examples, self._size, self._seed, self._pad = examples, size, seed, pad
        self._order = lru_cache(maxsize=1)(
            lambda seed, epoch: np.random.default_rng([seed, epoch]).permutation(len(examples))
        )

    def ahead(self, first: Position, most: int | None = None) -> list[Position]:
        """The batches from `first` to the end of its epoch, or the `most` that come first."""
        starts = range(first.start, len(self._examples), self._size)[:most]
        return [Position(first.step + i, first.epoch, start) for i, start in enumerate(starts)]

    def rows(self, at: Position) -> int:
        """Of that batch, with any padding."""
        return self._size if self._pad else min(self._size, len(self._examples) - at.start)

    def __getitem__(self, at: Position) -> Batch:
        return self.read(at, slice(None))

    def read(self, at: Position, rows: slice) -> Batch:
        """Only those rows of the arrays."""
        indices = np.arange(at.start, min(at.start + self._size, len(self._examples)))
        if self._seed is not None:  # in ascending order, which files read fastest
            indices = np.sort(self._order(self._seed, at.epoch)[indices])
        if len(indices) == self.rows(at):
            return Batch(self._examples[indices[rows]], len(indices), at.step)
        # The padding is real examples, since zeros could make a loss that is not finite.
        distinct, again = np.unique(np.resize(indices, self._size)[rows], return_inverse=True)
        arrays = {name: array[again] for name, array in self._examples[distinct].items()}
        return Batch(arrays, len(indices), at.step)
