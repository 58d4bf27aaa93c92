"""Which rows of an axis each device holds, and the messages that bring it others."""

import hashlib
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from partition.ir.messages import Messages, halo_messages, schedule
from partition.ir.parts import Parts, cut_line

# More rounds than this become one all-to-all, if its padding is small or they are very many.
_MANY_ROUNDS, _MOST_ROUNDS, _MOST_PADDED = 16, 128, 2


class Slots:
    """`table[device, slot]` is a row of an axis of `length`, or -1 in the padding.

    A value that lies in slots has each row in one of them. A request may name a row many times.
    """

    def __init__(self, table: np.ndarray, length: int) -> None:
        self.table, self.length = np.ascontiguousarray(table, np.int32), length
        self.devices, self.size = table.shape
        self._key = length, table.shape, hashlib.sha1(self.table.data).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slots) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @cached_property
    def real(self) -> np.ndarray:
        return self.table >= 0

    @cached_property
    def padded(self) -> bool:
        return not self.real.all()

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
        return Slots(np.where(self.real, rows[self.table], -1), length)

    def nested(self, outer: int, inner: int) -> "Slots":
        """Those of the axis that a reshape makes of `(outer, length, inner)`."""
        table = self.table[:, None, :, None].astype(np.int64)
        rows = (np.arange(outer)[:, None, None] * self.length + table) * inner + np.arange(inner)
        merged = np.where(table >= 0, rows, -1).reshape(self.devices, -1)
        return Slots(merged, outer * self.length * inner)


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


class Halo(NamedTuple):
    """A device's buffer is its own slots, and then what arrives in each round."""

    rounds: tuple[Messages, ...]
    together: bool  # whether there is one round, in which each device sends to every device
    send: np.ndarray  # [device, halo]: the slots that go out, or -1
    positions: np.ndarray  # [device, request]: where each wanted row is in the buffer, or -1


def find_halo(held: Slots, wanted: Slots) -> Halo:
    devices, owners, slots = held.devices, held.owners, held.places % held.size
    asked = [own[own >= 0] for own in wanted.table]
    messages = halo_messages(owners, [np.unique(x[owners[x] != d]) for d, x in enumerate(asked)])
    rounds = _rounds(messages, devices)
    lean = devices * messages.size <= _MOST_PADDED * sum(x.size for x in rounds)
    together = len(rounds) > (_MANY_ROUNDS if lean else _MOST_ROUNDS)
    rounds = (messages,) if together else rounds
    width = devices * messages.size if together else sum(x.size for x in rounds)
    send, received = np.full((2, devices, width), -1, np.int32)
    offset = 0
    for each in rounds:
        for (source, target), start, size in zip(each.pairs, each.starts, each.sizes, strict=True):
            rows = each.sites[start : start + size]
            send[source, offset + together * target * each.size :][:size] = slots[rows]
            received[target, offset + together * source * each.size :][:size] = rows
        offset += each.size
    positions, where = np.full(wanted.table.shape, -1, np.int32), slots.copy()
    for device, rows in enumerate(received):
        halo = rows[rows >= 0]
        where[halo] = held.size + np.flatnonzero(rows >= 0)
        positions[device, wanted.real[device]] = where[asked[device]]
        where[halo] = slots[halo]
    return Halo(rounds, together, send, positions)


def _rounds(messages: Messages, devices: int) -> tuple[Messages, ...]:
    """Between slabs all devices send in one direction at a time, and so have equal buffers."""
    shifts = (messages.targets - messages.sources) % devices
    if len(distinct := np.unique(shifts)) <= 2:
        return tuple(messages[shifts == shift] for shift in distinct)
    return schedule(messages, devices)
