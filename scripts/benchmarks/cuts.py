"""The planner's halos beside METIS's and beside plain tiles, and the balance of the zoo's layers.

Give it any METIS (.graph) or Matrix Market (.mtx) files, to add to the meshes that it makes.
"""

import itertools
import math
import statistics
import sys
import time
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pymetis
from scipy import io, sparse, spatial

import partition as pt

ZOO = "digits fashion distbelief_speech distbelief_image le_autoencoder deepface all_tnn genome"


def meshes(files: list[str]) -> Iterator[tuple[str, Any]]:
    rng = np.random.default_rng(0)

    def joined(cells: np.ndarray) -> Any:
        ends = np.concatenate(
            [cells[:, p] for p in itertools.combinations(range(cells.shape[1]), 2)]
        )
        return sparse.coo_array((np.ones(len(ends)), ends.T), (cells.max() + 1,) * 2)

    yield "triangles", joined(spatial.Delaunay(rng.random((20_000, 2))).simplices)
    yield "tetrahedra", joined(spatial.Delaunay(rng.random((8_000, 3))).simplices)
    points = rng.standard_normal((10_000, 3))
    yield (
        "sphere",
        joined(spatial.ConvexHull(points / np.hypot.reduce(points, 1)[:, None]).simplices),
    )
    for path in map(Path, files):
        if path.suffix == ".mtx":
            yield path.stem, sparse.coo_array(io.mmread(path, spmatrix=False))
        else:
            rows = [x for x in path.read_text().splitlines() if not x.startswith("%")][1:]
            ends = [(i, int(j) - 1) for i, row in enumerate(rows) for j in row.split()]
            yield path.stem, joined(np.array(ends))


def halo(plan: pt.Plan) -> int:
    """Of every layer but the last, whose bytes are those of the model's output."""
    return sum(layer["needed_bytes"] for layer in plan.summary()["layers"][:-1])


def imbalance(plan: pt.Plan, layers: slice = slice(None)) -> float:
    return max(layer["imbalance"] for layer in plan.summary()["layers"][layers])


def on_meshes(files: list[str]) -> bool:
    print("mesh         devices    halo   over METIS   over its best   imbalance")
    usual, tuned, worst = [], [], 0.0
    for name, matrix in meshes(files):
        mask = sparse.csr_array(matrix + matrix.T + sparse.eye_array(matrix.shape[0]) != 0)
        others = sparse.csr_array(sparse.triu(mask, 1) + sparse.tril(mask, -1))
        adjacency = pymetis.CSRAdjacency(others.indptr, others.indices)
        layers = (pt.Sparse(1, mask, name=name) for name in "abc")
        model = pt.sequential((mask.shape[0], 1), *layers)

        def sites(plan: pt.Plan) -> int:
            return plan.summary()["layers"][1]["needed_bytes"] // 8  # both ways, in float32

        for devices in (4, 16, 64):
            # Its defaults; then both objectives, the planner's slack, and as many tries.
            options = [{}, *({"objtype": kind, "ufactor": 40, "ncuts": 4} for kind in (0, 1))]
            theirs = []
            for each in options:
                owners = pymetis.part_graph(
                    devices,
                    adjacency,
                    vweights=np.diff(mask.indptr),
                    options=pymetis.Options(**each),
                    recursive=False,
                ).vertex_part
                theirs.append(sites(pt.plan(model, devices, 1, owners={"a": np.array(owners)})))
            plan = pt.plan(model, devices, 1)
            usual.append(sites(plan) / theirs[0])
            tuned.append(sites(plan) / min(theirs))
            worst = max(worst, imbalance(plan))
            print(
                f"{name:12} {devices:7} {sites(plan):7} {usual[-1]:12.3f} {tuned[-1]:15.3f} "
                f"{imbalance(plan):11.3f}"
            )
    means = [statistics.geometric_mean(ratios) for ratios in (usual, tuned)]
    print(f"geometric means {means[0]:.3f} and {means[1]:.3f} (target 0.97)")
    print(f"imbalance at most {worst:.3f} (target 1.05)\n")
    return max(means) <= 0.97 and worst <= 1.05


def without_structure() -> bool:
    print("a million random connections   devices   seconds   halo over METIS's")
    rng, met = np.random.default_rng(0), True
    for sites, devices in itertools.product((20_000, 100_000, 300_000), (8, 64)):
        ends = rng.integers(sites, size=(2, 10**6))
        mask = sparse.csr_array((np.ones(10**6), tuple(ends)), (sites, sites))
        model = pt.sequential((sites, 1), *(pt.Sparse(1, mask, name=name) for name in "abc"))
        start = time.perf_counter()
        plan = pt.plan(model, devices, 1)
        seconds, others = time.perf_counter() - start, sparse.triu(mask + mask.T, 1)
        others = sparse.csr_array(others + others.T)
        adjacency = pymetis.CSRAdjacency(others.indptr, others.indices)
        theirs = pymetis.part_graph(
            devices, adjacency, vweights=np.diff(mask.indptr), recursive=False
        )
        rows, columns = mask.nonzero()
        ours, peer = (
            len(np.unique((columns.astype(np.int64) * devices + x[rows])[x[rows] != x[columns]]))
            for x in (plan.owners("b")[:, 0], np.array(theirs.vertex_part))
        )
        print(f"{sites:22,} sites {devices:9} {seconds:9.1f} {ours / peer:19.3f}")
        met &= seconds <= 20 and ours <= peer
    print("(targets 20 and 1)\n")
    return met


def on_grids() -> bool:
    """The peer is any tiling whose imbalance is within 1.05, or is no worse than the plan's."""
    stacks: dict[str, tuple[tuple[int, ...], list[dict[str, Any]]]] = {
        "square": ((120, 120), [{"kernel_size": 5}] * 3),
        "oblong": ((48, 300), [{"kernel_size": 3}] * 3),
        "flat window": ((96, 96), [{"kernel_size": (9, 3)}] * 3),
        "shrinking": ((136, 136), [{"kernel_size": 9, "padding": "VALID"}] * 3),
        "strided": ((240, 240), [{"kernel_size": 3, "strides": s} for s in (1, 2, 1, 2)]),
        "torus": ((96, 96), [{"kernel_size": 5, "padding": "CIRCULAR"}] * 3),
        "volume": ((36, 36, 36), [{"kernel_size": 3}] * 3),
        "line": ((50_000,), [{"kernel_size": 15}] * 3),
    }
    counts = 2, 3, 4, 6, 7, 8, 9, 12, 16, 27, 36, 64
    print(f"{'halo over tiles':16}{''.join(f'{n:6}' for n in counts)}")
    worst = 0.0
    for name, (grid, windows) in stacks.items():
        layers = [pt.Local(1, **window, name=f"l{i}") for i, window in enumerate(windows)]
        model, cells = pt.sequential((*grid, 1), *layers, pt.Dense(1)), []
        for devices in counts:
            plan, halos = pt.plan(model, devices, 1), []
            grids = {x.name: plan.owners(x.name).shape[:-1] for x in layers if x.name}
            for tiles in itertools.product(range(1, devices + 1), repeat=len(grid)):
                if math.prod(tiles) == devices:
                    owners = {layer: tiled(shape, tiles) for layer, shape in grids.items()}
                    plain = pt.plan(model, devices, 1, owners=owners)
                    if imbalance(plain, slice(-1)) <= max(1.05, imbalance(plan, slice(-1))):
                        halos.append(halo(plain))
            worst = max(worst, ratio := halo(plan) / min(halos, default=math.inf))
            cells.append(f"{ratio:6.2f}" if halos else f"{'-':>6}")
        print(f"{name:16}{''.join(cells)}")
    print(f"at most {worst:.3f} (target 1.1)\n")
    return worst <= 1.1


def tiled(grid: tuple[int, ...], tiles: tuple[int, ...]) -> np.ndarray:
    cells = np.ix_(*(np.arange(n) * count // n for n, count in zip(grid, tiles, strict=True)))
    return np.ravel_multi_index(cells, tiles)


def in_the_zoo() -> bool:
    print("imbalance of layers with 5% of the arithmetic, on 8 and 64 devices")
    worst = 0.0
    for name in ZOO.split():
        model, found = import_module(f"partition.models.{name}").model, []
        graph = model.dataflow
        work = np.array([node.multiply_adds for node in graph.layers])
        for devices in (8, 64):
            each = [x["imbalance"] for x in pt.plan(model, devices, 32).summary()["layers"]]
            found.append(np.array(each)[work >= 0.05 * work.sum()].max())
        worst = max(worst, *found)
        print(f"{name:18} {found[0]:6.3f} {found[1]:6.3f}")
    print(f"at most {worst:.3f} (target 1.1)")
    return worst <= 1.1


if __name__ == "__main__":
    sys.exit(not all([on_meshes(sys.argv[1:]), without_structure(), on_grids(), in_the_zoo()]))
