"""A layer norm of each row, in plain XLA."""

from functools import partial

import jax
from jax import Array, lax


def row_norm(x: Array, scale: Array, bias: Array, *, epsilon: float) -> Array:
    centred = x - x.mean(1, keepdims=True)
    inverse = lax.rsqrt((centred * centred).mean(1, keepdims=True) + epsilon)
    return centred * inverse * scale[None] + bias[None]


def row_norm_gradient(x: Array, scale: Array, dy: Array, *, epsilon: float) -> tuple[Array, ...]:
    return jax.vjp(partial(row_norm, epsilon=epsilon), x, scale, scale)[1](dy)
