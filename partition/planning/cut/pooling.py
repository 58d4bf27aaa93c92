"""Finds the graphs whose connections had best lie with their sources.

Where many sites feed few, as a fine grid feeds a coarse mesh, it is cheaper to send the targets'
rows and sums than the sources' rows.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from partition.ir.connectivity import Edges
from partition.ir.dataflow import Dataflow, LayerNode
from partition.ir.parts import stable_order
from partition.ir.primitive import Primitive
from partition.planning.cut.spaces import Space

_LEAST_FAN_IN = 4  # sources for each target, and likewise their values
_LEAST_HUB = 0.25  # of a device's fair number of connections


class Pooling(NamedTuple):
    sources: Space
    reverse: Edges  # by which each source reads its targets


def graph_of(layer: LayerNode) -> Edges | None:
    """The one on whose connections it works, unless it has weights for each of those."""
    return layer.lead.along or layer.index.edges


def moves_targets(node: Primitive) -> bool:
    """Whether it sends rows of the targets, if connections lie with their sources."""
    return bool(node.along) and not (node.index.edges and node.along in node.reads)


def find_pooling(
    flow: Dataflow, spaces: dict[str, Space], devices: int, pinned: Collection[str]
) -> dict[Edges, Pooling]:
    found = {}
    for edges in filter(None, dict.fromkeys(map(graph_of, flow.layers))):
        if devices == 1 or edges.inputs < _LEAST_FAN_IN * len(edges.degrees):
            continue
        layers = [x for x in flow.layers if graph_of(x) == edges]
        nodes = [x for layer in layers for x in layer.primitives]
        values = {x.name for x in layers if x.index.edges}
        closed = all(x in layers or values.isdisjoint(x.inputs) for x in flow.layers)
        read = [x.source for x in nodes if edges in x.reads]
        space, *others = {spaces.get(x.scope) if x.index.plain else None for x in read} or [None]
        at_targets = sum(x.features for x in nodes if moves_targets(x))
        less = (
            edges.inputs * sum(x.features for x in {*read})
            >= _LEAST_FAN_IN * len(edges.degrees) * at_targets
        )
        if space and closed and less and not others and all(x.movable for x in nodes):
            counts = np.bincount(edges.columns, minlength=edges.inputs)
            even = counts.max() <= max(_LEAST_HUB * len(edges.columns) / devices, 1)
            if even and not any(x.name in pinned for x in layers):
                targets = edges.rows()[stable_order(edges.columns, edges.inputs)]
                starts = np.append([0], counts.cumsum())
                found[edges] = Pooling(space, Edges(starts, targets, len(edges.degrees)))
    return found
