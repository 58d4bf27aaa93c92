"""The operations on a graph's connections, in plain XLA."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from partition.hardware.chips import Chip
from partition.kernels.blocks import Block, for_blocks
from partition.kernels.buffers import Buffer, add_at, divided, joined, take
from partition.kernels.portable.costs import propagation_block
from partition.kernels.ragged import End, Ragged
from partition.kernels.varying import zeros


@dataclass(frozen=True)
class PortableGraphs:
    """A propagation has the rows of only one block of connections at a time."""

    chip: Chip

    def _fold(self, count: int, x: Array, body: Callable[[Block, Array], Array], y: Array) -> Array:
        return for_blocks(count, propagation_block(self.chip, count, *x.shape[1:]), body, y)

    def propagate(
        self, graph: Ragged, x: Buffer, w: Array, *, rows: tuple[int, ...], backwards: bool
    ) -> Buffer:
        start, end = (graph.sources, graph.targets)[:: -1 if backwards else 1]
        values = joined(x)

        def body(block: Block, y: Array) -> Array:
            read = _by_head(take(values, block.of(start)), w.shape[1]) * block.of(w)[:, :, None]
            targets = jnp.where(block.fresh, block.of(end), -1)
            return add_at(y, targets, read.reshape(block.size, *values.shape[1:]))

        y = zeros((sum(rows), *values.shape[1:]), w)
        return divided(self._fold(len(w), values, body, y), rows)

    def propagation_gradient(
        self, graph: Ragged, x: Buffer, dy: Array, *, shape: tuple[int, ...]
    ) -> Array:
        values = joined(x)

        def body(block: Block, dw: Array) -> Array:
            products = take(values, block.of(graph.sources)) * take(dy, block.of(graph.targets))
            return block.put(dw, _by_head(products, shape[1]).sum((2, 3) if shape[2] == 1 else 2))

        return self._fold(shape[0], dy, body, zeros(shape, dy))

    def gather(self, sites: Array, x: Buffer) -> Array:
        return take(joined(x), sites)

    def aggregate(self, end: End, e: Array, *, rows: tuple[int, ...]) -> Buffer:
        return divided(add_at(zeros((sum(rows), *e.shape[1:]), e), end.sites, e), rows)

    def largest(self, targets: End, e: Array) -> Array:
        lowest = zeros((len(targets.starts) - 1, *e.shape[1:]), e) - math.inf
        y = lowest.at[targets.sites].max(e, mode="drop", wrap_negative_indices=False)
        return jnp.where(jnp.diff(targets.starts)[:, None, None] > 0, y, 0)

    def softmax(self, targets: End, e: Array) -> Array:
        largest = self.largest(targets, e)
        shares = jnp.exp(e - take(largest, targets.sites))
        sums = add_at(jnp.zeros_like(largest), targets.sites, shares)
        return jnp.where(
            targets.sites[:, None, None] >= 0, shares / take(sums, targets.sites, 1), 0
        )


def _by_head(x: Array, heads: int) -> Array:
    return x.reshape(len(x), heads, x.shape[1] // heads, x.shape[2])
