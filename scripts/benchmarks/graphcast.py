"""Plans a full-size GraphCast (Lam et al. 2023) for 8 H100s. Nothing is allocated.

    python scripts/benchmarks/graphcast.py

A grid of 721×1440 sites feeds an icosahedron that is refined six times and keeps the edges of every
level. After 16 blocks on that mesh, each site of the grid reads three sites of the mesh.
"""

import time
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial import ConvexHull, KDTree
from timing import meets

import partition as pt


def matrix(targets: Any, sources: Any, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(targets), bool), (targets, sources)), shape)


def graphs(levels: int, rows: int) -> tuple[sparse.csr_array, ...]:
    """From the grid to the mesh, within the mesh, and back."""
    golden = (1 + 5**0.5) / 2
    corners = [(0, a, b * golden) for a in (-1, 1) for b in (-1, 1)]
    points = np.array([np.roll(x, turn) for x in corners for turn in range(3)])
    every = []
    for level in range(levels + 1):
        points /= np.linalg.norm(points, axis=1, keepdims=True)
        faces = ConvexHull(points).simplices
        pairs = np.unique(np.sort(faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)), axis=0)
        every += [pairs, pairs[:, ::-1]]
        points = np.vstack([points, points[pairs].sum(1)]) if level < levels else points
    up, around = np.meshgrid(
        np.linspace(-np.pi / 2, np.pi / 2, rows),
        np.linspace(0, 2 * np.pi, 2 * rows - 2, endpoint=False),
        indexing="ij",
    )
    grid = np.stack([np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)], -1)
    grid, sites = grid.reshape(-1, 3), len(points)
    reach = 0.6 * np.linalg.norm(np.subtract(*points[pairs.T]), axis=1).max()
    near = KDTree(points).sparse_distance_matrix(KDTree(grid), reach, output_type="ndarray")
    face = KDTree(points[faces].mean(1)).query(grid)[1]
    targets, sources = np.vstack(every).T
    return (
        matrix(near["i"], near["j"], (sites, len(grid))),
        matrix(targets, sources, (sites, sites)),
        matrix(np.arange(len(grid)).repeat(3), faces[face].ravel(), (len(grid), sites)),
    )


def build(levels: int = 6, rows: int = 721, blocks: int = 16, width: int = 512) -> pt.Model:
    def mlp(name: str, *x: Any) -> Any:
        y = pt.Linear(width, activation="swish", name=f"{name}_1")(
            pt.Concat()(*x) if len(x) > 1 else x[0]
        )
        return pt.LayerNorm(over="features", name=f"{name}_norm")(pt.Linear(width)(y))

    def passed(name: str, graph: Any, source: Any, target: Any, e: Any = None) -> tuple[Any, Any]:
        e = e or mlp(f"{name}_start", pt.Constant(np.zeros((graph.nnz, 4), np.float32)))
        ends = pt.Gather(graph)(source), pt.Gather(graph, end="target")(target)
        messages = mlp(f"{name}_edge", e, *ends)
        change = mlp(f"{name}_site", target, pt.Aggregate(graph)(messages))
        return pt.Add()(target, change), pt.Add()(e, messages)

    there, within, back = graphs(levels, rows)
    x = pt.Input((rows, 2 * rows - 2, 474))
    grid = pt.Reshape((there.shape[1], width))(mlp("grid", x))
    mesh = mlp("mesh", pt.Constant(np.zeros((there.shape[0], 3), np.float32)))
    mesh, e = passed("encoder", there, grid, mesh)[0], None
    for n in range(blocks):
        mesh, e = passed(f"block_{n}", within, mesh, mesh, e)
    grid = passed("decoder", back, mesh, pt.Add()(grid, mlp("grid_again", grid)))[0]
    y = pt.Linear(227)(pt.Linear(width, activation="swish")(grid))
    return pt.Model(x, pt.Reshape((rows, 2 * rows - 2, 227))(y))


if __name__ == "__main__":
    model, start = build(), time.perf_counter()
    summary = pt.plan(model, 8, 1, hardware="h100").summary()
    taken, sent = time.perf_counter() - start, summary["sent_bytes"] / 1e9
    print(
        f"{summary['parameters']:,} parameters: planned in {taken:.0f} s, with {sent:.2f} GB sent "
        f"in a step, and {summary['memory_bytes'][0] / 1e9:.0f} GB predicted on each device"
    )
    raise SystemExit(not all([meets("30 s over that", 30 / taken, 1), meets("3 GB", 3 / sent, 1)]))
