"""Refuses a model of the user's own that would compute something else from Keras's weights."""

import copy
from dataclasses import fields, replace
from typing import Any

import numpy as np

from partition.dsl import ConvTranspose, GroupNorm, Local
from partition.dsl.arguments import JaxFunction
from partition.dsl.behaviour import behaviour, difference, elementwise
from partition.dsl.calls import expansion
from partition.errors import UsageError
from partition.interop.keras_graphs import KerasLayer
from partition.interop.keras_layers import activation_of, group_norm, translate, zero_padding
from partition.ir.connectivity import Window
from partition.ir.dataflow import LayerNode
from partition.ir.nodes import Node

# Of the functions that JAX and Keras both have by one name: the option that differs, in each.
_DEFAULTS = {"gelu": ("approximate", True, False), "leaky_relu": ("negative_slope", 0.01, 0.2)}


def check_activation(layers: dict[str, KerasLayer], node: LayerNode) -> None:
    """Either side may have an activation as a layer of its own, and under any name."""
    own = getattr(node.layer, "activation", None)
    known = {name: activation_of(x.kind, x.config) for name, x in layers.items()}
    theirs = known.get(node.name)
    if isinstance(own, str) and own in _DEFAULTS:
        option, in_jax, in_keras = _DEFAULTS[own]
        alike = (x for x in known.values() if isinstance(x, JaxFunction) and x.name == own)
        values = sorted({x.options[0][1] for x in alike}) or [in_keras]
        if not (theirs or np.allclose(values, in_jax)):
            raise UsageError(
                f"{own!r} is JAX's, with {option}={in_jax}, and Keras's has "
                f"{' or '.join(map(str, values))}; give partial(jax.nn.{own}, "
                f"{option}={values[0]}), or the value that it had in Keras"
            )
    if own and theirs and own != theirs:
        saved, ours = behaviour(elementwise(_function(theirs))), elementwise(_function(own))
        if saved and difference(ours, saved):
            raise UsageError(f"its activation differs from Keras's; give it {_spelled(theirs)}")


def _function(activation: Any) -> Any:
    return JaxFunction(activation, ()) if isinstance(activation, str) else activation


def _spelled(activation: str | JaxFunction) -> str:
    if isinstance(activation, str):
        return repr(activation)
    ((option, value),) = activation.options
    return f"partial(jax.nn.{activation.name}, {option}={value})"


def check_defaults(node: LayerNode) -> None:
    """If a file describes no layers, what has another default in Keras must be spelled out."""
    for field in fields(node.layer):  # by identity, as the same number may be given on purpose
        if field.name == "epsilon" and node.layer.epsilon is field.default:
            raise UsageError(
                f"the file has no epsilon, and the default is {field.default} here but 0.001 in "
                "Keras; give epsilon=0.001, or the value that it had in Keras"
            )
    if isinstance(node.layer, Local) and isinstance(window := node.connectivity, Window):
        pads = tuple((axis.size // 2, (axis.size - 1) // 2) for axis in window.axes)
        if any(axis.padding == "SAME" and axis.pads[0] != axis.size // 2 for axis in window.axes):
            raise UsageError(
                f"'SAME' pads otherwise than Keras's 'same' for a local layer; give padding={pads} "
                "for that, or the numbers of its ZeroPadding"
            )


def as_in_keras(layers: dict[str, KerasLayer], node: LayerNode, source: Node) -> LayerNode:
    """A user's layer, with the window that its stored weights are for: one on a padded input, if
    it stands for a `ZeroPadding` too. It is refused if it would compute something else."""
    kind, config, sources, _ = layers[node.name]
    epsilon = getattr(node.layer, "epsilon", None)
    if epsilon is not None and not np.isclose(epsilon, config["epsilon"], atol=0):
        raise UsageError(f"its epsilon is {epsilon}; give it Keras's, {config['epsilon']}")
    if isinstance(node.layer, GroupNorm) and kind == "GroupNormalization":
        if node.layer.num_groups != (groups := group_norm(config, source.shape).num_groups):
            raise UsageError(f"it has {node.layer.num_groups} groups; give it Keras's, {groups}")
        translate(kind, config, source.shape, len(source.shape))  # which checks the axis
    if isinstance(node.layer, ConvTranspose) != kind.endswith("Transpose"):
        raise UsageError(f"it is a {kind} in Keras; give the layer that computes that")
    if isinstance(node.layer, ConvTranspose):
        like: Any = translate(kind, config | {"activation": "linear"}, source.shape, 0)
        if _reading(expansion(like, source).connectivity) != _reading(node.connectivity):
            raise UsageError(
                f"its window differs from Keras's; give it kernel_size={like.kernel_size}, "
                f"strides={like.strides}, padding={like.padding!r}"
            )
        return node
    if not (kind.startswith(("Conv", "Locally")) and isinstance(node.connectivity, Window)):
        return node
    before, pads = layers.get(sources[0]), [(0, 0)] * len(source.grid)
    padded = isinstance(source, LayerNode) and getattr(source.layer, "window_shape", None) == 1
    if before and before.kind.startswith("ZeroPadding") and not padded:
        pads = zero_padding(before.config, source.shape)
    shape = (*(n + sum(pad) for n, pad in zip(source.grid, pads, strict=True)), source.features)
    layer = translate(kind, config | {"activation": "linear"}, shape, 0)
    window = expansion(layer, Node("", shape)).connectivity
    assert isinstance(window, Window)
    axes = (
        replace(axis, inputs=n, padding=(axis.pads[0] + low, axis.pads[1] + high))
        for axis, n, (low, high) in zip(window.axes, source.grid, pads, strict=True)
    )
    if (theirs := _reading(Window(tuple(axes)))) != _reading(node.connectivity):
        raise UsageError(f"its window differs from Keras's; give it {theirs}")
    stored = copy.copy(node)
    stored.connectivity = window
    return stored


def _reading(window: Any) -> str:
    size, strides, dilation, pads, wraps = zip(
        *((a.size, a.stride, a.dilation, a.pads, a.wraps) for a in window.axes), strict=True
    )
    padding = "CIRCULAR" if any(wraps) else pads
    return f"kernel_size={size}, strides={strides}, kernel_dilation={dilation}, padding={padding}"
