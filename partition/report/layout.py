"""Positions for the sites of graphs, from their distances to a few far-apart sites.

This is pivot MDS (Brandes and Pich 2006), on all of a model's graphs joined into one.
"""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from partition.ir.dataflow import Dataflow, LayerNode
from partition.planning.cut.spaces import Space, find_spaces

# A pivot takes a search of the whole graph, so a large graph gets the fewest.
_PIVOTS, _MOST_PIVOTS, _SEARCHED = 8, 48, 8_000_000
_SMOOTHINGS = 4


def place_sites(flow: Dataflow) -> dict[str, np.ndarray]:
    """[site, 2] for each layer whose sites are those of a graph."""
    spaces = find_spaces(flow)
    starts: dict[Space | str, int] = {}
    total, links = 0, []
    for name, edges in flow.edges.items():
        node = flow.nodes[name]
        assert isinstance(node, LayerNode)
        if node.connectivity != edges:  # it reads nothing at the sources
            continue
        source = node.lead.source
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
        name: places[starts[space] :][: flow.nodes[name].homes]
        for name, space in spaces.items()
        if space in starts and len(space.grid) == 1
    }


def _embed(joined: sparse.csr_array) -> np.ndarray:
    """The largest component is laid out, and the others follow it in rows."""
    labels = csgraph.connected_components(joined, directed=False)[1]
    main = np.flatnonzero(labels == np.bincount(labels).argmax())
    distances: list[np.ndarray] = []
    pivot = main[0]
    for _ in range(min(max(_SEARCHED // max(joined.nnz, 1), _PIVOTS), _MOST_PIVOTS)):
        distances.append(csgraph.dijkstra(joined, indices=pivot, unweighted=True)[main])
        pivot = main[np.min(distances, 0).argmax()]
    squares = np.square(distances).T
    centred = squares - squares.mean(0) - squares.mean(1, keepdims=True) + squares.mean()
    found = centred @ np.linalg.eigh(centred.T @ centred)[1][:, :-3:-1]
    low, span = found.min(0), max(np.ptp(found, axis=0).max(), 1)
    others = np.argsort(labels, kind="stable")
    others = others[labels[others] != labels[main[0]]]
    gap = span / np.sqrt(len(labels))
    across = int(span / gap) + 1
    row, column = divmod(np.arange(len(others)), across)
    places = np.empty((len(labels), 2))
    places[others] = low + gap * np.column_stack([column, -2 - row])
    places[main] = found
    # Distances are whole numbers, so neighbours often get one place. Their own neighbours differ.
    links = joined[main][:, main]
    for _ in range(_SMOOTHINGS):
        places[main] = (places[main] + links @ places[main]) / (1 + links.sum(1)[:, None])
    return places
