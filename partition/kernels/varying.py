"""Inside `shard_map`, an array's type names the mesh axes along which its values differ.

Foreign calls, loop carries and custom gradients do not infer that, so they state it with these.
Outside `shard_map` they do nothing.
"""

from typing import Any

import jax
import jax.numpy as jnp


def vary_like(x: jax.Array, *others: jax.Array) -> jax.Array:
    axes = frozenset().union(*(jax.typeof(other).manual_axis_type.varying for other in others))
    missing = axes - jax.typeof(x).manual_axis_type.varying
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def vary_alike(*trees: Any) -> Any:
    arrays = jax.tree.leaves(trees)
    return jax.tree.map(lambda x: vary_like(x, *arrays), trees)


def zeros(shape: tuple[int, ...], like: jax.Array) -> jax.Array:
    return vary_like(jnp.zeros(shape, jnp.float32), like)
