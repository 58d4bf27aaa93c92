"""The kernels in this folder's C++, called through XLA's foreign function interface."""

import ctypes
import itertools
import math
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from partition.kernels.buffers import SCRATCH_SHAPE, Buffer, of_pieces, pieces
from partition.kernels.libraries import built_library
from partition.kernels.order import after
from partition.kernels.portable.backend import Portable
from partition.kernels.ragged import End, Ragged, Table, count_sites
from partition.kernels.varying import vary_like

_PRODUCTS = "forward", "input_gradient", "ragged_input_gradient", "weight_gradient"
_ON_GRAPHS = "graph_sums", "graph_dots", "graph_gather", "graph_reduce"
_ON_ROWS = "linear", "linear_gradient", "row_norm", "row_norm_gradient"
_OTHERS = "pool", "pool_gradient", "transpose", "held", "huge_pages"


@cache
def builds() -> tuple[str, ...]:
    """The instruction sets that were built and that this processor runs, fastest first."""
    if not (library := built_library("cpu")):
        return ()
    for call in (*_PRODUCTS, *_ON_GRAPHS, *_ON_ROWS, *_OTHERS):
        handler = jax.ffi.pycapsule(getattr(library, f"partition_{call}"))
        jax.ffi.register_ffi_target(f"partition_{call}", handler, platform="cpu")
    library.partition_build_name.restype = ctypes.c_char_p
    names = itertools.takewhile(bool, map(library.partition_build_name, itertools.count()))
    return tuple(name.decode() for name in names)


def spin(multiply_adds: int) -> None:
    """Does that many at the processor's peak rate, in the calling thread."""
    library = built_library("cpu")
    assert library is not None
    library.partition_spin(0, ctypes.c_int64(multiply_adds))


@dataclass(frozen=True)
class Native(Portable):
    _: KW_ONLY
    build: str
    threads: int

    def _call(self, call: str, shapes: list[Any], *operands: Array, **options: Any) -> list[Array]:
        results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
        same = {0: 0} if call == "held" else None
        function = jax.ffi.ffi_call(
            f"partition_{call}", results, vmap_method="sequential", input_output_aliases=same
        )
        threads, build = np.int32(self.threads), np.int32(builds().index(self.build))
        outputs = function(*operands, threads=threads, build=build, **options)
        return [vary_like(output, *operands) for output in outputs]

    def forward(
        self, table: Table, x: Buffer, w: Array, bias: Array, *, batch_first: bool, rectify: bool
    ) -> Array:
        part, halo = _readable(x, batch_first)
        shapes = [(count_sites(table), w.shape[-1], halo.shape[2])]
        operands = *_rows(table), part, halo, w, bias
        return self._call("forward", shapes, *operands, batch_first=batch_first, rectify=rectify)[0]

    def input_gradient(
        self, table: Table, w: Array, dy: Array, *, inputs: tuple[int, ...], batch_first: bool
    ) -> Buffer:
        shapes = _shapes(inputs, w.shape[-2], dy.shape[2])
        if batch_first:
            shapes[0] = dy.shape[2], *shapes[0][:2]
        if isinstance(table, Ragged):
            index = table.source_starts, table.by_source, table.readers
            dx = self._call("ragged_input_gradient", shapes, *index, w, dy)
        else:
            dx = self._call("input_gradient", shapes, *_rows(table), w, dy, batch_first=batch_first)
        return of_pieces(dx[: len(inputs)])

    def weight_gradient(
        self, table: Table, x: Buffer, dy: Array, *, shape: tuple[int, ...], batch_first: bool
    ) -> tuple[Array, Array]:
        shared = len(shape) == 3 and not isinstance(table, Ragged)  # then XLA sums for the bias
        shapes = [shape, (0 if shared else len(dy), dy.shape[1])]
        operands = *_rows(table), *_readable(x, batch_first, dy), dy
        dw, dbias = self._call("weight_gradient", shapes, *operands, batch_first=batch_first)
        return dw, dy.sum(2) if shared else dbias

    def linear(self, x: Array, w: Array, bias: Array | None, *, rectify: bool) -> Array:
        shapes, bias = [(len(x), w.shape[1], x.shape[2])], w[0, :0] if bias is None else bias
        return self._call("linear", shapes, _readable(x)[0], w, bias, rectify=rectify)[0]

    def linear_gradient(self, x: Array, dy: Array) -> tuple[Array, Array]:
        shapes = [(x.shape[1], dy.shape[1]), dy.shape[1:2]]
        dw, dbias = self._call("linear_gradient", shapes, _readable(x, False, dy)[0], dy)
        return dw, dbias

    def row_norm(self, x: Array, scale: Array, bias: Array, *, epsilon: float) -> Array:
        return self._call("row_norm", [x.shape], x, scale, bias, epsilon=np.float32(epsilon))[0]

    def row_norm_gradient(
        self, x: Array, scale: Array, dy: Array, *, epsilon: float
    ) -> tuple[Array, ...]:
        shapes, operands = [x.shape, scale.shape, scale.shape], (x, scale, dy)
        return (*self._call("row_norm_gradient", shapes, *operands, epsilon=np.float32(epsilon)),)

    def _sums(self, tables: Any, x: Buffer, w: Array, rows: tuple[int, ...]) -> Buffer:
        """Of the `tables` of starts, sites and weights, a missing one counts the connections."""
        tables = [jnp.zeros(0, jnp.int32) if table is None else table for table in tables]
        shapes = _shapes(rows, *pieces(x)[0].shape[1:])
        return of_pieces(self._call("graph_sums", shapes, *tables, *_readable(x), w)[: len(rows)])

    def propagate(
        self, graph: Ragged, x: Buffer, w: Array, *, rows: tuple[int, ...], backwards: bool
    ) -> Buffer:
        return self._sums(graph.towards(backwards), x, w, rows)

    def propagation_gradient(
        self, graph: Ragged, x: Buffer, dy: Array, *, shape: tuple[int, ...]
    ) -> Array:
        return self._call("graph_dots", [shape], graph.starts, graph.sources, *_readable(x), dy)[0]

    def gather(self, sites: Array, x: Buffer) -> Array:
        part, halo = _readable(x)
        return self._call("graph_gather", [(len(sites), *part.shape[1:])], sites, part, halo)[0]

    def aggregate(self, end: End, e: Array, *, rows: tuple[int, ...]) -> Buffer:
        return self._sums((end.starts, end.order, None), e, jnp.zeros((0, 1, 1), e.dtype), rows)

    def largest(self, targets: End, e: Array) -> Array:
        shapes = [(len(targets.starts) - 1, *e.shape[1:])]
        return self._call("graph_reduce", shapes, targets.starts, e, softmax=False)[0]

    def softmax(self, targets: End, e: Array) -> Array:
        return self._call("graph_reduce", [e.shape], targets.starts, e, softmax=True)[0]

    def pool(self, table: Array, x: Buffer, *, largest: bool) -> Array:
        part, halo = _readable(x)
        shapes = [(len(table), *part.shape[1:])]
        return self._call("pool", shapes, table, part, halo, largest=largest)[0]

    def pool_gradient(
        self, table: Array, x: Buffer | None, dy: Array, *, inputs: tuple[int, ...]
    ) -> Buffer:
        operands = table, *_readable(dy[:0] if x is None else x, False, dy), dy
        shapes = _shapes(inputs, *dy.shape[1:])
        dx = self._call("pool_gradient", shapes, *operands, largest=x is not None)
        return of_pieces(dx[: len(inputs)])

    def transpose(self, x: Array, *, leading: int) -> Array:
        shape, rows = x.shape[leading:] + x.shape[:leading], math.prod(x.shape[:leading])
        return self._call("transpose", [shape], x, rows=np.int64(rows))[0]

    def held(self, x: Array) -> Array:
        return self._call("held", [x.shape], x)[0]

    def huge_pages(self) -> Array:
        return self._call("huge_pages", [SCRATCH_SHAPE])[0]


def _shapes(inputs: tuple[int, ...], *site: int) -> list[tuple[int, ...]]:
    """Of a part and of its halo, which may be empty."""
    return [(sites, *site) for sites in (*inputs, 0)[:2]]


def _readable(x: Buffer, batch_first: bool = False, dy: Array | None = None) -> tuple[Array, Array]:
    """A part and its halo, in types that the library reads."""

    def widened(x: Array) -> Array:
        if x.dtype == np.float32 or (batch_first and x.dtype in (np.uint8, np.int8)):
            return x
        # A backward pass widens anew, or XLA would keep the forward pass's copy until then.
        return (x if dy is None else after(dy, x)).astype(np.float32)

    part, *halo = map(widened, pieces(x))
    site = (part.shape[2], len(part)) if batch_first else part.shape[1:]
    return part, halo[0] if halo else jnp.zeros((0, *site), np.float32)


def _rows(table: Table) -> tuple[Array, Array]:
    """A table's entries, and where its rows start. Rows of one length need no starts."""
    if isinstance(table, Ragged):
        return table.sources, table.starts
    return table, jnp.zeros(0, jnp.int32)
