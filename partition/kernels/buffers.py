"""What a layer reads: a device's part, and perhaps a halo that need not be copied behind it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Haloed(NamedTuple):
    """A table numbers the halo's sites after the part's."""

    part: Array
    halo: Array


Buffer = Array | Haloed

# The result of `huge_pages`: of an odd size, so that XLA puts it in no other result's buffer.
SCRATCH_SHAPE = (1021,)


def pieces(x: Buffer) -> tuple[Array, ...]:
    return x if isinstance(x, Haloed) else (x,)


def lengths(x: Buffer, axis: int = 0) -> tuple[int, ...]:
    return tuple(piece.shape[axis] for piece in pieces(x))


def joined(x: Buffer) -> Array:
    return jnp.concatenate(x) if isinstance(x, Haloed) else x


def of_pieces(arrays: list[Array]) -> Buffer:
    return Haloed(*arrays) if len(arrays) > 1 else arrays[0]


def divided(x: Array, sizes: tuple[int, ...]) -> Buffer:
    return of_pieces([*lax.split(x, sizes)])


def take(x: Array, index: Array, fill: float = 0) -> Array:
    """`x[index]`, with `fill` where the index is -1."""
    return x.at[index].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def add_at(x: Array, index: Array, values: Array) -> Array:
    """`x[index] += values`, except where the index is -1."""
    return x.at[index].add(values, mode="drop", wrap_negative_indices=False)
