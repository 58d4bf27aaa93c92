"""Positions for the sites of graphs, from their distances to a few far-apart sites.

This is pivot MDS (Brandes and Pich 2006), on all of a model's graphs joined into one.
"""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from partition.dsl.graph import Graph
from partition.dsl.nodes import LayerNode
from partition.planning.cut.spaces import Space, find_spaces

_PIVOTS = 8


def place_sites(graph: Graph) -> dict[str, np.ndarray]:
    """[site, 2] for each layer whose sites are those of a graph."""
    spaces = find_spaces(graph)
    starts: dict[Space | str, int] = {}
    total, links = 0, []
    for name, edges in graph.edges.items():
        node = graph.nodes[name]
        assert isinstance(node, LayerNode)
        if node.connectivity != edges:  # it reads nothing at the sources
            continue
        source = graph.source(node)
        own = spaces[name]
        above = own if edges.grid == (edges.inputs,) else spaces.get(source.name, source.name)
        for space, sites in ((own, edges.grid[0]), (above, edges.inputs)):
            if space not in starts:
                starts[space], total = total, total + sites
        links.append((edges, starts[own], starts[above]))
    if not links:
        return {}
    pairs = [(edges.rows() + own, edges.columns + above) for edges, own, above in {*links}]
    rows, columns = (np.concatenate(ends) for ends in zip(*pairs, strict=True))
    joined = sparse.csr_array((np.ones(len(rows)), (rows, columns)), (total, total))
    places = _embed(joined + joined.T)
    return {
        name: places[starts[space] :][: graph.nodes[name].homes]
        for name, space in spaces.items()
        if space in starts and len(space.grid) == 1
    }


def _embed(joined: sparse.csr_array) -> np.ndarray:
    """The largest component is laid out, and the others follow it."""
    labels = csgraph.connected_components(joined, directed=False)[1]
    main = np.flatnonzero(labels == np.bincount(labels).argmax())
    distances: list[np.ndarray] = []
    pivot = main[0]
    for _ in range(_PIVOTS):
        distances.append(csgraph.dijkstra(joined, indices=pivot, unweighted=True)[main])
        pivot = main[np.min(distances, 0).argmax()]
    squares = np.square(distances).T
    centred = squares - squares.mean(0) - squares.mean(1, keepdims=True) + squares.mean()
    found = centred @ np.linalg.eigh(centred.T @ centred)[1][:, :-3:-1]
    places = np.repeat(found.max() + 1.0 + labels[:, None], 2, axis=1)
    places[main] = found
    return places
