"""How one value reaches the devices that read it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import TypeVar

import numpy as np

from partition.errors import UsageError
from partition.ir.connectivity import Everything, SameSite
from partition.ir.feature_groups import Reads
from partition.ir.layouts import Cover
from partition.ir.messages import Messages, find_messages, schedule
from partition.ir.nodes import Node
from partition.ir.parts import Parts

# The sites that the devices read of one value, together.
MOST_READ = 400_000_000

# A halo takes a round for each peer, and a round about as long as moving this many values an
# example. With few peers a halo is always sent; with very many, the program would be too long.
_ROUND_VALUES, _FEW_PEERS, _MOST_PEERS = 1024, 32, 1024

T = TypeVar("T")


class Route(StrEnum):
    WHOLE = "whole"  # every device has a copy, and reads it as it is
    TAKE = "take"  # it does not lie in parts, and each device takes its sites with their halo
    STAY = "stay"  # it lies in parts, and each is used where it is
    HALO = "halo"  # it lies in parts, and halos are exchanged
    GATHER = "gather"  # it lies in parts, and every device gets them all


@dataclass(frozen=True, eq=False)
class Link:
    connectivity: Reads | Everything
    source: Node
    source_parts: Parts | None  # None where the source does not lie in parts
    readers: Parts
    held: Cover | None = None  # those of its sites that each device was given, if not all
    everywhere: bool = False  # whether every device computes all the readers
    backwards: bool = False  # whether the readers send sums to the source, by its halo's messages
    batch_first: bool = False  # whether the readers can pick their inputs out of a whole source
    apart: bool = False  # whether they can read a halo that is not joined to the part

    @cached_property
    def _key(self) -> tuple[object, ...]:
        """All that its tables depend on, so that layers can share them."""
        source = self.source.sites, self.source_parts, self.held
        return self.connectivity, *source, self.readers, self.route

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Link) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def devices(self) -> int:
        return len(self.readers.counts)

    @property
    def selective(self) -> Reads:
        assert not isinstance(self.connectivity, Everything)
        return self.connectivity

    @cached_property
    def route(self) -> Route:
        dense = isinstance(self.connectivity, Everything)
        if self.source_parts is None:
            return Route.WHOLE if dense or self.everywhere or self.batch_first else Route.TAKE
        if dense:
            return Route.GATHER
        if isinstance(self.connectivity, SameSite) and self.readers.same_as(self.source_parts):
            return Route.STAY
        if self.source.on:
            return Route.HALO
        if self.devices <= _FEW_PEERS or self.backwards or self.messages.peers <= _FEW_PEERS:
            return Route.HALO
        peers, halo = self.messages.peers, self.messages.sizes.sum() / self.devices
        unread = (self.source.sites - halo) * self.source.features
        return Route.GATHER if peers > _MOST_PEERS or unread < peers * _ROUND_VALUES else Route.HALO

    @property
    def needs_taps(self) -> bool:
        """Whether the readers need a table to find their inputs in the buffer."""
        if isinstance(self.connectivity, SameSite):
            return self.route in (Route.HALO, Route.GATHER)
        return not isinstance(self.connectivity, Everything)

    @property
    def reorders(self) -> bool:
        """Whether sites that read their own must first be picked out of the buffer."""
        return isinstance(self.connectivity, SameSite) and self.needs_taps

    @property
    def picks(self) -> bool:
        """Whether a device takes fewer sites than its copy has."""
        fewer = self.held is None or isinstance(self.connectivity, SameSite)
        return self.route is Route.TAKE and self.devices > 1 and fewer

    @property
    def messages(self) -> Messages:
        """What the readers need of a source that lies in parts."""
        above = self.source_parts
        assert above is not None
        return self._once("messages", lambda: find_messages(self.selective, above, self.readers))

    @property
    def rounds(self) -> tuple[Messages, ...]:
        if self.route is not Route.HALO or self.devices == 1:
            return ()
        return self._once("rounds", lambda: schedule(self.messages, self.devices))

    def taken(self, device: int) -> np.ndarray:
        """The sites in a device's buffer, if the source does not lie in parts."""
        if self.held and not self.picks:
            return self.held.sites(device)
        return self._read(device) if self.picks else np.arange(self.source.sites)

    @property
    def total_taken(self) -> int:
        return sum(self._taken_sizes()) if self.picks else self.buffer_size * self.devices

    @property
    def buffer_size(self) -> int:
        """The source's sites that a device holds for its readers, with padding."""
        if self.picks:
            return max(1, *self._taken_sizes())
        if self.source_parts is None or self.route is Route.GATHER:
            return self.held.size if self.held else self.source.sites
        return self.source_parts.size + sum(round.size for round in self.rounds)

    def check_size(self) -> None:
        """From a sample of the devices, so that a refusal is quick."""
        if self.everywhere or isinstance(self.connectivity, Everything):
            return
        busy = np.flatnonzero(self.readers.counts)
        if self.source.sites * len(busy) <= MOST_READ:
            return
        sample = busy[:: -(-len(busy) // 7)]
        read = np.mean([len(self._read(device)) for device in sample]) * len(busy)
        if read > MOST_READ:
            raise UsageError(
                f"{self.devices:,} devices would read about {read:,.0f} sites of "
                f"{self.source.scope!r}, halos included; the limit is {MOST_READ:,}, so use fewer "
                "devices or a smaller window"
            )

    def _read(self, device: int) -> np.ndarray:
        return self.selective.sources(self.readers.sites(device))

    def _taken_sizes(self) -> list[int]:
        return self._once("taken", lambda: [len(self._read(d)) for d in range(self.devices)])

    def _once(self, what: str, make: Callable[[], T]) -> T:
        known, key = self.readers.known, (what, self.connectivity, self.source_parts)
        if key not in known:
            known[key] = make()
        return known[key]
