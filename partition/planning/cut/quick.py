"""Cuts for graphs that change, where a cut must cost less than the steps that it serves."""

import numpy as np

from partition.errors import UsageError
from partition.planning.cut.graphs import best_cut
from partition.planning.cut.hypergraphs import CutError, Hypergraph

# Slabs will do for a graph with fewer pins, or if their halo is at most this share of the sites.
_FEW_PINS, _SMALL_HALO = 30_000, 0.2
# A large hypergraph is cut by a sample of its hyperedges, which has this many pins for each site.
_MOST_NETS = 12


def slabs_will_do(graph: Hypergraph, owners: np.ndarray) -> bool:
    return graph.nets.nnz < _FEW_PINS or graph.cut(owners) <= _SMALL_HALO * len(owners)


def sampled_cut(graph: Hypergraph, loads: np.ndarray, pins: int = 200_000) -> np.ndarray:
    """Mt-KaHyPar's, of at least that many `pins`."""
    sites, devices = len(loads), graph.anchors.shape[1]
    if (share := max(_MOST_NETS * sites, pins) / graph.nets.nnz) < 1:
        # NumPy never changes this generator's stream, so every process finds the same cut.
        kept = np.random.RandomState(0).rand(len(graph.costs)) < share
        graph = Hypergraph(graph.nets[kept], graph.anchors[kept], graph.costs[kept])
    try:
        return best_cut(graph, loads)
    except CutError as error:
        raise UsageError(
            f"Mt-KaHyPar could not cut a graph of {sites:,} sites for {devices:,} devices "
            f"({error}); try another number of devices"
        ) from None
