"""Draws one device's weights. Keys come from the seed, the layer and the global site alone, so
that any plan starts from the same weights, and no device ever holds more than its own."""

import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from partition.errors import UsageError
from partition.ir.arrays import Data
from partition.ir.connectivity import Edges, Everything, Window
from partition.ir.placement import Placement, Split
from partition.ir.tables import Tables
from partition.kernels.blocks import Block, for_blocks
from partition.kernels.buffers import take
from partition.kernels.varying import vary_like
from partition.runtime.weights.hashed import Hashed
from partition.runtime.weights.layouts import Divided, WeightLayout, layouts

# Drawing takes several times the memory of its result, so it is done in blocks.
_BLOCK_WEIGHTS = 1 << 18

# Gives the rows of a block, from their global numbers.
Draw = Callable[[Block, Array], Array]


def salts(place: Placement) -> dict[str, np.ndarray]:
    """What makes the keys of a layer's weights its own."""
    node = place.node
    return {k: np.array(zlib.crc32(f"{node.scope}/{k}".encode()), np.uint32) for k in node.weights}


def drawing(place: Placement) -> Any:
    """Layers that agree in this, and in their tables, differ only in their salts."""
    node = place.node
    shapes = node.source.shape, node.shape
    return *shapes, place.split, layouts(place), node.params, node.connectivity


def initialise(
    place: Placement, tables: Tables, key: Array, salts: dict[str, Array]
) -> dict[str, Array]:
    return {
        name: _weight(place, tables, random.fold_in(key, salts[name]), name, layout)
        for name, layout in layouts(place).items()
    }


def _weight(place: Placement, tables: Tables, key: Array, name: str, layout: WeightLayout) -> Array:
    init = place.node.params[name].init
    if isinstance(layout, Hashed):
        return _hashed(place, tables["work"][0], key, layout)
    if isinstance(init, Data):
        whole = jnp.asarray(init.array)
        if not isinstance(layout, Divided):
            return whole
        return take(whole.reshape(layout.sites, -1), tables["sites"]).reshape(layout.leaf_shape)
    if not isinstance(layout, Divided):
        if callable(init):
            return _call(place, name, layout.shape, key)
        if init is not None:
            return jnp.full(layout.shape, init, jnp.float32)
        return _normal(layout.shape, key).reshape(layout.shape) / math.sqrt(_usual_fan_in(place))
    numbers = tables[layout.table]

    def without_padding(numbers: Array, rows: Array) -> Array:
        return jnp.where(numbers[:, None] >= 0, rows.reshape(len(numbers), -1), 0)

    if isinstance(init, float):
        filled = jnp.full(layout.part_shape, init, jnp.float32)
        return without_padding(numbers, filled).reshape(layout.leaf_shape)
    if isinstance(place.node.connectivity, Everything):
        draw = _dense(place, key)
    else:
        draw = _of_groups(layout, _rows(place, tables, key, name, layout))

    def body(block: Block, leaf: Array) -> Array:
        return block.put(leaf, without_padding(block.of(numbers), draw(block, block.of(numbers))))

    empty = vary_like(jnp.zeros(layout.leaf_shape, jnp.float32), numbers)
    drawn = math.prod(layout.row) * layout.groups
    return for_blocks(len(numbers), _BLOCK_WEIGHTS // drawn, body, empty)


def _of_groups(layout: Divided, draw: Draw) -> Draw:
    """A unit draws all of its site's weights, and keeps those of its own features."""
    if layout.groups == 1:
        return draw

    def own(block: Block, units: Array) -> Array:
        rows = draw(block, units % layout.sites)
        rows = rows.reshape(len(units), -1, layout.groups, layout.row[-1])
        return rows[lax.iota(jnp.int32, len(units)), :, units // layout.sites]

    return own


def _usual_fan_in(place: Placement) -> float:
    """The number of values that a site away from the border reads, on average."""
    connectivity, writes = place.node.connectivity, place.node.writes
    assert not isinstance(connectivity, Everything)
    spread = math.prod(axis.stride for axis in writes.axes) if writes else 1
    return max(connectivity.size / spread, 1) * place.source.features


def _normal(shape: tuple[int, ...], key: Array) -> Array:
    # Flat, since XLA takes seconds to compile a vectorised draw of many axes.
    return random.normal(key, (math.prod(shape),), jnp.float32)


def _call(place: Placement, name: str, shape: tuple[int, ...], key: Array) -> Array:
    """The user's initialiser."""
    init = place.node.params[name].init
    assert callable(init)
    what = "kernel_init" if place.node.params[name].is_kernel else f"the init of {name!r}"
    weights = init(key, shape, jnp.float32)
    if callable(weights):
        raise UsageError(
            f"layer {place.node.scope!r}: {what} gave a function, not weights; pass an "
            "initialiser with its parentheses, such as he_normal()"
        )
    weights = jnp.asarray(weights, jnp.float32)
    if weights.shape != shape:
        raise UsageError(
            f"layer {place.node.scope!r}: {what} gave the shape {weights.shape}; it is called "
            f"for one site, and must give the shape that it is asked for, {shape}"
        )
    return weights


def _rows(place: Placement, tables: Tables, key: Array, name: str, layout: Divided) -> Draw:
    """A key for each row: a site, or a graph's connection."""
    connectivity, weight = place.node.connectivity, place.node.params[name]
    link = tables["links"]["inner" if place.node.writes else "0"]
    by_tap = weight.per == "connection" and isinstance(connectivity, Window)
    keys = partial(jax.vmap(random.fold_in, (None, 0)), key)
    if weight.init is not None:
        window = connectivity.shape if by_tap and isinstance(connectivity, Window) else ()
        own = partial(_call, place, name, (*window, *weight.shape))
        return lambda _, numbers: lax.map(own, keys(numbers))  # a loop compiles sooner than vmap

    if isinstance(connectivity, Edges):
        taps = tables.get("degrees", jnp.diff(link["graph"]["starts"]))
        taps = take(taps, link["graph"]["targets"]) if weight.per == "connection" else taps
    else:
        taps = (link["taps"] >= 0).sum(1)  # those in the padding are no part of the fan-in
    fan_in = jnp.maximum(taps, 1).astype(jnp.float32) * place.source.features
    if place.node.writes:
        fan_in = jnp.full_like(fan_in, _usual_fan_in(place))

    def draw(block: Block, numbers: Array) -> Array:
        scale = lax.rsqrt(block.of(fan_in))[:, None]
        if by_tap:
            scale = jnp.where(block.of(link["taps"]) >= 0, scale, 0)
        normal = jax.vmap(partial(_normal, (layout.groups, *layout.row)))(keys(numbers))
        return normal.reshape(*scale.shape, -1) * scale[:, :, None]

    return draw


def _matrix(place: Placement, key: Array) -> Callable[[Array, Array], Array]:
    """A key for each weight, since a plan may divide the matrix by its rows or by its columns."""
    inputs, outputs = place.node.weights["kernel"]

    # The user's initialiser gives the whole matrix, so each device has that for a moment.
    own = place.node.params["kernel"].init
    whole = _call(place, "kernel", (inputs, outputs), key) if own else None

    def matrix(rows: Array, columns: Array) -> Array:
        if whole is not None:
            return take(take(whole, rows).T, columns).T

        def weight(row: Array, column: Array) -> Array:
            return random.normal(random.fold_in(random.fold_in(key, row), column), (), jnp.float32)

        pairs = (grid.ravel() for grid in jnp.meshgrid(rows, columns, indexing="ij"))
        return jax.vmap(weight)(*pairs).reshape(len(rows), len(columns)) / math.sqrt(inputs)

    return matrix


def _hashed(place: Placement, device: Array, key: Array, layout: Hashed) -> Array:
    matrix, (rows, features) = _matrix(place, key), layout.leaf_shape

    def body(block: Block, leaf: Array) -> Array:
        ids = layout.ids(device, block.start + lax.iota(jnp.int32, block.size))
        drawn = matrix(ids, lax.iota(jnp.int32, features))
        return block.put(leaf, jnp.where(ids[:, None] < layout.shape[0], drawn, 0))

    empty = vary_like(jnp.zeros(layout.leaf_shape, jnp.float32), device)
    return for_blocks(rows, _BLOCK_WEIGHTS // features, body, empty)


def _dense(place: Placement, key: Array) -> Draw:
    matrix, (inputs, outputs) = _matrix(place, key), place.node.weights["kernel"]
    sites, channels = place.source.sites, place.source.features
    width = channels // place.groups

    def draw(_: Block, units: Array) -> Array:
        if place.split is Split.OUTPUTS:
            return matrix(lax.iota(jnp.int32, inputs), units).T
        first = units % sites * channels + units // sites * width
        rows = first[:, None] + lax.iota(jnp.int32, width)[None]
        return matrix(rows.ravel(), lax.iota(jnp.int32, outputs))

    return draw
