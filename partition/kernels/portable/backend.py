"""The kernels in plain XLA, for every platform. Patches exist for one block of sites at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from partition.hardware.chips import CHIPS, folded
from partition.kernels.blocks import Block, for_blocks
from partition.kernels.buffers import SCRATCH_SHAPE, Buffer, add_at, divided, joined, take
from partition.kernels.portable import norms
from partition.kernels.portable.costs import graph_block
from partition.kernels.portable.graphs import PortableGraphs
from partition.kernels.ragged import Ragged, Table, for_each_site
from partition.kernels.varying import zeros


@dataclass(frozen=True)
class Portable(PortableGraphs):
    """Every call of a back end. The others inherit from it, and override what they do quicker.

    `forward`, `input_gradient` and `weight_gradient` are the gradients of Σ y·(w x + bias) by y, by
    x, and by w and the bias. `inputs` and `rows` count the sites of a part and of its halo.

    A window's products are plain matrix products: one for each site, or one for a shared kernel.
    Weights are sliced in their `folded` shape. The compiler cancels that against the caller's
    unfolding, so that only a block is ever laid out with short last axes.
    """

    dtype: str = "float32"  # of a product's factors. Its sums, and all results, are float32

    def _einsum(self, sums: str, a: Array, b: Array) -> Array:
        factors = a.astype(self.dtype), b.astype(self.dtype)
        return jnp.einsum(sums, *factors, preferred_element_type=jnp.float32)

    def dense(self, a: Array, b: Array, *, sums: str) -> Array:
        return self._einsum(sums, a, b)

    def linear(self, x: Array, w: Array, bias: Array | None, *, rectify: bool) -> Array:
        y = self._einsum("scb,cf->sfb", x, w)
        y = y if bias is None else y + bias[None, :, None]
        return jax.nn.relu(y) if rectify else y

    def linear_gradient(self, x: Array, dy: Array) -> tuple[Array, Array]:
        return self._einsum("scb,sfb->cf", x, dy), dy.sum((0, 2))

    row_norm = staticmethod(norms.row_norm)
    row_norm_gradient = staticmethod(norms.row_norm_gradient)

    def _anew(self, *operands: Any) -> Any:
        """For a backward pass, until which XLA would keep the patches of a layer of one block.

        A CPU's block is small, and the barrier can cost a copy of the cotangent.
        """
        return operands if self.chip == CHIPS["cpu"] else lax.optimization_barrier(operands)

    def _blocks(
        self, table: Array, channels: int, columns: int, body: Callable[..., Any], carry: Any
    ) -> Any:
        """`columns` is the larger of the batch and the features."""
        sites, taps = table.shape
        return for_blocks(sites, self.chip.block(sites, taps, channels, columns), body, carry)

    def _connections(
        self, shape: tuple[int, ...], batch: int, body: Callable[[Block, Any], Any], carry: Array
    ) -> Array:
        count, channels, features = shape
        size = graph_block(self.chip, count, channels, features, batch)
        return for_blocks(count, size, body, carry)

    def _send(self, w: Array, x: Array, start: Array, end: Array, y: Array, sums: str) -> Array:
        """y[end[e]] += the product of w[e] and x[start[e]] that `sums` spells."""
        kept = w.reshape(folded(w.shape))

        def body(block: Block, y: Array) -> Array:
            own = block.of(kept).reshape(block.size, *w.shape[1:])
            products = self._einsum(sums, own, take(x, block.of(start)))
            return add_at(y, jnp.where(block.fresh, block.of(end), -1), products)

        return self._connections(w.shape, x.shape[2], body, y)

    def _times(self, w: Array, summed: str) -> Callable[[Block, Array], Array]:
        """Multiplies [site, row, batch] by the sites' matrices [k, f], summing over one axis."""
        matrix, other = (w.shape[-3] * w.shape[-2], w.shape[-1]), "kf".replace(summed, "")
        kept = w.reshape(folded(w.shape))

        def unshared(block: Block, x: Array) -> Array:
            own = block.of(kept).reshape(block.size, *matrix)
            return self._einsum(f"skf,s{summed}b->s{other}b", own, x)

        def shared(block: Block, x: Array) -> Array:
            y = self._einsum(f"kf,{summed}n->{other}n", w.reshape(matrix), _side_by_side(x))
            return y.reshape(len(y), block.size, x.shape[2]).swapaxes(0, 1)

        return shared if w.ndim == 3 else unshared

    def forward(
        self, table: Table, x: Buffer, w: Array, bias: Array, *, batch_first: bool, rectify: bool
    ) -> Array:
        x, bias = joined(x), for_each_site(table, bias)
        channels, features, batch = *w.shape[-2:], x.shape[0 if batch_first else 2]
        y, finish = zeros((*bias.shape, batch), bias), jax.nn.relu if rectify else lambda y: y
        if isinstance(table, Ragged):
            y += bias[:, :, None]
            return finish(self._send(w, x, table.sources, table.targets, y, "ecf,ecb->efb"))
        patches, times = _patches(x, batch_first), self._times(w, "k")

        def body(block: Block, y: Array) -> Array:
            product = times(block, patches(block.of(table)))
            return block.put(y, finish(product + block.of(bias)[:, :, None]))

        return self._blocks(table, channels, max(batch, features), body, y)

    def input_gradient(
        self, table: Table, w: Array, dy: Array, *, inputs: tuple[int, ...], batch_first: bool
    ) -> Buffer:
        channels, features, batch = *w.shape[-2:], dy.shape[2]
        dx = zeros((sum(inputs), channels, batch), dy)
        if isinstance(table, Ragged):
            dx = self._send(w, dy, table.targets, table.sources, dx, "ecf,efb->ecb")
            return divided(dx, inputs)
        times = self._times(w, "f")

        def body(block: Block, dx: Array) -> Array:
            taps, shares = block.once(table), times(block, block.of(dy))
            return add_at(dx, taps, shares.reshape(*taps.shape, channels, batch))

        dx = self._blocks(table, channels, max(batch, features), body, dx)
        return self.transpose(dx, leading=2) if batch_first else divided(dx, inputs)

    def weight_gradient(
        self, table: Table, x: Buffer, dy: Array, *, shape: tuple[int, ...], batch_first: bool
    ) -> tuple[Array, Array]:
        channels, (_, features, batch) = shape[-2], dy.shape
        table, x, dy = self._anew(table, x, dy)
        x, dw = joined(x), zeros(folded(shape), dy)
        if isinstance(table, Ragged):

            def ragged(block: Block, dw: Array) -> Array:
                ends = take(x, block.of(table.sources)), take(dy, block.of(table.targets))
                return block.put(dw, self._einsum("ecb,efb->ecf", *ends))

            return self._connections(shape, batch, ragged, dw).reshape(shape), dy.sum(2)
        patches = _patches(x, batch_first)

        def body(block: Block, dw: Array) -> Array:
            if len(shape) == 3:
                factors = map(_side_by_side, (patches(block.once(table)), block.of(dy)))
                return dw + self._einsum("kn,fn->kf", *factors).reshape(dw.shape)
            products = self._einsum("skb,sfb->skf", patches(block.of(table)), block.of(dy))
            return block.put(dw, products)

        dw = self._blocks(table, channels, max(batch, features), body, dw)
        return dw.reshape(shape), dy.sum(2)

    def pool(self, table: Array, x: Buffer, *, largest: bool) -> Array:
        x = joined(x)

        def body(block: Block, y: Array) -> Array:
            patches = take(x, block.of(table), -math.inf if largest else 0).astype(jnp.float32)
            return block.put(y, patches.max(1) if largest else patches.sum(1))

        _, channels, batch = x.shape
        return self._blocks(table, channels, batch, body, zeros((len(table), channels, batch), x))

    def pick(self, table: Array, values: Buffer, x: Buffer) -> Array:
        """`x` at the tap where `values` are largest: the tangent of a maximum."""
        values, x = joined(values), joined(x)

        def body(block: Block, y: Array) -> Array:
            first = take(values, block.of(table), -math.inf).argmax(1, keepdims=True)
            picked = jnp.take_along_axis(take(x, block.of(table)), first, 1)
            return block.put(y, picked.astype(jnp.float32))

        _, channels, batch = x.shape
        return self._blocks(table, channels, batch, body, zeros((len(table), channels, batch), x))

    def pool_gradient(
        self, table: Array, x: Buffer | None, dy: Array, *, inputs: tuple[int, ...]
    ) -> Buffer:
        """Of a maximum, or without `x` of a sum."""
        table, x, dy = self._anew(table, x, dy)
        values, (_, channels, batch) = None if x is None else joined(x), dy.shape

        def body(block: Block, dx: Array) -> Array:
            taps = block.once(table)
            shares = jnp.broadcast_to(block.of(dy)[:, None], (*taps.shape, channels, batch))
            if values is not None:
                first = take(values, taps, -math.inf).argmax(1, keepdims=True)
                tap = lax.broadcasted_iota(first.dtype, shares.shape, 1)
                shares = jnp.where(tap == first, shares, 0)
            return add_at(dx, taps, shares)

        dx = zeros((sum(inputs), channels, batch), dy)
        return divided(self._blocks(table, channels, batch, body, dx), inputs)

    def transpose(self, x: Array, *, leading: int) -> Array:
        return x.transpose(*range(leading, x.ndim), *range(leading))

    def held(self, x: Array) -> Array:
        """`x`, as an array in memory, which XLA does not compute anew."""
        return lax.optimization_barrier(x)

    def huge_pages(self) -> Array:
        return jnp.zeros(SCRATCH_SHAPE, jnp.float32)


def _patches(x: Array, batch_first: bool) -> Callable[[Array], Array]:
    """From rows of a table to [site, tap × channel, batch]."""
    gather = jax.vmap(take, (0, None), -1) if batch_first else take
    return lambda taps: lax.collapse(gather(x, taps), 1, 3)


def _side_by_side(x: Array) -> Array:
    """From [site, row, batch] to [row, site × batch]. XLA fuses this with a gather."""
    return lax.collapse(x.swapaxes(0, 1), 1, 3)
