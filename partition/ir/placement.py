"""How one layer's work and weights are spread over the devices."""

import math
from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from partition.dsl.connectivity import Edges, Everything, Incoming, IndexSet, SameSite, Window
from partition.dsl.graph import Graph
from partition.dsl.nodes import LayerNode, Node
from partition.ir.feature_groups import Reads, repeat
from partition.ir.hubs import Targets, units_of
from partition.ir.parts import Parts, cut_line, lone

_NARROW_VALUES, _LONG_VALUES = 256, 1 << 15  # of a window and of its input, for one example


class Split(StrEnum):
    OUTPUTS = "outputs"  # each site is computed by its owner, and stays there
    # Partial sums are computed where the input lies. Those of a transposed layer are summed on
    # their owners, and those of a dense layer there or on every device.
    INPUTS = "inputs"
    FEATURES = "features"  # groups of a site's features are computed apart, and sent to its owner
    CONNECTIONS = "connections"  # a hub's are summed on several devices, and then on its owner
    BATCH = "batch"  # each device computes all sites for some examples
    NONE = "none"  # every device computes what it needs, from inputs that it was given


class Choice(NamedTuple):
    """All that a planner decides about a layer."""

    split: Split
    parts: Parts  # the owners of its rows' homes. By batch, it has them only in name
    # The owners of groups of the layer's features, or of a dense layer's input, or of connections.
    work: Parts | None = None
    scatter: bool = False  # whether a dense layer's sums go only to their owners


def possible_splits(graph: Graph, node: LayerNode, whole: bool) -> tuple[Split, ...]:
    """Given whether no input lies in parts. The first leaves each site with its owner."""
    wiring = node.wiring
    if wiring.writes or wiring.looks_up:
        return (Split.INPUTS,)
    if isinstance(node.connectivity, Everything):
        return Split.OUTPUTS, Split.INPUTS
    if wiring.pointwise and whole:
        return Split.OUTPUTS, Split.NONE
    divisible = wiring.product and node.index.plain and not wiring.tied_to
    divisible &= node.name not in graph.tied
    batched = all(x.batched for x in (node, *graph.sources(node))) and not wiring.loop
    allowed = {
        Split.OUTPUTS: True,
        Split.FEATURES: divisible,
        Split.CONNECTIONS: divisible and isinstance(node.connectivity, Edges),
        Split.BATCH: batched and all(weight.per == "layer" for weight in wiring.weights.values()),
    }
    return tuple(filter(allowed.get, allowed))


def parts_above(node: LayerNode, earlier: Mapping[str, "Placement"]) -> list[Parts | None]:
    """The owners of each of a layer's inputs, or None if it is given to the devices or is whole."""
    places = map(earlier.get, node.inputs)
    return [place.owners if place and place.result_parts else None for place in places]


def products(node: LayerNode, source: Node) -> float:
    """A layer's multiply-adds for one example. Other arithmetic counts one for each value read."""
    if isinstance(node.connectivity, Everything):
        return source.sites * source.features * node.sites
    if graph := node.wiring.graph:
        return len(graph.columns) * node.features
    taps = (source if node.wiring.writes else node).sites * node.connectivity.size
    return taps * node.features * (source.features if mixes(node) else 1)


def mixes(node: LayerNode) -> bool:
    """Whether each feature of a layer is made of all the features that it reads."""
    connected = isinstance(node.connectivity, Window | Edges | Everything)
    return node.wiring.linear or (connected and bool(node.wiring.weights))


class Placement:
    """What follows from a choice.

    `parts` are those of the layer's rows; split by batch, each device is the lone owner of all.
    The arithmetic and the kernel are divided into the units of `work`, with `groups` of them for a
    site. `reads` says what each of the `readers` reads of each input, and `adds_to` which sites get
    a unit's sums.
    """

    choice: Choice
    split: Split
    work: Parts

    def __init__(
        self,
        node: LayerNode,
        choice: Choice,
        sources: Sequence[Node],
        earlier: Mapping[str, "Placement"],
    ) -> None:
        wiring = node.wiring
        if leader := earlier[wiring.follows] if wiring.follows else None:
            choice = leader.choice
            choice = choice._replace(work=leader.work) if leader.split is Split.INPUTS else choice
        self.node, self.choice, self.source = node, choice, next(iter(sources), node)
        self.split, self.devices = split, _ = choice.split, len(choice.parts.counts)
        self.owners = choice.parts.rows(node.index)
        homes = lone(node.homes) if split is Split.BATCH else choice.parts
        self.parts = parts = homes.rows(node.index)
        summed = split is Split.INPUTS and not (wiring.writes or choice.scatter)
        self.result_parts = None if summed or split is Split.NONE else parts

        self.reads: Sequence[Reads | Everything] = [
            SameSite() if isinstance(reads, Incoming) else reads for reads in wiring.reads
        ]
        self.adds_to: Window | Targets | None = wiring.writes
        self.work, self.work_sites = choice.work or parts, node.sites
        if wiring.graph:
            self.work, self.work_sites = homes, node.homes
        if wiring.loop and wiring.crosses in ("sequence", "all"):
            steps = 1 if wiring.leaves else wiring.loop.steps
            self.work = homes.rows(node.index._replace(steps=steps))
            self.work_sites = len(self.work.owners)
        if wiring.looks_up:  # a hash of the id deals out the kernel's rows
            self.work, self.work_sites = Parts(np.arange(self.devices), self.devices), self.devices
        elif split is Split.INPUTS:
            tied = earlier[wiring.tied_to].parts if wiring.tied_to else None
            self.work = choice.work or tied or parts_above(node, earlier)[0] or self._beneath()
            self.work_sites, self.reads = self.source.sites, (SameSite(),)
        if split is Split.CONNECTIONS:
            assert isinstance(node.connectivity, Edges) and choice.work
            self.work, reads, self.adds_to = units_of(node.connectivity, choice.work)
            self.work_sites, self.reads = len(self.work.owners), (reads,)
        self.groups = len(self.work.owners) // self.work_sites
        if self.groups > 1:
            assert isinstance(self.reads[0], Window | SameSite | Edges)
            self.reads = (repeat(self.reads[0], self.work_sites, self.groups),)
        self.readers = [
            self.connections if isinstance(reads, Incoming) else self.work for reads in wiring.reads
        ]

    @property
    def in_place(self) -> bool:
        """Whether it is a product along a long input, such as a genome. Laying that out anew would
        take longer than the arithmetic, and a short stretch of it serves many sites."""
        window, source = self.node.connectivity, self.source
        if isinstance(source, LayerNode) or not self.node.wiring.product:
            return False
        if not isinstance(window, Window):
            return False
        axis, *others = window.axes
        narrow = not (others or axis.wraps) and axis.extent * source.features <= _NARROW_VALUES
        return narrow and math.prod(source.shape) >= _LONG_VALUES

    @property
    def whole_convolution(self) -> bool:
        """Whether it is one that a library of convolutions could compute, with no table."""
        window = self.node.connectivity
        plain = isinstance(window, Window) and not any(axis.wraps for axis in window.axes)
        alone = len(self.parts.counts) == 1 and self.split is not Split.FEATURES
        return self.node.wiring.shares_kernel and plain and alone and len(self.node.grid) <= 3

    @property
    def rectifies(self) -> bool:
        """Whether the layer's product applies a ReLU itself."""
        return self.node.wiring.rectifies and self.split in (Split.OUTPUTS, Split.BATCH)

    @property
    def unit_owners(self) -> np.ndarray:
        """[site, group]: who computes each group of the layer's features."""
        parts = self.work if self.split is Split.FEATURES else self.owners
        return parts.owners.reshape(-1, self.node.sites).T

    @cached_property
    def connections(self) -> Parts:
        """A graph's connections, each with its unit of work, so that only parts are padded."""
        edges = self.node.wiring.graph or self.reads[0]
        assert isinstance(edges, Edges)
        if self.split is Split.CONNECTIONS and self.choice.work:
            return self.choice.work
        return self.work.rows(IndexSet(edges))

    @property
    def load(self) -> Parts:
        """The units of equal work: a graph's connections, and otherwise those of `work`."""
        graph = self.node.edges and self.node.edges.size
        return self.connections if graph else self.work

    def parts_of(self, weight: str) -> Parts | None:
        """How a weight is divided, or None if every device has all of it."""
        per = self.node.wiring.weights[weight].per
        if per == "connection":
            return self.connections if isinstance(self.node.connectivity, Edges) else self.work
        return self.parts if per == "site" else None

    def _beneath(self) -> Parts:
        """For a whole input: each site goes to the owner of the output at the same place."""
        if not self.node.wiring.writes:
            return Parts(cut_line(self.source.sites, self.devices), self.devices)
        sizes = zip(self.source.grid, self.node.grid, strict=True)
        nearest = np.ix_(*((2 * np.arange(n) + 1) * outputs // (2 * n) for n, outputs in sizes))
        return Parts(self.parts.owners.reshape(self.node.grid)[nearest], self.devices)
