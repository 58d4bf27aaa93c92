"""Draws one device's weights. Keys come from the seed, the layer and the global site alone, so
that any plan starts from the same weights, and no device ever holds more than its own."""

import math
import zlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax, random

from partition.dsl import Local
from partition.dsl.connectivity import Window
from partition.errors import UsageError
from partition.kernels.portable import Block, for_blocks
from partition.kernels.varying import vary_like
from partition.planning.placement import Placement, Split
from partition.runtime.exchange import Tables
from partition.runtime.weights import layouts

# Drawing takes several times the memory of its result, so it is done in blocks.
_BLOCK_WEIGHTS = 1 << 18


def initialise(place: Placement, tables: Tables, key: Array) -> dict[str, Array]:
    key = random.fold_in(key, jnp.uint32(zlib.crc32(place.node.name.encode())))
    shapes = {name: layout.part_shape for name, layout in layouts(place).items()}
    sites = tables["rows" if place.split is Split.INPUTS else "sites"]
    weights = {name: vary_like(jnp.zeros(s, jnp.float32), sites) for name, s in shapes.items()}
    size, *row = shapes["kernel"]
    draw = (_local if isinstance(place.node.layer, Local) else _dense)(place, tables, key)

    def body(block: Block, kernel: Array) -> Array:
        rows = draw(block, block.of(sites)).reshape(block.size, -1).astype(jnp.float32)
        rows = jnp.where(block.of(sites)[:, None] >= 0, rows, 0)
        return block.put(kernel, rows.reshape(block.size, *row))

    weights["kernel"] = for_blocks(size, _BLOCK_WEIGHTS // math.prod(row), body, weights["kernel"])
    return weights


def _keys(key: Array, numbers: Array) -> Array:
    return jax.vmap(random.fold_in, (None, 0))(key, numbers)


def _local(place: Placement, tables: Tables, key: Array) -> Callable[[Block, Array], Array]:
    layer, window, channels = place.node.layer, place.node.connectivity, place.source.features
    assert isinstance(layer, Local) and isinstance(window, Window)
    shape = (*window.shape, channels, layer.features)

    # XLA takes seconds to compile a vectorised draw of many axes, so one is flat and one a loop.
    def default(block: Block, sites: Array) -> Array:
        normal = jax.vmap(lambda key: random.normal(key, (math.prod(shape),), jnp.float32))
        real = block.of(tables["taps"]) >= 0  # taps in the padding are no part of the fan-in
        fan_in = jnp.maximum(real.sum(1, keepdims=True) * channels, 1).astype(jnp.float32)
        scale = jnp.where(real, lax.rsqrt(fan_in), 0)
        return normal(_keys(key, sites)).reshape(*real.shape, -1) * scale[:, :, None]

    def custom(key: Array) -> Array:
        assert layer.kernel_init is not None
        weights = layer.kernel_init(key, shape, jnp.float32)
        if callable(weights):
            raise UsageError(
                f"layer {layer.name!r}: kernel_init gave a function, not weights; pass an "
                "initialiser with its parentheses, such as he_normal()"
            )
        weights = jnp.asarray(weights)
        if weights.shape != shape:
            raise UsageError(
                f"layer {layer.name!r}: kernel_init gave the shape {weights.shape}; it is called "
                f"for one site, and must give the shape that it is asked for, {shape}"
            )
        return weights

    if layer.kernel_init is None:
        return default
    return lambda _, sites: lax.map(custom, _keys(key, sites))


def _dense(place: Placement, _: Tables, key: Array) -> Callable[[Block, Array], Array]:
    """A key for each weight, since a plan may divide the matrix by its rows or by its columns."""
    inputs, outputs = place.node.weights["kernel"]
    channels = place.source.features

    def matrix(rows: Array, columns: Array) -> Array:
        def weight(row: Array, column: Array) -> Array:
            return random.normal(random.fold_in(random.fold_in(key, row), column), (), jnp.float32)

        pairs = (grid.ravel() for grid in jnp.meshgrid(rows, columns, indexing="ij"))
        return jax.vmap(weight)(*pairs).reshape(len(rows), len(columns)) / math.sqrt(inputs)

    def draw(_: Block, sites: Array) -> Array:
        if place.split is Split.OUTPUTS:
            return matrix(lax.iota(jnp.int32, inputs), sites).T
        rows = sites[:, None] * channels + lax.iota(jnp.int32, channels)[None]
        return matrix(rows.ravel(), lax.iota(jnp.int32, outputs))

    return draw
