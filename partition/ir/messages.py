"""A layer's halo as messages, and their schedule in rounds of one `ppermute` each."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from partition.ir.feature_groups import Reads
from partition.ir.parts import Parts

# A round pads its messages to its largest, and may send this much of what they hold.
MOST_PADDED = 1.25


@dataclass(frozen=True, eq=False)
class Messages:
    """Message m takes `sizes[m]` of the `sites`, from `starts[m]` on, to another device."""

    sources: np.ndarray
    targets: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    sites: np.ndarray  # of the layer's input, in order within a message
    room: int = 0  # that each message is padded to at least

    def __getitem__(self, chosen: np.ndarray) -> "Messages":
        ends = self.sources[chosen], self.targets[chosen]
        return Messages(*ends, self.starts[chosen], self.sizes[chosen], self.sites)

    def reversed(self) -> "Messages":
        return replace(self, sources=self.targets, targets=self.sources)

    @cached_property
    def size(self) -> int:
        """Of the largest."""
        return int(self.sizes.max(initial=self.room))

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(zip(self.sources.tolist(), self.targets.tolist(), strict=True))

    @property
    def peers(self) -> int:
        """The most devices that one sends to, or receives from."""
        return int(max(np.bincount(x, minlength=1).max() for x in (self.sources, self.targets)))

    def sent_by(self, device: int) -> np.ndarray:
        return self._sites(self.sources == device)

    def received_by(self, device: int) -> np.ndarray:
        return self._sites(self.targets == device)

    def _sites(self, chosen: np.ndarray) -> np.ndarray:
        spans = zip(self.starts[chosen], self.sizes[chosen], strict=True)
        return np.concatenate([self.sites[:0], *(self.sites[i : i + n] for i, n in spans)])


def find_messages(connectivity: Reads, inputs: Parts, outputs: Parts) -> Messages:
    parts = map(outputs.sites, range(len(outputs.counts)))
    return halo_messages(inputs.owners, map(connectivity.sources, parts))


def halo_messages(owners: np.ndarray, reads: Iterable[np.ndarray]) -> Messages:
    """Each site goes once to each other device that reads it. `reads` are by device."""
    halos = []
    for target, read in enumerate(reads):
        halo = read[owners[read] != target].astype(np.int32)
        halos.append(halo[np.argsort(owners[halo], kind="stable")])
    sites, ends = np.concatenate(halos), np.cumsum([len(halo) for halo in halos])
    sources = owners[sites]
    starts = np.union1d(np.flatnonzero(np.diff(sources, prepend=-1)), ends[ends < len(sites)])
    targets = np.searchsorted(ends, starts, side="right")
    return Messages(sources[starts], targets, starts, np.diff(starts, append=len(sites)), sites)


def schedule(messages: Messages, devices: int) -> tuple[Messages, ...]:
    """Rounds in which no device sends or receives twice.

    Largest first, each message joins the first round that has room and stays lean with it.
    """
    order = np.argsort(-messages.sizes, kind="stable")
    members: list[list[int]] = []
    width: list[int] = []
    held: list[int] = []
    # Sets of rounds, as bits. A round too wide for one message is too wide for all later ones.
    sending, receiving, lean = [0] * devices, [0] * devices, 0
    ordered = messages[order]
    for m, (source, target), size in zip(
        order.tolist(), ordered.pairs, ordered.sizes.tolist(), strict=True
    ):
        while free := lean & ~(sending[source] | receiving[target]):
            r = (free & -free).bit_length() - 1
            if width[r] * (len(members[r]) + 1) <= MOST_PADDED * (held[r] + size):
                break
            lean ^= 1 << r
        else:
            r = len(members)
            members.append([])
            width.append(size)
            held.append(0)
            lean |= 1 << r
        members[r].append(m)
        held[r] += size
        sending[source] |= 1 << r
        receiving[target] |= 1 << r
    return tuple(messages[np.array(chosen)] for chosen in members)
