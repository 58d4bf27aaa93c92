"""The layers that only move or change single values. They run on parts, or on whole values."""

import operator
import zlib
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax, random

from partition.dsl import Activation, Add, Concat, Dropout, Flatten, Map, Multiply, Rescale
from partition.dsl.connectivity import Flat
from partition.dsl.layers import Reshape, ScanVectors
from partition.dsl.nodes import LayerNode
from partition.kernels.buffers import take
from partition.kernels.operations import rectified
from partition.runtime.layers.context import LayerContext, compute


@compute.register
def _rescale(layer: Rescale, context: LayerContext, x: Array) -> Array:
    return context.clear_padding(x * layer.scale + layer.offset)


@compute.register
def _activation(layer: Activation, context: LayerContext, x: Array) -> Array:
    source = context.place.source
    if layer.activation == "relu" and isinstance(source, LayerNode) and source.wiring.adds:
        return rectified(context.backend, context.clear_padding(x))  # or XLA keeps every term
    return context.activate(layer.activation, x)


@compute.register
def _add(layer: Add, context: LayerContext, *inputs: Array) -> Array:
    return context.clear_padding(reduce(operator.add, inputs))


def _as_rows(context: LayerContext, inputs: tuple[Array, ...]) -> tuple[list[Array], int]:
    """With an axis of features even for a whole vector, and that axis."""
    if context.place.result_parts:
        return [*map(context.clear_padding, inputs)], 1
    nodes = (value.node for value in context.operation.inputs)
    rows = context.operation.result.rows
    return [x.reshape(len(x), rows, n.features) for x, n in zip(inputs, nodes, strict=True)], 2


def _from_rows(context: LayerContext, y: Array) -> Array:
    result = context.operation.result
    if context.place.result_parts or result.layout.cover:
        return context.clear_padding(y)
    return y.reshape(len(y), *result.node.shape)


@compute.register
def _multiply(layer: Multiply, context: LayerContext, *inputs: Array) -> Array:
    return _from_rows(context, reduce(operator.mul, _as_rows(context, inputs)[0]))


@compute.register
def _map(layer: Map, context: LayerContext, *inputs: Array) -> Array:
    def row(*rows: Array) -> Array:
        return jnp.asarray(layer.function(*rows), jnp.float32).reshape(-1)

    arrays, axis = _as_rows(context, inputs)
    other = 1 if axis == 1 else 0
    return _from_rows(context, jax.vmap(jax.vmap(row, other, other))(*arrays))


@compute.register
def _join(
    layer: Concat | Flatten | Reshape | ScanVectors, context: LayerContext, *inputs: Array
) -> Array:
    place = context.place
    flat = isinstance(place.node.connectivity, Flat)
    if not place.result_parts:
        y = jnp.concatenate([lax.collapse(x, 1) if flat else x for x in inputs], -1)
        return y.reshape(len(y), *place.node.shape) if flat else y
    if not flat:
        return context.clear_padding(jnp.concatenate(inputs, 1))
    pieces = []
    for i, (link, x) in enumerate(zip(context.operation.links, inputs, strict=True)):
        span = link.connectivity
        assert isinstance(span, Flat)
        sites = context.tables["links"][str(i)]["taps"]
        values = context.tables["sites"][:, None] * span.size + lax.iota(jnp.int32, span.size)[None]
        rows = sites * span.features + (values - span.start) % span.features
        pieces.append(take(lax.collapse(x, 0, 2), jnp.where(sites >= 0, rows, -1)))
    return reduce(operator.add, pieces)


@compute.register
def _dropout(layer: Dropout, context: LayerContext, x: Array) -> Array:
    if context.key is None:
        return context.clear_padding(x)
    node = context.place.node
    key = random.fold_in(context.key, jnp.uint32(zlib.crc32(node.name.encode())))
    seeds = random.bits(key, (3,), jnp.uint32)
    whole = not context.place.result_parts
    sites = (
        context.tables["sites"] if "sites" in context.tables else lax.iota(jnp.int32, node.sites)
    )
    by_site, by_feature, by_example = (
        _scramble(numbers.astype(jnp.uint32) ^ seeds[i])
        for i, numbers in enumerate(
            (sites, lax.iota(jnp.int32, node.features), context.batch.examples * node.batched)
        )
    )
    by_value = _scramble(by_site[:, None] + by_feature[None])
    if whole:
        bits = (by_example[:, None, None] + by_value[None]).reshape(x.shape)
    else:
        bits = by_value[:, :, None] + by_example[None, None]
    kept = _scramble(bits) >= jnp.uint32(layer.rate * 2**32)
    return context.clear_padding(jnp.where(kept, x / (1 - layer.rate), 0))


def _scramble(bits: Array) -> Array:
    """A bijection in which each bit changes all, with the multipliers of MurmurHash3's finaliser.

    A mask must be a function of global positions. This one fuses with the values that it masks.
    """
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(multiplier)
    return bits ^ (bits >> 16)
