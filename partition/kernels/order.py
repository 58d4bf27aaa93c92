"""Makes XLA compute one value after another. On CPUs it drops barriers, and starts all it can."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from partition.kernels.varying import vary_like


def after(earlier: Array, x: Array) -> Array:
    """`x`, plus a zero that the compiler cannot see to be one."""
    if not earlier.size:
        return x
    return x + vary_like((earlier[(0,) * earlier.ndim] > jnp.inf).astype(x.dtype), x)


def apart(function: Callable[[], Any], table: Array) -> Any:
    """`function()`, in a branch that is always taken. Its backward pass is then a branch too, which
    shares nothing with it and waits for its cotangents."""

    def never() -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)()
        zeros = (ad.instantiate_zeros(ad.Zero(like)) for like in traced.out_avals)
        return jax.tree.unflatten(jax.tree.structure(shapes), zeros)

    return jax.lax.cond(table.ravel()[0] != -2, function, never)
