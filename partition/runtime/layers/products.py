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
from partition.kernels.cuda.schedule import Scheduled
from partition.kernels.operations import (
    dense_product,
    linear_product,
    local_product,
    rectified,
    transposed_product,
)
from partition.kernels.ragged import Ragged
from partition.kernels.varying import vary_alike, zeros
from partition.runtime.layers.context import LayerContext, compute
from partition.runtime.tables import Tables


def _table(tables: Tables) -> Any:
    table = Ragged(**tables["graph"]) if "graph" in tables else tables["taps"]
    return Scheduled(table, **tables["schedules"]) if "schedules" in tables else table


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
    product = partial(local_product, context.backend, table, x, batch_first=in_place)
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
    return context.activate(layer.activation, y + bias[:, :, None])


@compute.register
def _transposed(layer: LocalTranspose, context: LayerContext, x: Array) -> Array:
    buffer, kernel = context.operation.scratch, context.weights["kernel"]
    assert buffer is not None
    sums = transposed_product(context.backend, _table(context.inner), x, kernel, buffer.rows)
    y = context.move(sums)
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


@compute.register(Dense)
def _dense(layer: Dense | Linear, context: LayerContext, x: Array) -> Array:
    kernel, bias = context.weights["kernel"], context.weights.get("bias")
    product = partial(dense_product, context.backend)
    if context.place.split is Split.INPUTS:
        if (groups := context.place.groups) > 1:
            by_group = x.reshape(len(x) * groups, x.shape[1] // groups, x.shape[2])
            sites = context.reads["taps"][:, 0]
            x = take(by_group, jnp.where(sites >= 0, sites * groups + context.groups, -1))
        elif context.place.work.padded:  # what the padding holds would give its weights a gradient
            x = jnp.where(context.tables["work"][:, None, None] >= 0, x, 0)
        rows = len(x) * x.shape[1]
        sums = product("if,ib->fb", kernel.reshape(rows, layer.features), lax.collapse(x, 0, 2))
        if context.place.result_parts:
            y = context.move(sums)
            return context.activate(
                layer.activation, (y if bias is None else y + bias[:, None])[:, None]
            )
        if bias is not None:  # each feature's is added once, by its owner
            spread = jnp.broadcast_to(bias[:, None], (len(bias), x.shape[2]))
            sums = add_at(sums, context.tables["sites"], spread)
        return context.activate(layer.activation, context.move(sums).T)
    inputs = math.prod(context.place.source.shape)
    if context.operation.inputs[0].layout.batch_first:
        y = product("fi,bi->fb", kernel, x.reshape(len(x), inputs))
    else:
        y = product("fi,ib->fb", kernel, x.reshape(inputs, x.shape[2]))
    return context.activate(layer.activation, (y if bias is None else y + bias[:, None])[:, None])
