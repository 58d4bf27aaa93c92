"""A loop over blocks of sites, whose program has one size for any number of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from partition.hardware.chips import even_block


@dataclass(frozen=True)
class Block:
    """Some consecutive sites. The first block overlaps the next, so all have one size.

    An array may have any whole number of rows for each site, as a folded one has.
    """

    start: Array
    size: int
    sites: int  # of all blocks
    fresh: Array  # [size]: the sites that no later block holds

    def of(self, x: Array) -> Array:
        each = len(x) // self.sites
        return lax.dynamic_slice_in_dim(x, self.start * each, self.size * each)

    def put(self, x: Array, values: Array) -> Array:
        each = len(x) // self.sites
        rows = values.reshape(self.size * each, *x.shape[1:])
        return lax.dynamic_update_slice_in_dim(x, rows, self.start * each, 0)

    def once(self, table: Array) -> Array:
        """This block of `table`, for sums: sites that are counted later read nothing."""
        return jnp.where(self.fresh[:, None], self.of(table), -1)


def for_blocks(sites: int, most: int, body: Callable[[Block, Any], Any], carry: Any) -> Any:
    """Folds `body` over blocks of at most `most` sites."""
    size = even_block(sites, most)
    count = -(-sites // size)

    def step(i: Array, carry: Any) -> Any:
        end = sites - (count - 1 - i) * size
        start = jnp.maximum(end - size, 0)
        return body(Block(start, size, sites, start + lax.iota(start.dtype, size) < end), carry)

    return lax.fori_loop(0, count, step, carry)
