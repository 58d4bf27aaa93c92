"""What each kind of layer computes on one device, once its input has been fetched."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import singledispatch

import jax
import jax.numpy as jnp
from jax import Array, lax

from partition.dsl import AvgPool, Dense, Local, MaxPool, Rescale
from partition.dsl.arguments import Activation
from partition.dsl.graph import Layer
from partition.errors import UsageError
from partition.kernels import Kernel, add_at, local_product, max_pool, sum_pool, take
from partition.planning.placement import Placement, Route, Split
from partition.runtime.devices import PART
from partition.runtime.exchange import Tables


@dataclass(frozen=True)
class Share:
    """One device's share of a layer."""

    kernel: Kernel
    place: Placement
    tables: Tables
    weights: Mapping[str, Array]

    def clear_padding(self, y: Array) -> Array:
        parts = self.place.result_parts
        if parts is None or not parts.padded:
            return y
        return jnp.where(self.tables["sites"][:, None, None] >= 0, y, 0)

    def activate(self, activation: Activation, y: Array) -> Array:
        # Padding is cleared on both sides: the function or its derivative may be infinite at zero.
        y = self.clear_padding(y)
        if activation is None:
            return y
        result = (getattr(jax.nn, activation) if isinstance(activation, str) else activation)(y)
        if jnp.shape(result) != y.shape:
            raise UsageError(
                f"layer {self.place.node.name!r}: its activation changes the shape of its "
                "argument; give an elementwise function"
            )
        return self.clear_padding(result.astype(y.dtype))


@singledispatch
def compute(layer: Layer, share: Share, x: Array) -> Array:
    """The layer's result: in parts if it is split by outputs, and otherwise whole."""
    raise NotImplementedError(type(layer).__name__)


@compute.register
def _local(layer: Local, share: Share, x: Array) -> Array:
    kernel = share.weights["kernel"]
    bias = share.weights.get("bias", jnp.zeros((len(kernel), layer.features), x.dtype))
    y = local_product(share.kernel, share.tables["taps"], x, kernel, bias)
    return share.activate(layer.activation, y)


@compute.register
def _max_pool(layer: MaxPool, share: Share, x: Array) -> Array:
    return share.clear_padding(max_pool(share.kernel, share.tables["taps"], x))


@compute.register
def _avg_pool(layer: AvgPool, share: Share, x: Array) -> Array:
    taps = share.tables["taps"]
    return sum_pool(share.kernel, taps, x) / taps.shape[1]


@compute.register
def _rescale(layer: Rescale, share: Share, x: Array) -> Array:
    if "taps" in share.tables:
        x = take(x, share.tables["taps"][:, 0])
    return share.clear_padding(x * layer.scale + layer.offset)


@compute.register
def _dense(layer: Dense, share: Share, x: Array) -> Array:
    kernel, bias = share.weights["kernel"], share.weights.get("bias")
    if share.place.split is Split.INPUTS:
        rows = len(x) * x.shape[1]
        sums = kernel.reshape(rows, layer.features).T @ x.reshape(rows, x.shape[2])
        if bias is not None:  # each feature's is added once, by its owner
            sums = add_at(
                sums, share.tables["sites"], jnp.broadcast_to(bias, (len(bias), x.shape[2]))
            )
        sums = lax.psum(sums, PART) if share.place.devices > 1 else sums
        return share.activate(layer.activation, sums.T)
    inputs = math.prod(share.place.source.shape)
    if share.place.route is Route.WHOLE:
        y = jnp.einsum("fi,bi->fb", kernel, x.reshape(len(x), inputs))
    else:
        y = kernel @ x.reshape(inputs, x.shape[2])
    return share.activate(layer.activation, (y if bias is None else y + bias)[:, None])
