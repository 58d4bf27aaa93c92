"""Which layers share their owners: those that read their own site, and branches that meet."""

from dataclasses import dataclass

from partition.dsl.connectivity import Connectivity, Edges
from partition.dsl.graph import Graph
from partition.dsl.nodes import LayerNode, Node, reads_own_site


@dataclass(frozen=True, eq=False)
class Space:
    """Layers whose rows have their homes on one set of sites."""

    layers: list[LayerNode]

    @property
    def grid(self) -> tuple[int, ...]:
        return self.layers[0].home_grid


def whole_values(graph: Graph) -> set[str]:
    """The inputs, and what is made of them value by value. Every device has these."""
    whole = {node.name for node in graph.inputs}
    for node in graph.layers:
        if node.wiring.pointwise and whole.issuperset(node.inputs):
            whole.add(node.name)
    return whole


def shares_homes(node: LayerNode, position: int, source: Node) -> bool:
    """Whether a layer's rows and those of one input had best have the same owners."""
    if source.homes != node.homes:
        return False
    if node.wiring.graph and isinstance(node.wiring.reads[position], Edges):
        return source.index.plain
    return bool(node.wiring.graph or node.wiring.loop or reads_own_site(node, source))


def find_spaces(graph: Graph) -> dict[str, Space]:
    """For each layer that does not keep its input whole. A stack on one graph is one space too."""
    whole = whole_values(graph)
    spaces: dict[str, Space] = {}
    first_on: dict[Edges, str] = {}
    for node in graph.layers:
        if node.name in whole:
            continue
        spaces[node.name] = Space([node])
        joined = [
            source.name
            for i, source in enumerate(graph.sources(node))
            if source.name in spaces
            and (shares_homes(node, i, source) or _stacks(node, spaces[source.name]))
        ]
        if edges := node.wiring.graph or node.index.edges:
            joined.append(first_on.setdefault(edges, node.name))
        for name in filter(None, [*joined, node.wiring.follows]):
            if (other := spaces[name]) is not (own := spaces[node.name]):
                other.layers.extend(own.layers)
                spaces.update({layer.name: other for layer in own.layers})
    return spaces


def _stacks(node: LayerNode, below: Space) -> bool:
    edges: Connectivity = node.connectivity
    alike = isinstance(edges, Edges) and edges.grid == (edges.inputs,)
    return alike and any(edges == other.connectivity for other in below.layers)
