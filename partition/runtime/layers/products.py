"""The layers that multiply by a kernel."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from partition.dsl import Conv, Dense, Linear, Local, LocalTranspose, Sparse
from partition.dsl.connectivity import Window
from partition.ir.placement import Split
from partition.kernels.buffers import Buffer, add_at, joined, take
from partition.kernels.cuda.schedule import Scheduled, plain
from partition.kernels.graphs import propagate
from partition.kernels.operations import (
    dense_product,
    linear_product,
    local_product,
    narrow_product,
    rectified,
    transposed_product,
)
from partition.kernels.ragged import Ragged
from partition.kernels.varying import vary_alike, zeros
from partition.runtime.compacted import Compacted
from partition.runtime.layers.context import LayerContext, compute
from partition.runtime.narrow import SCALE
from partition.runtime.tables import Tables


def _table(tables: Tables) -> Any:
    table = Ragged(**tables["graph"]) if "graph" in tables else tables["taps"]
    return Scheduled(table, **tables["schedules"]) if "schedules" in tables else table


def _scaled(context: LayerContext, y: Array) -> Array:
    """By the factors of a kernel in int8."""
    return y * context.weights[SCALE][:, :, None] if SCALE in context.weights else y


def _convolve(context: LayerContext, x: Array) -> Array:
    """XLA gives this to cuDNN."""
    place, link = context.place, context.operation.links[0]
    window = place.node.connectivity
    assert isinstance(window, Window)
    x = x if link.in_place else jnp.moveaxis(x, 2, 0)
    x = x.reshape(len(x), *(axis.inputs for axis in window.axes), x.shape[2])
    kernel = context.weights["kernel"].reshape(*window.shape, x.shape[-1], place.node.features)
    grid = "DHW"[: len(window.axes)]
    x, kernel = (factor.astype(context.backend.dtype) for factor in vary_alike(x, kernel))
    y = lax.conv_general_dilated(
        x,
        kernel,
        window_strides=[axis.stride for axis in window.axes],
        padding=[axis.pads for axis in window.axes],
        rhs_dilation=[axis.dilation for axis in window.axes],
        dimension_numbers=(f"N{grid}C", f"{grid}IO", f"{grid}CN"),
    )
    return lax.collapse(y, 0, len(grid))


@compute.register
def _local(layer: Local | Conv | Sparse, context: LayerContext, x: Buffer) -> Array:
    place, kernel = context.place, context.weights["kernel"]
    shape = place.parts.size, layer.features
    bias = jnp.broadcast_to(context.weights.get("bias", jnp.float32(0)), shape)
    if context.backend.card and place.whole_convolution:
        return context.activate(layer.activation, _convolve(context, joined(x)) + bias[:, :, None])
    if isinstance(layer, Conv):
        kernel = kernel.reshape(-1, *kernel.shape[-2:])
    table, in_place = _table(context.reads), context.operation.links[0].in_place
    product: Any = narrow_product if context.narrow else local_product
    product = partial(product, context.backend, table, x, batch_first=in_place)
    if context.narrow and not context.operation.inner:
        y = _scaled(context, product(kernel, jnp.zeros_like(bias)))
        return context.activate(layer.activation, y + bias[:, :, None])
    if place.rectifies:
        # Padding reads nothing, so without a bias it is zero, and the ReLU stops its gradient.
        return product(kernel, context.clear_padding(bias[:, :, None])[:, :, 0], rectify=True)
    if not context.operation.inner:
        return context.activate(layer.activation, product(kernel, bias))

    if isinstance(layer, Conv):
        by_group = jnp.moveaxis(kernel.reshape(*kernel.shape[:2], place.groups, -1), 2, 0)
        kernel = take(by_group, context.groups)
    no_bias = jnp.zeros((place.work.size, kernel.shape[-1]), bias.dtype)
    units, taps = product(kernel, no_bias), context.inner["taps"]
    if place.split is Split.CONNECTIONS:
        assert context.operation.scratch
        sums = zeros((context.operation.scratch.rows, *units.shape[1:]), units)
        y = context.move(add_at(sums, taps[:, 0], units.astype(sums.dtype)))
    else:
        y = lax.collapse(take(context.move(units), taps), 1, 3)
    return context.activate(layer.activation, _scaled(context, y) + bias[:, :, None])


@compute.register
def _transposed(layer: LocalTranspose, context: LayerContext, x: Array) -> Array:
    buffer, kernel = context.operation.scratch, context.weights["kernel"]
    assert buffer is not None
    backend, table = context.backend, _table(context.inner)
    if context.narrow:  # which the portable kernel widens a block at a time
        backend, table, x = backend.portable, plain(table), _scaled(context, x)
    y = context.move(transposed_product(backend, table, x, kernel, buffer.rows))
    if layer.use_bias:
        y += context.weights["bias"][:, :, None]
    return context.activate(layer.activation, y)


@compute.register
def _linear(layer: Linear, context: LayerContext, x: Array) -> Array:
    if not context.place.node.wiring.linear:
        return _dense(layer, context, x)
    kernel, rectifies = context.weights["kernel"], context.place.rectifies
    bias = context.weights.get("bias", jnp.zeros(layer.features, kernel.dtype))
    fused = rectifies and not context.place.parts.padded  # which must be cleared afterwards
    y = linear_product(context.backend, x, kernel, bias, fused)
    y = context.activate(None if rectifies else layer.activation, y)
    return rectified(context.backend, y) if rectifies and not fused else y


def _times_kernel(context: LayerContext, sums: str, x: Array) -> Array:
    """Of a dense layer. `sums` spells the product, as for a kernel in float32."""
    kernel, own = context.weights["kernel"], context.place.split is Split.OUTPUTS
    if not context.narrow:
        return dense_product(
            context.backend, sums, kernel if own else lax.collapse(kernel, 0, 2), x
        )
    x = (x.T if ",bi" in sums else x).astype(jnp.float32)[None]
    table, bias = jnp.zeros((len(kernel), 1), jnp.int32), jnp.zeros_like(kernel[:, 0, 0], x.dtype)
    y = narrow_product(context.backend, table, x, kernel, bias, batch_first=False)
    y = lax.collapse(y, 0, 2)[: context.place.parts.size if own else context.place.node.sites]
    if (scale := context.weights.get(SCALE)) is None:
        return y
    return y * (take(scale, context.tables["sites"]) if own else scale)[:, None]


def _own_sums(context: LayerContext, x: Any) -> Array:
    """[feature, batch], over the inputs whose rows of the kernel this device has."""
    if isinstance(x, Compacted):
        rows, values = context.weights["kernel"][:, :, None], x.values.reshape(-1, 1, 1)
        return propagate(context.backend, x.own_graph(), rows, values)[:, :, 0].T
    if (groups := context.place.groups) > 1:
        by_group = x.reshape(len(x) * groups, x.shape[1] // groups, x.shape[2])
        sites = context.reads["taps"][:, 0]
        x = take(by_group, jnp.where(sites >= 0, sites * groups + context.groups, -1))
    elif context.place.work.padded:  # what the padding holds would give its weights a gradient
        x = jnp.where(context.tables["work"][:, None, None] >= 0, x, 0)
    return _times_kernel(context, "if,ib->fb", lax.collapse(x, 0, 2))


@compute.register(Dense)
def _dense(layer: Dense | Linear, context: LayerContext, x: Array) -> Array:
    bias, product = context.weights.get("bias"), partial(_times_kernel, context)
    if context.place.split is Split.INPUTS:
        sums = _own_sums(context, x)
        if context.place.result_parts:
            y = context.move(sums)
            return context.activate(
                layer.activation, (y if bias is None else y + bias[:, None])[:, None]
            )
        if bias is not None:  # each feature's is added once, by its owner
            spread = jnp.broadcast_to(bias[:, None], (len(bias), sums.shape[1]))
            sums = add_at(sums, context.tables["sites"], spread)
        return context.activate(layer.activation, context.move(sums).T)
    inputs = math.prod(context.place.source.shape)
    if context.operation.inputs[0].layout.batch_first:
        y = product("fi,bi->fb", x.reshape(len(x), inputs))
    else:
        y = product("fi,ib->fb", x.reshape(inputs, x.shape[2]))
    return context.activate(layer.activation, (y if bias is None else y + bias[:, None])[:, None])
