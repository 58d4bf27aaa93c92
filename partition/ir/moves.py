"""The operations that bring a value from one layout to another. Each knows its own bytes.

What is only moved travels in the plan's precision, and what is summed in float32.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from partition.ir.layouts import DTYPE_BYTES, FLOAT_BYTES, Value
from partition.ir.links import Link
from partition.ir.messages import Messages
from partition.ir.parts import Parts


class Transfer(NamedTuple):
    """One collective, in bytes."""

    needed: int  # summed over the devices
    sent: int  # the same with padding
    received: int  # by one device. A sum counts as a scatter and a gather
    round: Messages | None = None  # of a permute
    phases: int = 1
    personal: bool = False  # whether each pair of devices has a message of its own
    times: int = 1  # in a step. `needed` and `sent` are of all those times, and `received` of one
    joined: bool = False  # whether the compiler makes one collective of all such in a step


def summed(values: int, devices: int) -> list[Transfer]:
    size = values * FLOAT_BYTES
    return [Transfer(size * devices, size * devices, 2 * size, phases=2)] * (devices > 1)


def _gathered(needed: int, sent: int, devices: int, width: int) -> Transfer:
    return Transfer(needed * devices * width, sent * devices * width, sent * width)


def _scattered(needed: int, sent: int) -> Transfer:
    return Transfer(needed * FLOAT_BYTES, sent * FLOAT_BYTES, sent * FLOAT_BYTES)


@dataclass(frozen=True, eq=False)
class Move:
    source: Value
    result: Value
    key: str  # of its tables, among those of its primitive
    devices: int
    dtype: str
    # Whether another move takes the same gradient back the same way. XLA then sends it once.
    echoes: bool = field(default=False, kw_only=True)

    @property
    def returns(self) -> bool:
        return self.source.learned and not self.echoes

    def transfers(self, batch: int) -> list[Transfer]:
        """Of a training step, in its forward and its backward pass."""
        n = self.times
        return [
            x._replace(needed=x.needed * n, sent=x.sent * n, times=n) for x in self._once(batch)
        ]

    def _once(self, batch: int) -> list[Transfer]:
        raise NotImplementedError

    @property
    def times(self) -> int:
        return self.source.node.times

    def received(self, batch: int) -> int:
        """The values that come from other devices, and so are not recomputed."""
        return self.result.size(batch) * (self.devices > 1)

    def copied(self, batch: int) -> int:
        """The values in the arrays that a device puts together from pieces."""
        return 0

    def _site(self, batch: int) -> int:
        return self.source.node.features * self.source.examples(batch)

    @property
    def _width(self) -> int:
        return DTYPE_BYTES[self.dtype]


@dataclass(frozen=True, eq=False)
class Take(Move):
    """Each device takes what it needs from its own copy. The gradients of the copies are summed."""

    link: Link | None  # None for its examples, and not some sites

    def _once(self, batch: int) -> list[Transfer]:
        copied = self.returns and not self.source.layout.by_batch
        return summed(self.source.size(batch), self.devices) * copied

    def received(self, batch: int) -> int:
        return 0

    def copied(self, batch: int) -> int:
        some = self.link and self.link.devices > 1 and not self.result.layout.batch_first
        return self.result.size(batch) if some else 0


@dataclass(frozen=True, eq=False)
class Exchange(Move):
    """Halos travel in rounds of `ppermute`, and follow each part in its buffer."""

    link: Link

    def _once(self, batch: int) -> list[Transfer]:
        site = self._site(batch) * self._width
        rounds = self.link.rounds if site else ()
        back = [round.reversed() for round in rounds if self.returns]
        return [
            Transfer(int(r.sizes.sum()) * site, r.size * len(r.sizes) * site, r.size * site, r)
            for r in (*rounds, *back)
        ]

    def received(self, batch: int) -> int:
        return self.halo * self._site(batch)

    def _site(self, batch: int) -> int:
        """A batch of different graphs is one graph, with about the halo of one of them."""
        on = self.source.node.on
        return super()._site(on.graph.is_cut(batch, self.devices) if on else batch)

    @property
    def halo(self) -> int:
        """Its sites on one device, with padding."""
        return sum(round.size for round in self.link.rounds)

    def copied(self, batch: int) -> int:
        return max(self.source.size(batch), self.result.size(batch)) * bool(self.link.rounds)


@dataclass(frozen=True, eq=False)
class SendBack(Exchange):
    """The transpose of an exchange: the sums in a buffer are added to their owners' parts."""

    received, _width = Move.received, FLOAT_BYTES


@dataclass(frozen=True, eq=False)
class AllGather(Move):
    """Every device gets all parts."""

    parts: Parts
    final: bool  # whether they are a model's output, whose gradient all devices then have
    again: bool = False  # whether they were gathered as an output before. XLA then sends them once

    def _once(self, batch: int) -> list[Transfer]:
        parts, site = self.parts, self._site(batch)
        backward = self.returns and not self.final
        needed, sent = len(parts.owners) * site, parts.size * self.devices * site
        if parts.mostly_padding:
            return summed(needed, self.devices) * (backward + (not self.again))
        forward = _gathered(needed, sent, self.devices, self._width)
        return [forward] * (not self.again) + [_scattered(needed, sent)] * backward


@dataclass(frozen=True, eq=False)
class Sum(Move):
    """Every device gets the sum of all devices' arrays."""

    largest: bool = False  # whether it takes their maximum instead

    def _once(self, batch: int) -> list[Transfer]:
        return summed(self.source.size(batch), self.devices)


@dataclass(frozen=True, eq=False)
class Scatter(Move):
    """Each owner gets its own sites of that sum."""

    parts: Parts

    def _once(self, batch: int) -> list[Transfer]:
        needed, sent = self.source.size(batch), self.result.size(batch) * self.devices
        return [_scattered(needed, sent), _gathered(needed, sent, self.devices, FLOAT_BYTES)]


class AllToAll(Move):
    def copied(self, batch: int) -> int:
        """Messages are packed on one side, and unpacked on the other."""
        return self.source.size(batch) + self.result.size(batch)

    def _all_to_all(self, needed: int, rows: int, batch: int) -> list[Transfer]:
        """Of `needed` sites in all, when each device has room for `rows` with all examples."""
        site, devices = self.source.node.features * self._width, self.devices
        examples = -(-batch // devices) * devices
        elsewhere = needed * site * batch * (devices - 1) // devices
        received = rows * site * examples
        each = Transfer(elsewhere, received * devices, received, personal=True)
        return [each] * (1 + self.returns)


@dataclass(frozen=True, eq=False)
class ToBatch(AllToAll):
    """An all-to-all from parts, after which each device has all sites of some examples."""

    parts: Parts

    def _once(self, batch: int) -> list[Transfer]:
        return self._all_to_all(len(self.parts.owners), self.parts.size, batch)


@dataclass(frozen=True, eq=False)
class FromBatch(AllToAll):
    """The all-to-all back, in which each device gets the sites that it reads, halo and all."""

    link: Link

    def _once(self, batch: int) -> list[Transfer]:
        return self._all_to_all(self.link.total_taken, self.result.rows, batch)
