"""Which rows of an axis each device holds, or asks for."""

import hashlib
from functools import cached_property, lru_cache

import numpy as np

from partition.ir.parts import Parts, cut_line


class Slots:
    """`table[device, slot]` is a row of an axis of `length`, or -1 in the padding.

    A value that lies in slots has each row in one of them. A request may name a row many times.
    One that `changes` depends on a call's indices, so a program may rely only on its shape.
    """

    def __init__(self, table: np.ndarray, length: int, changes: bool = False) -> None:
        self.table, self.length = np.ascontiguousarray(table, np.int32), length
        (self.devices, self.size), self.changes = table.shape, changes

    @cached_property
    def _key(self) -> tuple[object, ...]:
        return self.length, self.table.shape, self.changes, hashlib.sha1(self.table.data).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slots) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @cached_property
    def real(self) -> np.ndarray:
        return self.table >= 0

    @cached_property
    def padded(self) -> bool:
        return self.changes or not self.real.all()

    @cached_property
    def places(self) -> np.ndarray:
        """Of each row, when the slots of all devices are put end to end."""
        places = np.zeros(self.length, np.int32)
        places[self.table[self.real]] = np.flatnonzero(self.real)
        return places

    @cached_property
    def owners(self) -> np.ndarray:
        return self.places // self.size

    @cached_property
    def in_slabs(self) -> bool:
        """Whether each device has a range of rows, in its first slots."""
        return bool(
            (np.diff(self.places) > 0).all() and (self.real[:, :-1] >= self.real[:, 1:]).all()
        )

    def mapped(self, rows: np.ndarray, length: int) -> "Slots":
        """With `rows[i]` for row i, or with padding where that is outside the new `length`."""
        rows = np.where((rows >= 0) & (rows < length), rows, -1)
        return Slots(np.where(self.real, rows[self.table], -1), length, self.changes)

    def widened(self, size: int) -> "Slots":
        """With spare room, since they change."""
        table = np.full((self.devices, size), -1, np.int32)
        table[:, : self.size] = self.table
        return Slots(table, self.length, changes=True)

    def nested(self, outer: int, inner: int) -> "Slots":
        """Those of the axis that a reshape makes of `(outer, length, inner)`."""
        table = self.table[:, None, :, None].astype(np.int64)
        rows = (np.arange(outer)[:, None, None] * self.length + table) * inner + np.arange(inner)
        merged = np.where(table >= 0, rows, -1).reshape(self.devices, -1)
        return Slots(merged, outer * self.length * inner, self.changes)


def of_lists(rows: list[np.ndarray], length: int) -> Slots:
    table = np.full((len(rows), max(1, *map(len, rows))), -1, np.int32)
    for own, each in zip(table, rows, strict=True):
        own[: len(each)] = each
    return Slots(table, length)


def of_owners(owners: np.ndarray, devices: int) -> Slots:
    return of_lists([*map(Parts(owners, devices).sites, range(devices))], len(owners))


@lru_cache(64)
def slabs(length: int, devices: int) -> Slots:
    """As equal as can be, so that those of axes with nearly the same length nearly agree."""
    return of_owners(cut_line(length, devices), devices)


def sharded(length: int, devices: int) -> Slots:
    """As XLA divides an axis, with all padding at the end."""
    rows = np.arange(-(-length // devices) * devices).reshape(devices, -1)
    return Slots(np.where(rows < length, rows, -1), length)
