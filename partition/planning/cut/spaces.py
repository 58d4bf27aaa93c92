"""Which layers share their owners: those that read their own site, and branches that meet."""

from dataclasses import dataclass

from partition.ir.connectivity import Connectivity, Edges, SameSite
from partition.ir.dataflow import Dataflow, LayerNode
from partition.ir.nodes import Node
from partition.ir.primitive import Primitive


@dataclass(frozen=True, eq=False)
class Space:
    """Layers that have the same sites, and so get the same owners."""

    layers: list[LayerNode]

    @property
    def grid(self) -> tuple[int, ...]:
        return self.layers[0].home_grid


def whole_values(flow: Dataflow) -> set[str]:
    """The inputs, and what is made of them value by value. Every device has these."""
    whole = {node.name for node in flow.inputs}
    for node in flow.layers:
        if node.pointwise and whole.issuperset(node.inputs):
            whole.add(node.name)
    return whole


def at_home(layer: LayerNode) -> list[Node]:
    """Those of a layer's inputs whose rows had best have the same owners as its own."""
    return [
        x
        for node in layer.primitives
        for i, x in enumerate(node.operands)
        if not x.inside and x.homes == node.homes and _shares_homes(node, i)
    ]


def _shares_homes(node: Primitive, position: int) -> bool:
    reads = node.reads[position]
    if node.along and isinstance(reads, Edges):
        return node.operands[position].index.plain
    reshapes = node.pointwise and isinstance(reads, SameSite)
    return bool(node.along or node.border or reshapes or node.reads_own_site(position))


def find_spaces(flow: Dataflow) -> dict[str, Space]:
    """For each layer that does not keep its input whole. A stack on one graph is one space too."""
    whole = whole_values(flow)
    spaces: dict[str, Space] = {}
    first_on: dict[Edges, str] = {}
    for node in flow.layers:
        if node.name in whole:
            continue
        spaces[node.name] = Space([node])
        near = {x.name for x in at_home(node)}
        joined = [x for x in node.inputs if x in spaces and (x in near or _stacks(node, spaces[x]))]
        if edges := node.lead.along or node.index.edges:
            joined.append(first_on.setdefault(edges, node.name))
        for name in filter(None, [*joined, node.follows]):
            if (other := spaces[name]) is not (own := spaces[node.name]):
                other.layers.extend(own.layers)
                spaces.update({layer.name: other for layer in own.layers})
    return spaces


def _stacks(node: LayerNode, below: Space) -> bool:
    edges: Connectivity = node.connectivity
    alike = isinstance(edges, Edges) and edges.grid == (edges.inputs,)
    return alike and any(edges == other.connectivity for other in below.layers)
