"""The kernels in plain XLA, for every platform. Patches exist for one block of sites at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from partition.kernels.buffers import Buffer, divided, joined
from partition.kernels.ragged import Ragged, Table
from partition.kernels.varying import zeros


def take(x: Array, index: Array, fill: float = 0) -> Array:
    """`x[index]`, with `fill` where the index is -1."""
    return x.at[index].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def add_at(x: Array, index: Array, values: Array) -> Array:
    """`x[index] += values`, except where the index is -1."""
    return x.at[index].add(values, mode="drop", wrap_negative_indices=False)


@dataclass(frozen=True)
class Block:
    """Some consecutive sites. The last block overlaps the one before, so all have one size."""

    start: Array
    size: int
    fresh: Array  # [size]: the sites that no earlier block held

    def of(self, x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, self.start, self.size)

    def put(self, x: Array, values: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(x, values, self.start, 0)

    def once(self, table: Array) -> Array:
        """This block of `table`, for sums: sites that are counted already read nothing."""
        return jnp.where(self.fresh[:, None], self.of(table), -1)


def for_blocks(sites: int, most: int, body: Callable[[Block, Any], Any], carry: Any) -> Any:
    """Folds `body` over blocks of at most `most` sites, in a loop of fixed program size."""
    count = math.ceil(sites / max(most, 1))
    size = math.ceil(sites / count)

    def step(i: Array, carry: Any) -> Any:
        start = jnp.minimum(i * size, sites - size)
        return body(Block(start, size, start + lax.iota(start.dtype, size) >= i * size), carry)

    return lax.fori_loop(0, count, step, carry)


@dataclass(frozen=True)
class Portable:
    block_bytes: int  # of patches, or of weights where those are larger
    dtype: str = "float32"  # of a product's factors. Its sums, and all results, are float32

    def _einsum(self, sums: str, a: Array, b: Array) -> Array:
        factors = a.astype(self.dtype), b.astype(self.dtype)
        return jnp.einsum(sums, *factors, preferred_element_type=jnp.float32)

    def dense(self, a: Array, b: Array, *, sums: str) -> Array:
        return self._einsum(sums, a, b)

    def _blocks(self, table: Array, floats: int, body: Callable[..., Any], carry: Any) -> Any:
        """`floats` is the number that a block holds for each tap."""
        sites, taps = table.shape
        return for_blocks(sites, self.block_bytes // max(4 * taps * floats, 1), body, carry)

    def _connections(
        self, w: Array, batch: int, body: Callable[[Block, Any], Any], carry: Array
    ) -> Array:
        """Blocks of a graph's connections, so that a hub costs no more than its own."""
        channels, features = w.shape[1:]
        floats = max(channels * features, (channels + features) * batch)
        return for_blocks(len(w), self.block_bytes // (4 * floats), body, carry)

    def _send(self, w: Array, x: Array, start: Array, end: Array, y: Array, sums: str) -> Array:
        """y[end[e]] += the product of w[e] and x[start[e]] that `sums` spells."""

        def body(block: Block, y: Array) -> Array:
            products = self._einsum(sums, block.of(w), take(x, block.of(start)))
            return add_at(y, jnp.where(block.fresh, block.of(end), -1), products)

        return self._connections(w, x.shape[2], body, y)

    def forward(
        self, table: Table, x: Buffer, w: Array, bias: Array, *, batch_first: bool, rectify: bool
    ) -> Array:
        x = joined(x)
        channels, features, batch = *w.shape[-2:], x.shape[0 if batch_first else 2]
        y, finish = zeros((*bias.shape, batch), bias), jax.nn.relu if rectify else lambda y: y
        if isinstance(table, Ragged):
            y += bias[:, :, None]
            return finish(self._send(w, x, table.sources, table.targets, y, "ecf,ecb->efb"))
        patches = _patches(x, batch_first)

        def body(block: Block, y: Array) -> Array:
            own, axes = _weights_of(block, w)
            product = self._einsum(f"{axes},stcb->sfb", own, patches(block.of(table)))
            return block.put(y, finish(product + block.of(bias)[:, :, None]))

        return self._blocks(table, channels * max(batch, features), body, y)

    def input_gradient(
        self, table: Table, w: Array, dy: Array, *, inputs: tuple[int, ...], batch_first: bool
    ) -> Buffer:
        channels, features, batch = *w.shape[-2:], dy.shape[2]
        dx = zeros((sum(inputs), channels, batch), dy)
        if isinstance(table, Ragged):
            return divided(
                self._send(w, dy, table.targets, table.sources, dx, "ecf,efb->ecb"), inputs
            )

        def body(block: Block, dx: Array) -> Array:
            own, axes = _weights_of(block, w)
            return add_at(
                dx, block.once(table), self._einsum(f"{axes},sfb->stcb", own, block.of(dy))
            )

        dx = self._blocks(table, channels * max(batch, features), body, dx)
        return self.transpose(dx, leading=2) if batch_first else divided(dx, inputs)

    def weight_gradient(
        self, table: Table, x: Buffer, dy: Array, *, shape: tuple[int, ...], batch_first: bool
    ) -> tuple[Array, Array]:
        channels, (_, features, batch) = shape[-2], dy.shape
        x, dw = joined(x), zeros(shape, dy)
        if isinstance(table, Ragged):

            def ragged(block: Block, dw: Array) -> Array:
                ends = take(x, block.of(table.sources)), take(dy, block.of(table.targets))
                return block.put(dw, self._einsum("ecb,efb->ecf", *ends))

            return self._connections(dw, batch, ragged, dw), dy.sum(2)
        patches = _patches(x, batch_first)

        def body(block: Block, dw: Array) -> Array:
            if dw.ndim == 3:
                return dw + self._einsum("stcb,sfb->tcf", patches(block.once(table)), block.of(dy))
            products = self._einsum("stcb,sfb->stcf", patches(block.of(table)), block.of(dy))
            return block.put(dw, products)

        return self._blocks(table, channels * max(batch, features), body, dw), dy.sum(2)

    def pool(self, table: Array, x: Buffer, *, largest: bool) -> Array:
        x = joined(x)

        def body(block: Block, y: Array) -> Array:
            patches = take(x, block.of(table), -math.inf if largest else 0).astype(jnp.float32)
            return block.put(y, patches.max(1) if largest else patches.sum(1))

        return self._blocks(
            table, math.prod(x.shape[1:]), body, zeros((len(table), *x.shape[1:]), x)
        )

    def pool_gradient(
        self, table: Array, x: Buffer | None, dy: Array, *, inputs: tuple[int, ...]
    ) -> Buffer:
        """Of a maximum, or without `x` of a sum."""
        values, site = None if x is None else joined(x), dy.shape[1:]

        def body(block: Block, dx: Array) -> Array:
            taps = block.once(table)
            shares = jnp.broadcast_to(block.of(dy)[:, None], (*taps.shape, *site))
            if values is not None:
                first = take(values, taps, -math.inf).argmax(1, keepdims=True)
                tap = lax.broadcasted_iota(first.dtype, shares.shape, 1)
                shares = jnp.where(tap == first, shares, 0)
            return add_at(dx, taps, shares)

        return divided(
            self._blocks(table, math.prod(site), body, zeros((sum(inputs), *site), dy)), inputs
        )

    def transpose(self, x: Array, *, leading: int) -> Array:
        return x.transpose(*range(leading, x.ndim), *range(leading))

    def huge_pages(self) -> Array:
        return jnp.zeros(1021, jnp.float32)


def _patches(x: Array, batch_first: bool) -> Callable[[Array], Array]:
    """From rows of a table to [site, tap, channel, batch]."""
    return partial(jax.vmap(take, (0, None), -1) if batch_first else take, x)


def _weights_of(block: Block, w: Array) -> tuple[Array, str]:
    """A block's weights, which may be those of all sites, and their axes."""
    return (w, "tcf") if w.ndim == 3 else (block.of(w), "stcf")
