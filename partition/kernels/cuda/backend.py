"""The products and the graphs' kernels in this folder's CUDA. All else is portable."""

import math
from dataclasses import dataclass, field
from functools import partialmethod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from partition.kernels.buffers import Buffer, joined, pieces
from partition.kernels.cuda import launch
from partition.kernels.cuda.card import Card
from partition.kernels.cuda.costs import suits_shared
from partition.kernels.cuda.graphs import graphs_on
from partition.kernels.cuda.narrow import MOST_EXAMPLES, narrow_on
from partition.kernels.cuda.schedule import Scheduled, connections_in, plain
from partition.kernels.cuda.tiles import BFLOAT16, FLOAT32, TF32, Tile, Workload
from partition.kernels.cuda.trial import tile_for
from partition.kernels.portable.backend import Portable
from partition.kernels.protocol import NARROW
from partition.kernels.ragged import for_each_site

# The precisions under which XLA also gives float32 factors to the tensor cores.
_COARSE = (None, "default", "high", "tensorfloat32", "bfloat16", "TF32_TF32_F32")


@dataclass(frozen=True)
class Cuda(Portable):
    card: Card = field(kw_only=True)

    def _tile(
        self, entry: str, table: Any, w: tuple[int, ...], rows: int, *sizes: int, **options: bool
    ) -> Tile | None:
        """For weights of the shape `w`, and the `sizes` of the batch and of what the rows read."""
        if not isinstance(table, Scheduled) or not math.prod((rows, *w, *sizes)):
            return None
        batch, transposed = sizes[0], options.get("transposed", False)
        shared = w[0] * (isinstance(table.plain, Array) and len(w) == 3)
        if shared and (entry == "outer" or not suits_shared(w[-1], batch)):
            return None
        coarse = jax.config.values["jax_default_matmul_precision"] in _COARSE
        precision = BFLOAT16 if self.dtype == "bfloat16" else TF32 if coarse else FLOAT32
        count = connections_in(len(table.by_input if transposed else table.by_output), rows)
        channels, features = w[-2:][:: -1 if transposed else 1]
        workload = Workload(
            entry, rows, count, channels, features, batch, precision, shared, **options
        )
        return tile_for(self.card, workload)

    def forward(
        self, table: Any, x: Buffer, w: Array, bias: Array, *, batch_first: bool, rectify: bool
    ) -> Array:
        read, bias = _batch_last(x, batch_first), for_each_site(plain(table), bias)
        tile, (batch, sites) = None, _sizes(read)
        if w.dtype not in NARROW:
            tile = self._tile("sums", table, w.shape, len(bias), batch, sites, rectify=rectify)
        elif w.size * sites and 0 < batch <= MOST_EXAMPLES and (narrow := narrow_on(self.card)):
            return narrow(plain(table), read, w, bias, rectify)
        if not tile:
            return super().forward(
                plain(table), x, w, bias, batch_first=batch_first, rectify=rectify
            )
        return joined(launch.sums(self.card, tile, table.by_output, read, w, bias, (len(bias),)))

    def input_gradient(
        self, table: Any, w: Array, dy: Array, *, inputs: tuple[int, ...], batch_first: bool
    ) -> Buffer:
        tile = self._tile("sums", table, w.shape, sum(inputs), *_sizes(dy), transposed=True)
        if not tile:
            return super().input_gradient(
                plain(table), w, dy, inputs=inputs, batch_first=batch_first
            )
        dx = launch.sums(self.card, tile, table.by_input, dy, w, dy, inputs)  # it reads no bias
        return jnp.moveaxis(joined(dx), 2, 0) if batch_first else dx

    def weight_gradient(
        self, table: Any, x: Buffer, dy: Array, *, shape: tuple[int, ...], batch_first: bool
    ) -> tuple[Array, Array]:
        tile = self._tile("outer", table, shape, len(dy), *_sizes(_batch_last(x, batch_first)))
        if not tile:
            return super().weight_gradient(
                plain(table), x, dy, shape=shape, batch_first=batch_first
            )
        if batch_first or pieces(x)[0].dtype != jnp.float32:  # then the kernel reads a copy
            x, dy = self._anew(x, dy)
        read = _batch_last(x, batch_first)
        return launch.outer(self.card, tile, table.by_output, read, dy, shape), dy.sum(2)

    def _on_graph(self, call: str, *operands: Any, **options: Any) -> Any:
        filled = all(x.size for x in jax.tree.leaves(operands)) and sum(options.get("rows", [1]))
        kernels = filled and graphs_on(self.card)
        return getattr(kernels or super(), call)(*operands, **options)

    propagate = partialmethod(_on_graph, "propagate")
    propagation_gradient = partialmethod(_on_graph, "propagation_gradient")
    gather = partialmethod(_on_graph, "gather")
    aggregate = partialmethod(_on_graph, "aggregate")
    largest = partialmethod(_on_graph, "largest")
    softmax = partialmethod(_on_graph, "softmax")


def _batch_last(x: Buffer, batch_first: bool) -> Buffer:
    return jnp.moveaxis(joined(x), 0, 2) if batch_first else x


def _sizes(x: Buffer) -> tuple[int, int]:
    return pieces(x)[0].shape[2], sum(map(len, pieces(x)))
