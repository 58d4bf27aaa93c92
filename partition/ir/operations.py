"""The operations of a step, other than moves."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from partition.ir.layouts import Value
from partition.ir.links import Link
from partition.ir.moves import Move, Transfer, summed
from partition.ir.placement import Placement
from partition.ir.slabs import Slabs
from partition.kernels.protocol import KernelCosts

if TYPE_CHECKING:
    from partition.ir.primitive import Primitive


class Target(NamedTuple):
    """What a step is prepared for: one kernel, and the plan's batch size."""

    costs: KernelCosts
    batch: int


class Inner(NamedTuple):
    """The communication within a primitive."""

    moves: tuple[Move, ...] = ()  # it makes these in turn, and communicates in no other way
    link: Link | None = None  # between its units of work and its own sites
    buffer: Value | None = None  # of that link


@dataclass(frozen=True, eq=False)
class Compute:
    """A primitive's arithmetic on one device's rows. It reads each input through a link's table."""

    place: Placement
    inputs: tuple[Value, ...]
    links: tuple[Link, ...]
    result: Value
    inner: Inner

    @property
    def node(self) -> Primitive:
        return self.place.node

    def transfers(self, batch: int) -> list[Transfer]:
        """Its own moves, and the sums of the gradients of weights that all devices hold."""
        place, trained = self.place, self.node.weights.keys() - self.node.running
        shared = [x for k, x in self.node.weights.items() if k in trained and not place.parts_of(k)]
        sums = (x for shape in shared for x in summed(math.prod(shape), place.devices))
        moved = [x for move in self.inner.moves for x in move.transfers(batch)]
        return [*moved, *(x._replace(joined=True) for x in sums)]

    @property
    def all_links(self) -> tuple[Link, ...]:
        return (*self.links, self.inner.link) if self.inner.link else self.links

    @cached_property
    def kept(self) -> tuple[Value, ...]:
        """The values that wait for the backward pass."""
        inputs = tuple(piece for x in self.inputs for piece in x.pieces or (x,))
        return {
            "nothing": (),
            "result alone": (self.result,),
            "inputs": inputs,
            "result": (*inputs, self.result),
            "sums": (*inputs, Value.of(self.node, self.result.layout, True)),
        }[self.node.kept(self.place)]


@dataclass(frozen=True, eq=False)
class Output:
    """Lays out one of the model's outputs as users get it: whole, or in `slabs`."""

    source: Value
    result: Value
    slabs: Slabs | None
    link: Link | None  # by which a slab finds its sites in the source

    def transfers(self, batch: int) -> list[Transfer]:
        """For slabs, a loss must at least add up one number from each device."""
        return summed(1, self.slabs.devices) if self.slabs else []


Operation = Move | Compute | Output


class Instruction(NamedTuple):
    primitive: str  # whose tables it uses
    operation: Operation
