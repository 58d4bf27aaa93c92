"""A value's sites, grouped by their owners."""

import hashlib
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from partition.ir.connectivity import IndexSet


class Parts:
    """A device keeps its sites in their global order, in `size` slots; the rest is padding."""

    def __init__(self, owners: np.ndarray, devices: int) -> None:
        self.owners = np.array(owners, np.int32).ravel()
        self.owners.flags.writeable = False
        self.counts = np.bincount(self.owners, minlength=devices)
        self.size = max(int(self.counts.max()), 1)
        self._starts = np.cumsum(self.counts) - self.counts
        # Their halos and boxes, so that equal layers work those out once.
        self.known: dict[Any, Any] = {}
        self._homes: Parts | None = None
        self._rows: dict[IndexSet, Parts] = {}

    @property
    def homes(self) -> "Parts":
        return self._homes or self

    def rows(self, index: IndexSet) -> "Parts":
        """The owners of a value's rows, if these are those of their homes."""
        if index.plain:
            return self
        if index not in self._rows:
            self._rows[index] = Parts(index.of_rows(self.owners), len(self.counts))
            self._rows[index]._homes = self
        return self._rows[index]

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.owners.data).digest()

    @property
    def padded(self) -> bool:
        return bool(self.counts.min() < self.size)

    @property
    def mostly_padding(self) -> bool:
        """If so, a sum over the devices brings all sites together with less than a gather."""
        return self.imbalance > 2

    @property
    def imbalance(self) -> float:
        return float(self.size / self.counts.mean())

    def same_as(self, other: "Parts") -> bool:
        return self is other or np.array_equal(self.owners, other.owners)

    def sites(self, device: int) -> np.ndarray:
        start = self._starts[device]
        return self._by_owner[start : start + self.counts[device]]

    def boxes(self, grid: tuple[int, ...]) -> tuple[np.ndarray, tuple[int, ...]]:
        """Each part's lowest corner on a grid, and the shape of a box that holds any part."""
        if len(self.counts) == 1:
            return np.zeros((1, len(grid)), int), grid
        if grid not in self.known:
            places, busy = np.array(np.unravel_index(self._by_owner, grid)).T, self.counts > 0
            corners = np.zeros((len(busy), len(grid)), int)
            corners[busy] = np.minimum.reduceat(places, self._starts[busy])
            sides = np.maximum.reduceat(places, self._starts[busy]) - corners[busy] + 1
            self.known[grid] = corners, tuple(sides.max(0).tolist())
        return self.known[grid]

    @cached_property
    def slots(self) -> np.ndarray:
        """Where each site lies in its owner's part."""
        slots = np.empty_like(self.owners)
        slots[self._by_owner] = np.arange(len(slots)) - np.repeat(self._starts, self.counts)
        return slots

    @cached_property
    def _by_owner(self) -> np.ndarray:
        return stable_order(self.owners, len(self.counts))


def stable_order(keys: np.ndarray, count: int) -> np.ndarray:
    """`argsort` of numbers below `count`. NumPy's is a radix sort only for 16 bits."""
    if count <= 1 << 16:
        return np.argsort(keys.astype(np.uint16), kind="stable").astype(np.int32)
    return np.sort(keys.astype(np.int64) << 32 | np.arange(len(keys))).astype(np.int32)


@lru_cache(16)
def lone(sites: int) -> Parts:
    """Those of a device that has all sites."""
    return Parts(np.zeros(sites, np.int32), 1)


def cut_line(sites: int, devices: int) -> np.ndarray:
    return np.repeat(np.arange(devices), np.diff(even_bounds(sites, devices)))


def cut_work(work: np.ndarray, devices: int) -> np.ndarray:
    """Ranges of consecutive sites, with nearly equal sums of `work`."""
    middles = 2 * np.cumsum(work, dtype=np.int64) - work
    owners = middles * devices // (2 * work.sum(dtype=np.int64))
    return np.minimum(owners, devices - 1).astype(np.int32)  # the last sites may have no work


def even_bounds(sites: int, devices: int) -> np.ndarray:
    return -(-sites * np.arange(devices + 1) // devices)
