"""Works out which values lie on a graph's connections, and which are sequences.

A layer that reads only its own row keeps its input's index set. So what one layer says of a value
holds for all that are joined to it by such layers, inputs and constants included.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from partition.dsl.connectivity import Edges, Incoming, IndexSet
from partition.dsl.nodes import LayerNode, Node, reads_own_site
from partition.errors import UsageError

_Pairs = list[tuple[str, str]]


def with_index_sets(nodes: Sequence[Node]) -> list[Node]:
    named = {node.name: node for node in nodes}
    layers = [node for node in nodes if isinstance(node, LayerNode)]
    alike = [
        (node.name, name)
        for node in layers
        for name in node.inputs
        if reads_own_site(node, named[name]) and not node.wiring.loop
    ]
    crossing = [(node.name, name) for node in layers if node.wiring.loop for name in node.inputs]
    crossing += [(x.name, x.wiring.follows) for x in layers if x.wiring.leaves and x.wiring.follows]
    steps = _spread(alike, [*_sequences(layers)])
    graphs = _spread(alike + crossing, [*_connections(layers)])

    indexed: dict[str, Node] = {}
    for node in nodes:
        wiring = node.wiring if isinstance(node, LayerNode) else None
        index, adapts = wiring.index if wiring else IndexSet(), _adapts(node, named)
        if adapts:
            index = IndexSet(steps=steps.get(node.name, 1))
        if (adapts or (wiring and wiring.loop)) and (edges := graphs.get(node.name)):
            fits = node.sites == index.steps * len(edges.columns)
            index = index._replace(edges=edges) if fits else index
        if wiring and wiring.follows and not wiring.loop:
            index = indexed[wiring.follows].index
        indexed[node.name] = replace(node, index=index)
    return [*indexed.values()]


def _adapts(node: Node, named: dict[str, Node]) -> bool:
    """Whether it is a layer that takes its index set from others."""
    if not isinstance(node, LayerNode) or node.wiring.loop:
        return False
    return all(reads_own_site(node, named[name]) for name in node.inputs)


def _sequences(layers: list[LayerNode]) -> Iterator[tuple[str, int, str]]:
    for node in layers:
        if node.wiring.loop and node.wiring.crosses in ("sequence", "all"):
            name = node.name if node.wiring.crosses == "all" else node.inputs[0]
            yield name, node.wiring.loop.steps, node.name


def _connections(layers: list[LayerNode]) -> Iterator[tuple[str, Edges, str]]:
    for node in layers:
        if edges := node.wiring.index.edges:
            yield node.name, edges, node.name
        for name, reads in zip(node.inputs, node.wiring.reads, strict=True):
            if isinstance(reads, Incoming):
                yield name, reads.edges, node.name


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
