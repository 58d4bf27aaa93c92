"""The operations of a step, other than moves."""

import math
from dataclasses import dataclass
from functools import cached_property

from partition.dsl.connectivity import Edges
from partition.ir.layouts import Value
from partition.ir.links import Link
from partition.ir.moves import Move, Transfer, summed
from partition.ir.placement import Placement
from partition.ir.slabs import Slabs
from partition.kernels.protocol import Product


@dataclass(frozen=True, eq=False)
class Compute:
    """A layer's arithmetic on one device's rows. Each input is read through a link's table."""

    place: Placement
    inputs: tuple[Value, ...]
    links: tuple[Link, ...]
    result: Value
    inner: Link | None  # between the units of work and the layer's own sites
    # The layer calls these in turn, and communicates in no other way. None leaves a value as it is.
    moves: tuple[Move | None, ...]
    scratch: Value | None  # the buffer of `inner`

    def transfers(self, batch: int) -> list[Transfer]:
        """With the sums of the gradients of weights that all devices hold."""
        node = self.place.node
        shared = [
            k for k in node.weights if not (self.place.parts_of(k) or k in node.wiring.running)
        ]
        sums = [summed(math.prod(node.weights[k]), self.place.devices) for k in shared]
        moved = [move.transfers(batch) * move.times for move in self.moves if move]
        return [transfer for each in (*moved, *sums) for transfer in each]

    @property
    def all_links(self) -> tuple[Link, ...]:
        return (*self.links, self.inner) if self.inner else self.links

    @property
    def multiplied(self) -> Link | None:
        """The link through whose table the layer multiplies by its kernel, if it does."""
        wiring = self.place.node.wiring
        return self.links[0] if wiring.product else self.inner if wiring.writes else None

    def product(self, batch: int) -> Product | None:
        """What a back end is given for that."""
        if not (link := self.multiplied):
            return None
        place, wiring = self.place, self.place.node.wiring
        channels, features = place.source.features, place.node.features // place.groups
        if wiring.writes:
            channels, features = features, channels
        ragged, sites = isinstance(link.connectivity, Edges), link.readers.size
        connections = place.connections.size if ragged else sites * int(link.selective.size)
        sizes = sites, link.buffer_size, connections, channels, features
        examples = self.result.examples(batch)
        return Product(*sizes, examples, ragged, wiring.shares_kernel, link.in_place)

    @cached_property
    def kept(self) -> tuple[Value, ...]:
        """The values that wait for the backward pass."""
        keeps, result = self.place.node.wiring.keeps, self.result
        # The compiler merges a pointwise layer with its neighbours, and works it out again.
        if keeps == "nothing" or self.place.node.wiring.pointwise or self.place.node.wiring.loop:
            return ()
        inputs = tuple(piece for x in self.inputs for piece in x.pieces or (x,))
        if keeps == "result alone":
            return (result,)
        if keeps == "result" or self.place.rectifies:
            return (*inputs, result)
        return (*inputs, Value.of(result.node, result.layout, True)) if keeps == "sums" else inputs


@dataclass(frozen=True, eq=False)
class Output:
    """Lays out one of the model's outputs as users get it: whole, or in `slabs`."""

    source: Value
    result: Value
    slabs: Slabs | None
    link: Link | None  # by which a slab finds its sites in the source

    def transfers(self, batch: int) -> list[Transfer]:
        """Of slabs, a loss must at least add up one number from each device."""
        return summed(1, self.slabs.devices) if self.slabs else []


Operation = Move | Compute | Output
