"""The kernels in plain XLA, for every platform. Patches exist for one block of sites at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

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

    def _blocks(self, table: Array, floats: int, body: Callable[..., Any], carry: Any) -> Any:
        """`floats` is the number that a block holds for each tap."""
        sites, taps = table.shape
        return for_blocks(sites, self.block_bytes // max(4 * taps * floats, 1), body, carry)

    def forward(self, table: Array, x: Array, w: Array, bias: Array) -> Array:
        sites, _, channels, features = w.shape
        batch = x.shape[2]

        def body(block: Block, y: Array) -> Array:
            product = jnp.einsum("stcf,stcb->sfb", block.of(w), take(x, block.of(table)))
            return block.put(y, product + block.of(bias)[:, :, None])

        floats = channels * max(batch, features)
        return self._blocks(table, floats, body, zeros((sites, features, batch), x))

    def input_gradient(self, table: Array, w: Array, dy: Array, *, inputs: int) -> Array:
        channels, features, batch = *w.shape[2:], dy.shape[2]

        def body(block: Block, dx: Array) -> Array:
            patches = jnp.einsum("stcf,sfb->stcb", block.of(w), block.of(dy))
            return add_at(dx, block.once(table), patches)

        floats = channels * max(batch, features)
        return self._blocks(table, floats, body, zeros((inputs, channels, batch), dy))

    def weight_gradient(self, table: Array, x: Array, dy: Array) -> tuple[Array, Array]:
        channels, (_, features, batch) = x.shape[1], dy.shape

        def body(block: Block, dw: Array) -> Array:
            table_block = block.of(table)
            products = jnp.einsum("stcb,sfb->stcf", take(x, table_block), block.of(dy))
            return block.put(dw, products)

        floats = channels * max(batch, features)
        dw = self._blocks(table, floats, body, zeros((*table.shape, channels, features), x))
        return dw, dy.sum(2)

    def pool(self, table: Array, x: Array, *, largest: bool) -> Array:
        def body(block: Block, y: Array) -> Array:
            patches = take(x, block.of(table), -math.inf if largest else 0)
            return block.put(y, patches.max(1) if largest else patches.sum(1))

        return self._blocks(
            table, math.prod(x.shape[1:]), body, zeros((len(table), *x.shape[1:]), x)
        )

    def pool_gradient(self, table: Array, x: Array, dy: Array, *, largest: bool) -> Array:
        def body(block: Block, dx: Array) -> Array:
            taps = block.once(table)
            shares = jnp.broadcast_to(block.of(dy)[:, None], (*taps.shape, *x.shape[1:]))
            if largest:
                first = take(x, taps, -math.inf).argmax(1, keepdims=True)
                tap = lax.broadcasted_iota(first.dtype, shares.shape, 1)
                shares = jnp.where(tap == first, shares, 0)
            return add_at(dx, taps, shares)

        return self._blocks(table, math.prod(x.shape[1:]), body, zeros(x.shape, x))

    def transpose(self, x: Array) -> Array:
        return x.T
