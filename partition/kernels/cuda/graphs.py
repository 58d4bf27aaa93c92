"""Calls the kernels of graph.cu. They take their sizes as they run, so one build serves all."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from partition.hardware.chips import CHIPS
from partition.kernels.buffers import Buffer, Haloed, of_pieces, pieces
from partition.kernels.cuda import launch
from partition.kernels.cuda.card import Card
from partition.kernels.cuda.tiles import THREADS, Untiled
from partition.kernels.cuda.trial import check_same, tried
from partition.kernels.portable.graphs import PortableGraphs
from partition.kernels.ragged import End, Ragged


def _width(x: Buffer) -> int:
    return math.prod(pieces(x)[0].shape[1:])


@dataclass(frozen=True)
class CudaGraphs:
    """The same methods as `PortableGraphs`, for rows that are not empty."""

    card: Card

    def _call(
        self, entry: str, shapes: list[Any], threads: int, sizes: tuple[int, ...], *operands: Array
    ) -> list[Array]:
        kernel, blocks = Untiled("graph", f"graph_{entry}"), math.ceil(threads / THREADS)
        return launch.call(self.card, kernel, blocks, shapes, (THREADS, *sizes), *operands)

    def _sums(self, tables: Any, x: Buffer, w: Array | None, rows: tuple[int, ...]) -> Buffer:
        (part, halo), given = launch.both(x), [table for table in tables if table is not None]
        threads, seat = launch.teams(sum(rows), _width(x), len(part if w is None else w))
        weights = (0, 1) if w is None else (_width(w), w.shape[2])
        sizes = *seat, len(part), rows[0], len(given) - 1, *weights
        shapes = [*((n, *part.shape[1:]) for n in rows), (1,)][:2]
        operands = *(given * 3)[:3], part, halo, part if w is None else w
        return of_pieces(self._call("sums", shapes, threads, sizes, *operands)[: len(rows)])

    def propagate(
        self, graph: Ragged, x: Buffer, w: Array, *, rows: tuple[int, ...], backwards: bool
    ) -> Buffer:
        return self._sums(graph.towards(backwards), x, w, rows)

    def propagation_gradient(
        self, graph: Ragged, x: Buffer, dy: Array, *, shape: tuple[int, ...]
    ) -> Array:
        count, weights = shape[0], math.prod(shape[1:])
        lanes = launch.lanes(_width(x) / weights / 4)
        sizes = count, _width(x), lanes, len(pieces(x)[0]), weights, shape[2]
        operands = graph.sources, graph.targets, *launch.both(x), dy
        return self._call("dots", [shape], count * weights * lanes, sizes, *operands)[0]

    def gather(self, sites: Array, x: Buffer) -> Array:
        part, halo = launch.both(x)
        shapes, sizes = [(len(sites), *part.shape[1:])], (len(sites), _width(x), len(part))
        return self._call("gather", shapes, len(sites) * _width(x), sizes, sites, part, halo)[0]

    def aggregate(self, end: End, e: Array, *, rows: tuple[int, ...]) -> Buffer:
        return self._sums((end.starts, end.order), e, None, rows)

    def _reduce(self, targets: End, e: Array, softmax: bool) -> Array:
        rows = len(targets.starts) - 1
        threads, seat = launch.teams(rows, _width(e), len(e))
        shapes = [e.shape if softmax else (rows, *e.shape[1:])]
        sizes = *seat, len(e), softmax, math.ceil(threads / THREADS)
        return self._call("reduce", shapes, threads, sizes, targets.starts, e)[0]

    def largest(self, targets: End, e: Array) -> Array:
        return self._reduce(targets, e, False)

    def softmax(self, targets: End, e: Array) -> Array:
        return self._reduce(targets, e, True)


@cache
def graphs_on(card: Card) -> CudaGraphs | None:
    """None, after a warning, if these kernels cannot be trusted on that card."""
    return tried(card, "the layers on graphs", lambda: _checked(CudaGraphs(card)))


def _checked(kernels: CudaGraphs) -> CudaGraphs:
    """On a graph with a hub, an empty row and a halo, and on small whole numbers."""
    kernels.card.compile(Untiled("graph", "graph_sums"))
    if kernels.card.device is None:
        return kernels
    rng = np.random.default_rng(0)
    mask = rng.random((19, 41)) < 0.2
    mask[1], mask[2] = True, False
    targets, sources = np.nonzero(mask)
    order = np.argsort(sources, kind="stable")
    starts = [np.append([0], mask.sum(axis).cumsum()) for axis in (1, 0)]
    tables = starts[0], sources, targets, order, targets[order], starts[1]
    graph = Ragged(*(jnp.asarray(table, jnp.int32) for table in tables))
    into = End(graph.targets, graph.starts)

    def results(backend: Any, x: Array, w: Array, dy: Array) -> Any:
        read = Haloed(x[:20], x[20:])
        e = backend.gather(graph.sources, read)
        return (
            backend.propagate(graph, read, w, rows=(len(dy),), backwards=False),
            backend.propagate(graph, dy, w, rows=(20, 21), backwards=True),
            backend.propagation_gradient(graph, read, dy, shape=w.shape),
            backend.aggregate(into, e, rows=(len(dy),)),
            backend.largest(into, e),
            backend.softmax(into, e),
        )

    for features, heads, batch in (1, 1, 1), (36, 2, 2):
        shapes = (41, features, batch), (len(order), heads, batch), (19, features, batch)
        given = [rng.integers(-2, 3, shape).astype(np.float32) for shape in shapes]
        both = kernels, PortableGraphs(CHIPS["gpu"])
        ours, theirs = (jax.jit(results, static_argnums=0)(each, *given) for each in both)
        check_same(ours, theirs, 1e-5)
    return kernels
