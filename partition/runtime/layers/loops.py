"""The layers by which values enter and leave a loop. They run before it and after it.

In a part of a sequence, the steps follow each other and the padding comes last. In a stack
`[step, site, feature, batch]`, each step has its own padding.
"""

import jax.numpy as jnp
from jax import Array, lax

from partition.dsl.layers import ScanInput, ScanOutput
from partition.kernels.buffers import take
from partition.runtime.layers.context import LayerContext, compute


@compute.register
def _enter(layer: ScanInput, context: LayerContext, x: Array | None = None) -> Array:
    """A state's start, a value for all steps, or a stack."""
    place = context.place
    shape = place.parts.size, place.node.features
    if x is None:
        return jnp.zeros((*shape, context.batch.size), jnp.float32)
    if place.node.wiring.crosses != "sequence":
        return context.clear_padding(x)
    if not place.parts.padded:
        return x.reshape(layer.steps, *shape, x.shape[2])
    real = context.tables["sites"] >= 0
    starts = lax.iota(jnp.int32, layer.steps) * real.sum(dtype=jnp.int32)
    return take(x, jnp.where(real[None], starts[:, None] + lax.iota(jnp.int32, shape[0])[None], -1))


@compute.register
def _leave(layer: ScanOutput, context: LayerContext, x: Array) -> Array:
    """From the last step's value, or from a stack."""
    if not layer.stacked:
        return context.clear_padding(x)
    rows = lax.collapse(x, 0, 2)
    if not context.place.parts.padded:
        return rows
    real = context.tables["sites"] >= 0
    each = jnp.maximum(real.sum(dtype=jnp.int32) // layer.steps, 1)
    step, slot = divmod(lax.iota(jnp.int32, len(rows)), each)
    return take(rows, jnp.where(real, step * x.shape[1] + slot, -1))
