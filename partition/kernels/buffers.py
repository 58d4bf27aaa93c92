"""What a layer reads: a device's part, and perhaps a halo that need not be copied behind it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Haloed(NamedTuple):
    """A table numbers the halo's sites after the part's."""

    part: Array
    halo: Array


Buffer = Array | Haloed


def pieces(x: Buffer) -> tuple[Array, ...]:
    return x if isinstance(x, Haloed) else (x,)


def joined(x: Buffer) -> Array:
    return jnp.concatenate(x) if isinstance(x, Haloed) else x


def of_pieces(arrays: list[Array]) -> Buffer:
    return Haloed(*arrays) if len(arrays) > 1 else arrays[0]


def divided(x: Array, sizes: tuple[int, ...]) -> Buffer:
    return of_pieces([*lax.split(x, sizes)])
