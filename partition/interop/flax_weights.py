"""Flax's parameters. Only `ConvLocal` orders them otherwise: its patch is flat, channels first."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from partition.dsl import Local, Model
from partition.dsl.inputs import Weights, check_weights
from partition.errors import UsageError
from partition.ir.dataflow import LayerNode


def from_flax(model: Model, params: Mapping[str, Any]) -> Weights:
    """Weights for `model`, from those of Flax modules with the same names as its layers.

    `params` is `{layer: {"kernel": ..., "bias": ...}}`, or a Linen module's variables, which hold
    that under "params" and "batch_stats". A `ConvLocal` is a `Local`.
    """
    locals_ = _locals("from_flax", model)
    nested = (
        isinstance(params, Mapping) and "params" in params and "params" not in model.dataflow.nodes
    )
    weights: dict[str, Any] = {}
    for collection in [params["params"], params.get("batch_stats", {})] if nested else [params]:
        if not isinstance(collection, Mapping) or not all(
            isinstance(arrays, Mapping) for arrays in collection.values()
        ):
            raise UsageError(
                "from_flax: the parameters are not by layer; give {layer's name: {'kernel': ...}}"
            )
        for layer, arrays in collection.items():
            weights.setdefault(layer, {}).update(arrays)
    for name, node in locals_.items():
        if "kernel" in weights.get(name, {}):
            kernel, rank = np.asarray(weights[name]["kernel"]), len(node.grid)
            *window, channels, features = node.weights["kernel"][rank:]
            if kernel.shape != (expected := _flax_shape(node)):
                raise UsageError(
                    f"from_flax: the kernel of {name!r} has shape {kernel.shape}, but a ConvLocal "
                    f"like that layer has {expected}; give the layer the ConvLocal's arguments"
                )
            kernel = kernel.reshape(*node.grid, channels, *window, features)
            weights[name]["kernel"] = np.moveaxis(kernel, rank, -2)
    return check_weights("from_flax", model.dataflow, weights)


def to_flax(model: Model, weights: Mapping[str, Mapping[str, Any]]) -> dict[str, Weights]:
    """The inverse of `from_flax`: Linen variables, from what `Network.get_weights` gives."""
    locals_ = _locals("to_flax", model)
    variables: dict[str, Weights] = {}
    for layer, arrays in check_weights("to_flax", model.dataflow, weights).items():
        for name, array in arrays.items():
            if name == "kernel" and (node := locals_.get(layer)):
                array = np.moveaxis(array, -2, len(node.grid)).reshape(_flax_shape(node))
            running = name in model.dataflow.running.get(layer, ())
            collection = "batch_stats" if running else "params"
            variables.setdefault(collection, {}).setdefault(layer, {})[name] = array
    return variables


def _locals(place: str, model: Model) -> dict[str, LayerNode]:
    if not isinstance(model, Model):
        raise UsageError(f"{place}: model is a {type(model).__name__}; give a pt.Model first")
    return {node.name: node for node in model.dataflow.layers if isinstance(node.layer, Local)}


def _flax_shape(node: LayerNode) -> tuple[int, ...]:
    return (*node.grid, math.prod(node.weights["kernel"][len(node.grid) : -1]), node.features)
