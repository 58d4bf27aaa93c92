"""The messages that bring each device the rows that it wants, with spare room if those change."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from partition.ir.messages import Messages, halo_messages, schedule
from partition.ir.slots import Slots

Pair = tuple[int, int]  # a sender and a receiver

# More rounds than this become one all-to-all, if its padding is small or they are very many.
_MANY_ROUNDS, _MOST_ROUNDS, _MOST_PADDED = 16, 128, 2
# Among this many devices, a halo that has outgrown its room gets room between all pairs.
_FEW_DEVICES = 8


class Round(NamedTuple):
    pairs: tuple[Pair, ...]
    size: int  # of each message, with padding


@dataclass(frozen=True)
class Rounds:
    """All that a program knows of a halo. Any halo that they hold is only other tables."""

    each: tuple[Round, ...] = ()
    together: bool = False  # whether there is one round, in which each device sends to every device

    @classmethod
    def of(cls, messages: Messages, devices: int, may_join: bool = True) -> "Rounds":
        """Between slabs all devices send in one direction at a time, and so have equal buffers."""
        shifts = (messages.targets - messages.sources) % devices
        if len(distinct := np.unique(shifts)) <= 2:
            rounds = tuple(messages[shifts == shift] for shift in distinct)
        else:
            rounds = schedule(messages, devices)
        lean = devices * messages.size <= _MOST_PADDED * sum(x.size for x in rounds)
        together = may_join and len(rounds) > (_MANY_ROUNDS if lean else _MOST_ROUNDS)
        rounds = (messages,) if together else rounds
        return cls(tuple(Round(tuple(x.pairs), x.size) for x in rounds), together)

    @cached_property
    def _room(self) -> dict[Pair, int]:
        return {pair: x.size for x in self.each for pair in x.pairs}

    def hold(self, messages: Messages) -> bool:
        sizes = zip(messages.pairs, messages.sizes.tolist(), strict=True)
        return all(size <= self._room.get(pair, 0) for pair, size in sizes)

    def filled(self, messages: Messages) -> Iterator[Messages]:
        numbers = {pair: number for number, pair in enumerate(messages.pairs)}
        starts, sizes = np.append(messages.starts, [0]), np.append(messages.sizes, [0])
        for pairs, size in self.each:
            own, (sources, targets) = [numbers.get(pair, -1) for pair in pairs], np.transpose(pairs)
            yield Messages(sources, targets, starts[own], sizes[own], messages.sites, size)

    def grown(
        self, needs: Sequence[Messages], held: Slots, generous: bool, may_join: bool = True
    ) -> "Rounds":
        """With spare room for those messages too, which are rows of `held`."""
        sizes, devices = dict(self._room), held.devices
        for messages in needs:
            for pair, n in zip(messages.pairs, messages.sizes.tolist(), strict=True):
                spare = (n // 2 + 16 if generous else n // 7 + 4) + min(n, held.size // 20)
                sizes[pair] = max(sizes.get(pair, 0), min(n + spare, held.size))
        most, shifts = max(sizes.values(), default=0), list[int]()
        if chain := all(abs(source - target) == 1 for source, target in sizes):
            shifts = [1, -1]
        elif generous and devices <= _FEW_DEVICES:
            received = np.bincount([target for _, target in sizes], [*sizes.values()]).max()
            shifts = [*range(1, devices)] * bool(most * (devices - 1) <= 3 * received + 512)
        if most and shifts:
            pairs = ((d, d + shift) for shift in shifts for d in range(devices))
            sizes = {(a, b % devices): most for a, b in pairs if not chain or 0 <= b < devices}
        sources, targets = np.array([*sizes], int).reshape(-1, 2).T
        room = np.array([*sizes.values()], int)
        return self.of(Messages(sources, targets, 0 * room, room, room[:0]), devices, may_join)


class Halo(NamedTuple):
    """A device's buffer is its own slots, and then what arrives in each round."""

    rounds: Rounds
    messages: tuple[Messages, ...]  # of each round
    send: np.ndarray  # [device, halo]: the slots that go out, or -1
    positions: np.ndarray  # [device, request]: where each wanted row is in the buffer, or -1
    changes: bool


def messages_for(held: Slots, wanted: Slots) -> Messages:
    if held.devices == 1:
        return Messages(none := np.zeros(0, np.int32), none, none, none, none)
    owners = np.append(held.owners, np.int32(-1))  # the last is that of the padding
    halos = (own[(owners[own] != d) & (own >= 0)] for d, own in enumerate(wanted.table))
    return halo_messages(held.owners, map(np.unique, halos))


def find_halo(held: Slots, wanted: Slots, messages: Messages, rounds: Rounds) -> Halo:
    devices, together, filled = held.devices, rounds.together, tuple(rounds.filled(messages))
    slots = np.append(held.places % held.size, np.int32(-1))
    width = sum(x.size for x in filled) * (devices if together else 1)
    send, received = np.full((2, devices, width), -1, np.int32)
    offset = 0
    for each in filled:
        for (source, target), start, size in zip(each.pairs, each.starts, each.sizes, strict=True):
            rows = each.sites[start : start + size]
            send[source, offset + together * target * each.size :][:size] = slots[rows]
            received[target, offset + together * source * each.size :][:size] = rows
        offset += each.size
    positions, where = np.empty_like(wanted.table), slots.copy()
    for device, rows in enumerate(received):
        halo = rows[rows >= 0]
        where[halo] = held.size + np.flatnonzero(rows >= 0)
        positions[device] = where[wanted.table[device]]
        where[halo] = slots[halo]
    return Halo(rounds, filled, send, positions, held.changes or wanted.changes)
