"""The values that are the same for all examples."""

from jax import Array

from partition.dsl import Constant, Parameter
from partition.kernels.buffers import take
from partition.runtime.layers.context import LayerContext, compute


def _as_value(context: LayerContext, rows: Array) -> Array:
    return context.clear_padding(rows.reshape(len(rows), context.place.node.features, 1))


@compute.register
def _constant(layer: Constant, context: LayerContext) -> Array:
    return _as_value(context, context.tables["data"])


@compute.register
def _parameter(layer: Parameter, context: LayerContext) -> Array:
    value = context.weights["value"]
    return _as_value(context, take(value, context.tables["data"]) if layer.groups else value)
