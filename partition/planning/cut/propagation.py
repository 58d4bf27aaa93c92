"""A quick cut by label propagation, for large graphs that no cut divides well.

Mt-KaHyPar's time grows with the cut, so it is slowest where it can gain least.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from partition.ir.parts import cut_work
from partition.planning.cut.hypergraphs import SLACK, Hypergraph, one_hot

# A graph whose cut falls below this share of a random one has structure that is worth finding.
_STRUCTURED = 0.5
# That is asked only of graphs with this many pins, and sites for each device.
_LARGE, _ENOUGH_SITES = 150_000, 32
# Sweeps stop when one takes less than this share off the cut.
_LEAST_GAIN, _MOST_SWEEPS = 0.004, 20
_TURNS = 4  # of a sweep. The sites of a turn move at once
_MOST_REFUSALS = 16  # of a turn, since one refusal takes room from others
# Sites are merged in pairs while that takes this share off the pins, and a device has many.
_LEAST_MERGED, _LEAST_SITES = 0.05, 200


def cut_without_structure(graph: Hypergraph, weights: np.ndarray) -> np.ndarray | None:
    """Owners, or None as soon as the graph shows structure."""
    devices = graph.anchors.shape[1]
    if graph.nets.nnz < _LARGE or len(weights) < _ENOUGH_SITES * devices:
        return None
    enough = _STRUCTURED * graph.cut(_in_order(_shuffled(len(weights)), weights, devices))
    if graph.cut(by_breadth(graph, weights)) <= enough:
        return None
    owners = _cut(graph, weights, enough)
    return owners if graph.cut(owners) > enough else None


def _cut(graph: Hypergraph, weights: np.ndarray, enough: float) -> np.ndarray:
    pairs = _pairs(graph)
    nets = graph.nets @ one_hot(pairs, pairs.max() + 1)
    nets.data[:] = 1
    many = nets.shape[1] > _LEAST_SITES * graph.anchors.shape[1]
    if many and nets.nnz < (1 - _LEAST_MERGED) * graph.nets.nnz:
        sums = np.bincount(pairs, weights).astype(np.int64)
        owners = _cut(replace(graph, nets=nets), sums, enough)[pairs]
    else:
        owners = by_breadth(graph, weights)
    by_site, cut = graph.nets.T.tocsr(), graph.cut(owners)
    turns = [(own, by_site[own]) for own in np.array_split(_shuffled(len(weights)), _TURNS)]
    for _ in range(_MOST_SWEEPS * (cut > enough)):
        for own, nets in turns:
            targets, gains = _best_moves(graph, nets, owners, own)
            moving = _granted(owners, weights, graph.anchors.shape[1], own, targets, gains)
            owners[own[moving]] = targets[moving]
        cut, before = graph.cut(owners), cut
        if not enough < cut < (1 - _LEAST_GAIN) * before:
            break
    return owners


def _pairs(graph: Hypergraph) -> np.ndarray:
    """A number for each site, which two share if they are neighbours in a net. Small nets first."""
    nets, sizes = graph.nets, np.diff(graph.nets.indptr)
    net = np.repeat(np.arange(len(sizes)), sizes)
    pins = _shuffled(nets.nnz)
    pins = pins[pins + 1 < nets.indptr[net[pins] + 1]]
    pins = pins[np.argsort(sizes[net[pins]], kind="stable")]
    ends, merged = np.stack([nets.indices[pins], nets.indices[pins + 1]]), np.arange(nets.shape[1])
    free = np.ones(len(merged), bool)
    for _ in range(4):
        first, ranks = np.full(len(merged), ends.shape[1]), np.arange(ends.shape[1])
        np.minimum.at(first, ends.ravel(), np.tile(ranks, 2))
        chosen = ends[:, (first[ends] == ranks).all(0)]
        merged[chosen[0]], free[chosen] = chosen[1], False
        ends = ends[:, free[ends].all(0)]
    return np.unique(merged, return_inverse=True)[1].astype(np.int32)


def by_breadth(graph: Hypergraph, weights: np.ndarray) -> np.ndarray:
    both = sparse.block_array([[None, graph.nets.T], [graph.nets, None]], format="csr")
    order = reverse_cuthill_mckee(both, symmetric_mode=True)
    return _in_order(order[order < len(weights)], weights, graph.anchors.shape[1])


def _shuffled(count: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(count)  # whose stream NumPy never changes


def _in_order(order: np.ndarray, weights: np.ndarray, devices: int) -> np.ndarray:
    owners = np.empty(len(order), np.int32)
    owners[order] = cut_work(weights[order], devices)
    return owners


def _best_moves(
    graph: Hypergraph, nets: sparse.csr_array, owners: np.ndarray, sites: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each site's best device, and what it would gain there.

    The cut itself seldom changes with one move. So a net draws a site to a device more, the more of
    its pins are there: the probabilistic fanout of Kabiljo and others (2017), in whole numbers.
    """

    def pull(pins: np.ndarray) -> np.ndarray:
        return 256 - (256 >> 2 * np.minimum(pins, 4))

    touches, pins = graph.touches(owners), nets.tocoo()
    others = touches[pins.col, owners[sites][pins.row]] - 1 if pins.nnz else pins.col
    here = np.bincount(pins.row, graph.costs[pins.col] * pull(others), len(sites))
    touches.data = pull(touches.data) * np.repeat(graph.costs, np.diff(touches.indptr))
    there = nets @ touches
    rows = np.repeat(np.arange(len(sites)), np.diff(there.indptr))
    there.data[there.indices == owners[sites][rows]] = 0
    best = np.zeros(len(sites), there.dtype)
    np.maximum.at(best, rows, there.data)
    targets, chosen = owners[sites], there.data == best[rows]
    targets[rows[chosen]] = there.indices[chosen]
    return targets, best - here


def _granted(
    owners: np.ndarray,
    weights: np.ndarray,
    devices: int,
    sites: np.ndarray,
    targets: np.ndarray,
    gains: np.ndarray,
) -> np.ndarray:
    """The best moves for which a device has room, with that of the sites that leave it."""
    room = weights.sum() / devices * (1 + SLACK) - np.bincount(owners, weights, devices)
    moves = np.flatnonzero(gains > 0)
    moves = moves[np.lexsort((-gains[moves] / weights[sites[moves]], targets[moves]))]
    for _ in range(_MOST_REFUSALS):
        sizes, where = weights[sites[moves]], targets[moves]
        ends = np.cumsum(sizes)
        ends -= (ends - sizes)[np.searchsorted(where, where)]
        fits = ends <= (room + np.bincount(owners[sites[moves]], sizes, devices))[where]
        if fits.all():
            break
        moves = moves[fits]
    return moves
