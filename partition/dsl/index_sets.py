"""Works out which values lie on a graph's connections, and which are sequences.

A primitive that reads only its own row keeps its operand's index set. So what one layer says of a
value holds for all that are joined to it by such primitives, inputs and constants included.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from partition.errors import UsageError
from partition.ir.connectivity import Edges, Everything, Incoming, IndexSet
from partition.ir.dataflow import LayerNode
from partition.ir.primitive import Primitive

_Pairs = list[tuple[str, str]]


def find_index_sets(layers: Sequence[LayerNode]) -> None:
    """Sets the `index` of each layer and primitive."""
    nodes = [x for layer in layers for x in layer.primitives]
    alike = [
        (node.name, x.name)
        for node in nodes
        for i, x in enumerate(node.operands)
        if node.reads_own_site(i) and not node.border
    ]
    crossing = [(node.name, x.name) for node in nodes if node.border for x in node.operands]
    crossing += [(x.name, x.follows) for x in nodes if x.leaves and x.follows]
    steps = _spread(alike, [*_sequences(nodes)])
    graphs = _spread(alike + crossing, [*_connections(nodes)])

    indices: dict[str, IndexSet] = {}
    for node in nodes:
        index, adapts = node.index, _adapts(node)
        if adapts:
            index = IndexSet(steps=steps.get(node.name, 1))
        if (adapts or node.border) and (edges := graphs.get(node.name)):
            fits = node.sites == index.steps * len(edges.columns)
            index = index._replace(edges=edges) if fits else index
        if node.follows and not node.border:
            index = indices[node.follows]
        node.index = indices[node.name] = index
    for layer in layers:
        layer.index = layer.result.index


def _adapts(node: Primitive) -> bool:
    """Whether it takes its index set from others."""
    own = [node.reads_own_site(i) for i, x in enumerate(node.reads) if x != Everything()]
    return all(own) and bool(own or not node.reads) and not node.border


def _sequences(nodes: list[Primitive]) -> Iterator[tuple[str, int, str]]:
    for node in nodes:
        if node.border and node.crosses in ("sequence", "all"):
            yield (
                (node if node.crosses == "all" else node.source).name,
                node.border.steps,
                node.name,
            )


def _connections(nodes: list[Primitive]) -> Iterator[tuple[str, Edges, str]]:
    for node in nodes:
        if edges := node.index.edges:
            yield node.name, edges, node.name
        for x, reads in zip(node.operands, node.reads, strict=True):
            if isinstance(reads, Incoming):
                yield x.name, reads.edges, node.name


def _spread(pairs: _Pairs, facts: list[tuple[str, Any, str]]) -> dict[str, Any]:
    """A fact is a value's name, what holds for it, and the layer that says so."""
    neighbours: dict[str, list[str]] = {}
    for a, b in pairs + [pair[::-1] for pair in pairs]:
        neighbours.setdefault(a, []).append(b)
    known: dict[str, tuple[Any, str]] = {}
    for start, fact, layer in facts:
        earlier, other = known.get(start, (fact, layer))
        if earlier != fact:
            raise UsageError(
                f"layer {layer!r}: {start!r} must lie on the connections of its matrix, {fact}, "
                f"but it lies on those of {other!r}, {earlier}; give both layers the same matrix "
                "(a transposed one has its connections in another order)"
            )
        waiting = [start]
        while waiting:
            if (name := waiting.pop()) not in known:
                known[name] = fact, layer
                waiting += neighbours.get(name, [])
    return {name: fact for name, (fact, _) in known.items()}
