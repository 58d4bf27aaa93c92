"""Keras's layers as ours. What has no exact counterpart is refused."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from partition.dsl import layers
from partition.dsl.arguments import JaxFunction
from partition.dsl.calls import Layer
from partition.dsl.grids import window
from partition.errors import UsageError, check_name
from partition.interop.keras_graphs import Config
from partition.ir.nodes import Shape

_SAME_NAME = "elu", "mish", "relu", "relu6", "selu", "sigmoid", "silu", "softplus", "swish", "tanh"
_ACTIVATIONS = {name: name for name in _SAME_NAME} | {"linear": None, "softsign": "soft_sign"}


def translate(kind: str, config: Config, shape: Shape, feature_axis: int) -> Layer:
    """The layer for an input of `shape`, features last. Keras has them on `feature_axis`."""
    if kind not in _TRANSLATIONS:
        raise UsageError(
            f"a {kind} cannot be imported; remove it in Keras, or write the model with partition's "
            f"layers and pass it as model=. These can be: {', '.join(_TRANSLATIONS)}"
        )
    if kind in ("BatchNormalization", "GroupNormalization", "Concatenate"):
        axes = config["axis"] if isinstance(config["axis"], list) else [config["axis"]]
        if [axis % (len(shape) + 1) for axis in axes] != [feature_axis]:
            raise _unsupported("axis", config)
    if kind == "Dense" and feature_axis != len(shape):
        raise UsageError("it mixes the last grid axis; put a Flatten before it in Keras")
    if kind == "Reshape" and feature_axis != len(shape):
        raise UsageError("it reshapes a channels-first grid; use channels_last in Keras")
    return _TRANSLATIONS[kind](config, shape)


def _unsupported(option: str, config: Config) -> UsageError:
    return UsageError(
        f"{option}={config[option]!r} cannot be imported; change it in Keras, or write the model "
        "with partition's layers and pass it as model="
    )


def _only(config: Config, **allowed: Any) -> None:
    for option, value in allowed.items():
        if config.get(option, value) != value:
            raise _unsupported(option, config)


def _leaky(slope: float) -> JaxFunction:
    return JaxFunction("leaky_relu", (("negative_slope", slope),))


def _activation(config: Config) -> Any:
    name = config["activation"]
    if not isinstance(name, str):
        raise UsageError("its activation is a layer or a function; make that a layer of its own")
    if name == "gelu":  # JAX's default is an approximation
        return JaxFunction("gelu", (("approximate", False),))
    if name == "leaky_relu":
        return _leaky(0.2)
    if name == "softmax":
        raise UsageError("a softmax can only end a model, on its last axis")
    check_name("activation", name, [*_ACTIVATIONS, "gelu", "leaky_relu"])
    return _ACTIVATIONS[name]


def activation_of(kind: str, config: Config) -> Any:
    """None if a layer has none, or one that cannot be imported."""
    with suppress(UsageError, KeyError):
        return _rectifier(config) if kind in ("ReLU", "LeakyReLU") else _activation(config)
    return None


def _common(config: Config) -> Config:
    return {"use_bias": config["use_bias"], "activation": _activation(config)}


def _local(config: Config, shape: Shape) -> Layer:
    sizes, strides = config["kernel_size"], config["strides"]
    padding: Any = config["padding"]
    if padding == "same":  # half the window at the low end, whatever the stride
        padding = [
            (k // 2, max((n - 1) // s * s + k - k // 2 - n, 0))
            for n, k, s in zip(shape[:-1], sizes, strides, strict=True)
        ]
    return layers.Local(
        config["filters"], sizes, strides=strides, padding=padding, **_common(config)
    )


def _conv(config: Config, _: Shape) -> Layer:
    _only(config, groups=1)
    sizes, dilation, padding = config["kernel_size"], config["dilation_rate"], config["padding"]
    return layers.Conv(
        config["filters"],
        sizes,
        strides=config["strides"],
        padding=[((sizes[0] - 1) * dilation[0], 0)] if padding == "causal" else padding,
        kernel_dilation=dilation,
        **_common(config),
    )


def _conv_transpose(config: Config, _: Shape) -> Layer:
    _only(config, groups=1)
    sizes, padding, extra = config["kernel_size"], config["padding"], config.get("output_padding")
    if set(config.get("dilation_rate", [1])) != {1}:
        raise _unsupported("dilation_rate", config)
    if extra is not None:  # as padding of the widened input
        totals = [
            (k + k % 2 if padding == "same" else 2 * k) - 2 + more
            for k, more in zip(sizes, np.broadcast_to(extra, len(sizes)).tolist(), strict=True)
        ]
        lows = [min((total + 1) // 2, k - 1) for k, total in zip(sizes, totals, strict=True)]
        padding = [(low, total - low) for low, total in zip(lows, totals, strict=True)]
    return layers.ConvTranspose(
        config["filters"], sizes, strides=config["strides"], padding=padding, **_common(config)
    )


def _upsample(config: Config, _: Shape) -> Layer:
    if (method := config.get("interpolation", "nearest")) not in ("nearest", "bilinear"):
        raise _unsupported("interpolation", config)
    return layers.Upsample(config["size"], method=method.removeprefix("bi"))


def _dense(config: Config, shape: Shape) -> Layer:
    if len(shape) > 1:  # Keras's then mixes each site's features alone
        return layers.Conv(config["units"], 1, **_common(config))
    return layers.Dense(config["units"], **_common(config))


def _max_pool(config: Config, _: Shape) -> Layer:
    return layers.MaxPool(config["pool_size"], strides=config["strides"], padding=config["padding"])


def _average_pool(config: Config, shape: Shape) -> Layer:
    pool = layers.AvgPool(config["pool_size"], strides=config["strides"], padding=config["padding"])
    assert pool.strides is not None
    axes = window(shape, pool.window_shape, pool.strides, 1, pool.padding).axes
    if any(any(axis.pads) for axis in axes):  # Keras does not count the padding
        raise _unsupported("padding", config)
    return pool


def zero_padding(config: Config, shape: Shape) -> list[tuple[int, int]]:
    pads = np.broadcast_to(config["padding"], (len(shape) - 1, 2))
    return [(low, high) for low, high in pads.tolist()]


def _zero_padding(config: Config, shape: Shape) -> Layer:
    return layers.AvgPool(1, padding=zero_padding(config, shape))  # which pads with zeros


def _reshape(config: Config, shape: Shape) -> Layer:
    wanted = config["target_shape"]
    rest = math.prod(shape) // abs(math.prod(wanted))
    return layers.Reshape([rest if size == -1 else size for size in wanted])


def _rectifier(config: Config) -> Any:
    slope = config.get("alpha", config.get("negative_slope"))
    if config.get("max_value") == 6 and not (slope or config.get("threshold")):
        return "relu6"
    _only(config, threshold=0, max_value=None)
    return _leaky(slope) if slope else "relu"


def _dropout(config: Config, _: Shape) -> Layer:
    _only(config, noise_shape=None)
    return layers.Dropout(config["rate"])


def _batch_norm(config: Config, _: Shape) -> Layer:
    _only(config, renorm=False)
    return layers.BatchNorm(momentum=config["momentum"], epsilon=config["epsilon"])


def group_norm(config: Config, shape: Shape) -> layers.GroupNorm:
    groups = shape[-1] if config["groups"] == -1 else config["groups"]
    return layers.GroupNorm(groups, epsilon=config["epsilon"])


_TRANSLATIONS: dict[str, Callable[[Config, Shape], Layer]] = {
    **{f"LocallyConnected{rank}D": _local for rank in (1, 2)},
    **{f"Conv{rank}D": _conv for rank in (1, 2, 3)},
    **{f"Conv{rank}DTranspose": _conv_transpose for rank in (1, 2, 3)},
    **{f"UpSampling{rank}D": _upsample for rank in (1, 2, 3)},
    "Dense": _dense,
    **{f"MaxPooling{rank}D": _max_pool for rank in (1, 2, 3)},
    **{f"AveragePooling{rank}D": _average_pool for rank in (1, 2, 3)},
    **{f"GlobalMaxPooling{rank}D": lambda *_: layers.GlobalPool("max") for rank in (1, 2, 3)},
    **{f"GlobalAveragePooling{rank}D": lambda *_: layers.GlobalPool() for rank in (1, 2, 3)},
    **{f"ZeroPadding{rank}D": _zero_padding for rank in (1, 2, 3)},
    "Reshape": _reshape,
    "Activation": lambda config, _: layers.Activation(_activation(config) or "identity"),
    "ReLU": lambda config, _: layers.Activation(_rectifier(config)),
    "LeakyReLU": lambda config, _: layers.Activation(_rectifier(config)),
    "Dropout": _dropout,
    "BatchNormalization": _batch_norm,
    "GroupNormalization": group_norm,
    "Rescaling": lambda config, _: layers.Rescale(config["scale"], config["offset"]),
    "Flatten": lambda *_: layers.Flatten(),
    "Add": lambda *_: layers.Add(),
    "Multiply": lambda *_: layers.Multiply(vector="features"),
    "Concatenate": lambda *_: layers.Concat(),
}
