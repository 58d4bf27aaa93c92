"""Reads Keras's files, with h5py alone."""

import json
import re
import zipfile
from contextlib import ExitStack
from typing import Any

import numpy as np

from partition.dsl import Conv, ConvTranspose, Model
from partition.dsl.inputs import Weights, check_weights
from partition.errors import UsageError, check_name, prefixed
from partition.formats import PathLike, local_path, open_hdf5, parse_json, reading
from partition.interop.keras_checks import as_in_keras, check_activation, check_defaults
from partition.interop.keras_graphs import KerasLayer, described_layers
from partition.interop.keras_models import Translation
from partition.interop.keras_stores import by_name, by_position
from partition.interop.keras_weights import convert
from partition.ir.connectivity import Window

_RESAVE = "save it in Keras with model.save('model.keras')"
_CONFIG, _WEIGHTS = "config.json", "model.weights.h5"


def from_keras(path: PathLike, *, model: Model | None = None) -> tuple[Model, Weights]:
    """The model in a Keras `.keras` or `.h5` file, and its weights. Layers keep their names.

    The model has its features last, whatever Keras's `data_format` was, and a final softmax is left
    out. Layers with `trainable=False` are in `model.frozen`. For a file from `save_weights`, or
    with layers that cannot be imported, write the `model` yourself: each of its layers gets the
    weights of Keras's layer of the same name.
    """
    import h5py

    path = local_path(path)
    if not isinstance(model, Model | None):
        raise UsageError(f"from_keras: model is a {type(model).__name__}; give a pt.Model")
    with reading(path, "a Keras file"), ExitStack() as stack:
        if path.is_dir() or (zipfile.is_zipfile(path) and not h5py.is_hdf5(path)):
            root = (
                path if path.is_dir() else zipfile.Path(stack.enter_context(zipfile.ZipFile(path)))
            )
            if not ((root / _CONFIG).exists() and (root / _WEIGHTS).exists()):
                raise UsageError(f"{path} is in another of Keras's formats; {_RESAVE}")
            file = stack.enter_context(h5py.File(stack.enter_context((root / _WEIGHTS).open("rb"))))
            description = (root / _CONFIG).read_bytes()
        else:
            file = stack.enter_context(open_hdf5(path))
            description = file.attrs.get("model_config", "null")
        with prefixed(path):
            return _read(file.get("model_weights", file), parse_json(description), model)


def _read(stored: Any, description: Any, model: Model | None) -> tuple[Model, Weights]:
    named = any(name.startswith("layer_names") for name in stored.attrs)
    if not (named or "vars" in stored):
        raise UsageError(f"it lists no layers, as Keras's files do; {_RESAVE}")
    rows: dict[str, np.ndarray] = {}
    channels_first, given = False, model is not None
    if model is None:
        if description is None:
            raise UsageError(f"it holds weights and no model; pass model=, or {_RESAVE}")
        translation = Translation(description)
        model, rows = translation.model, translation.rows
        channels_first = translation.channels_first
    elif '"data_format": "channels_first"' in json.dumps(description):
        raise UsageError("its layers are channels_first, which model= cannot take; leave that out")
    if stored.attrs.get("backend") in ("theano", b"theano"):
        _check_theano(model)
    layers, weights = described_layers(description), {}
    if not given:
        _check_resizing(layers, stored.attrs.get("keras_version", "3"))
    for node in model.dataflow.layers:
        if layers and node.weights:
            check_name("the file's layers", node.name, layers)
        with prefixed(f"layer {node.name!r}"):
            if given:
                check_activation(layers, node)
            if not node.weights:
                continue
            if not layers:
                check_defaults(node)
            elif given:
                node = as_in_keras(layers, node, model.dataflow.sources(node)[0])
            arrays = (
                by_name(stored, layers, node) if named else by_position(stored, layers, model, node)
            )
            weights[node.name] = convert(node, arrays, channels_first)
    check_weights("its weights", model.dataflow, weights)
    for name, order in rows.items():
        weights[name]["kernel"] = weights[name]["kernel"][order]
    frozen = [x for x in weights if layers and layers[x].config.get("trainable") is False]
    return (model.with_frozen([*model.frozen, *frozen]) if frozen else model), weights


def _check_resizing(layers: dict[str, KerasLayer], version: str | bytes) -> None:
    version = version.decode() if isinstance(version, bytes) else version
    for name, layer in layers.items():
        if layer.config.get("interpolation") == "bilinear" and re.match(r"2\.[0-3]\.", version):
            raise UsageError(
                f"it was saved by Keras {version}, whose bilinear resizing in layer {name!r} "
                "depends on its back end; if it ran on TensorFlow 2, load and save it in tf-keras"
            )


def _check_theano(model: Model) -> None:
    for node in model.dataflow.layers:
        if isinstance(window := node.connectivity, Window) and window.size > 1:
            pads = not node.weights and any(any(axis.pads) for axis in window.axes)
            if pads or isinstance(node.layer, Conv | ConvTranspose):
                raise UsageError(
                    f"it was saved on Theano, which flips a convolution's kernel and pads a pool "
                    f"in its own way, so layer {node.name!r} would differ; load and save it in "
                    "Keras 2.2 on TensorFlow, which converts the kernels"
                )
