"""The mesh that the benchmarks of graphs share."""

from typing import Any

import numpy as np
import scipy


def mesh(points: int = 20_000) -> Any:
    """A triangulation of random points, numbered by bands. Each reads itself and its neighbours."""
    places = np.random.default_rng(0).random((points, 2))
    starts, columns = scipy.spatial.Delaunay(places).vertex_neighbor_vertices
    graph = scipy.sparse.csr_array((np.ones(len(columns)), columns, starts))
    order = scipy.sparse.csgraph.reverse_cuthill_mckee(graph)
    return (graph[order][:, order] + scipy.sparse.eye_array(points)).sorted_indices()
