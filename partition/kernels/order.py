"""Makes XLA compute one value after another. On CPUs it drops barriers, and starts all it can."""

import jax.numpy as jnp
from jax import Array

from partition.kernels.varying import vary_like


def after(earlier: Array, x: Array) -> Array:
    """`x`, plus a zero that the compiler cannot see to be one."""
    if not earlier.size:
        return x
    return x + vary_like((earlier[(0,) * earlier.ndim] > jnp.inf).astype(x.dtype), x)
