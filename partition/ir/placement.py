"""How a primitive's work and weights are spread over the devices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from partition.ir.connectivity import Edges, Everything, Incoming, IndexSet, Window
from partition.ir.feature_groups import Reads
from partition.ir.hubs import Targets, units_of
from partition.ir.parts import Parts, lone

if TYPE_CHECKING:
    from partition.ir.dataflow import Dataflow, LayerNode
    from partition.ir.primitive import Primitive


class Split(StrEnum):
    OUTPUTS = "outputs"  # each site is computed by its owner, and stays there
    # Partial sums are computed where the input lies, and added up on their owners or everywhere.
    INPUTS = "inputs"
    FEATURES = "features"  # groups of a site's features are computed apart, and sent to its owner
    CONNECTIONS = "connections"  # a site's are summed on several devices, and then on its owner
    BATCH = "batch"  # each device computes all sites for some examples
    NONE = "none"  # every device computes what it needs, from inputs that it was given


class Choice(NamedTuple):
    """All that a planner decides about a layer."""

    split: Split
    parts: Parts  # the owners of its rows' homes. If it is split by batch, they are not used
    # The owners of groups of the layer's features, or of a dense layer's input, or of connections.
    work: Parts | None = None
    scatter: bool = False  # whether a dense layer's sums go only to their owners


class Work(NamedTuple):
    """The units into which a primitive's arithmetic and kernel are divided."""

    parts: Parts
    reads: Sequence[Reads | Everything]  # what a unit reads of each operand
    groups: int = 1  # the number of units for each site
    adds_to: Window | Targets | None = None  # the sites that get a unit's sums
    everywhere: bool = False  # whether every device gets all of the result
    batch_first: bool = False  # whether it can read a model's input as users lay that out


class Placement:
    """What follows from a choice. `parts` are those of the primitive's rows. If it is split by
    batch, each device is the only owner of all rows."""

    def __init__(self, node: Primitive, choice: Choice, above: Parts | None) -> None:
        self.node, self.choice, self.source = node, choice, node.source
        self.split, self.devices = choice.split, len(choice.parts.counts)
        self.owners = choice.parts.rows(node.index)
        homes = lone(node.homes) if self.split is Split.BATCH else choice.parts
        self.parts, self.along = homes.rows(node.index), node.along
        if self.split is Split.CONNECTIONS and choice.work:
            self.along = node.along and units_of(node.along, choice.work).reads
            if node.index.edges:
                self.parts = self.owners = choice.work
        work = node.divide(choice, homes, above)
        self.work, self.reads, self.groups, self.adds_to, everywhere, self.batch_first = work
        self.result_parts = None if everywhere or self.split is Split.NONE else self.parts
        self.readers = [
            self.connections if isinstance(reads, Incoming) else self.work for reads in node.reads
        ]

    @property
    def work_sites(self) -> int:
        return len(self.work.owners) // self.groups

    @property
    def unit_owners(self) -> np.ndarray:
        """[site, group]: who computes each group of the features."""
        parts = self.work if self.split is Split.FEATURES else self.owners
        return parts.owners.reshape(-1, self.node.sites).T

    @cached_property
    def connections(self) -> Parts:
        """A graph's connections, each with its unit of work, so that only parts are padded."""
        edges = self.node.along or self.reads[0]
        assert isinstance(edges, Edges)
        if self.split is Split.CONNECTIONS and self.choice.work:
            return self.choice.work
        return self.work.rows(IndexSet(edges))

    @property
    def load(self) -> Parts:
        """The units of equal work: a graph's connections, and otherwise those of `work`."""
        return self.connections if self.node.edges and self.node.edges.size else self.work

    def parts_of(self, weight: str) -> Parts | None:
        """How a weight is divided, or None if every device has all of it."""
        per = self.node.params[weight].per
        if per == "connection":
            return self.connections if isinstance(self.node.connectivity, Edges) else self.work
        return self.parts if per == "site" else None


def possible_splits(flow: Dataflow, layer: LayerNode, whole: bool) -> tuple[Split, ...]:
    """Given whether no input lies in parts. The first leaves each site with its owner."""
    tied = bool(layer.tied_to) or layer.name in flow.tied
    batched = all(x.batched for x in (layer, *flow.sources(layer)))
    allowed = {
        Split.NONE: layer.pointwise,
        Split.BATCH: batched and all(x.per == "layer" for x in layer.params.values()),
    }
    lead = layer.lead.splits(whole and layer.pointwise, tied)
    movable = [Split.CONNECTIONS] * all(x.movable for x in layer.primitives)
    return *(split for split in lead if allowed.get(split, True)), *movable


def parts_above(names: Sequence[str], earlier: Mapping[str, Placement]) -> list[Parts | None]:
    """The owners of each value, or None if it is given to the devices or is whole."""
    return [x.owners if x and x.result_parts else None for x in map(earlier.get, names)]


def place_layer(
    layer: LayerNode, choice: Choice, earlier: Mapping[str, Placement]
) -> dict[str, Placement]:
    """The placements of its primitives, by name."""
    if layer.follows:
        leader = earlier[layer.follows]
        choice = leader.choice
        choice = choice._replace(work=leader.work) if leader.split is Split.INPUTS else choice
    (above,) = parts_above([layer.lead.source.name], earlier)
    if layer.tied_to and layer.lead.writes:  # its kernel lies with the sites of that layer
        above = earlier[layer.tied_to].parts
    return {
        x.name: Placement(x, choice if x is layer.lead else x.following(choice), above)
        for x in layer.primitives
    }
