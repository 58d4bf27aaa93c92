"""The collectives that only move values, in the plan's precision. Sums are always float32.

XLA widens a bfloat16 message on CPUs, so it travels as integers, which JAX cannot differentiate.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from partition.kernels.forms import linear
from partition.runtime.mesh.devices import PART

Collective = Callable[[Array], Array]


def permute(x: Array, pairs: Sequence[tuple[int, int]], dtype: str) -> Array:
    there = partial(lax.ppermute, axis_name=PART, perm=pairs)
    if dtype == "float32":
        return there(x)
    back = partial(lax.ppermute, axis_name=PART, perm=[pair[::-1] for pair in pairs])
    return linear(partial(_halved, there), partial(_halved, back), x)


def all_gather(x: Array, to: str, dtype: str) -> Array:
    there = partial(lax.all_gather, axis_name=PART, tiled=True, to=to)
    if dtype == "float32":
        return there(x)
    back = jax.linear_transpose(there, jax.typeof(x))
    return linear(partial(_halved, there), lambda dy: back(dy)[0], x)


def all_to_all(x: Array, split: int, concat: int, dtype: str) -> Array:
    def move(split: int, concat: int, x: Array) -> Array:
        # Flat, since with more axes XLA for CPUs may give the messages unlike layouts, and fail.
        devices, shape = lax.axis_size(PART), list(x.shape)
        shape[split] //= devices
        messages = jnp.moveaxis(x.reshape(*shape[:split], devices, *shape[split:]), split, 0)
        messages = lax.all_to_all(messages.ravel(), PART, 0, 0, tiled=True).reshape(devices, *shape)
        shape[concat] *= devices
        return jnp.moveaxis(messages, 0, concat).reshape(shape)

    if dtype == "float32":
        return move(split, concat, x)
    there, back = partial(move, split, concat), partial(move, concat, split)
    return linear(partial(_halved, there), partial(_halved, back), x)


def _halved(move: Collective, x: Array) -> Array:
    bits = lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint16)
    return lax.bitcast_convert_type(move(bits), jnp.bfloat16).astype(x.dtype)
