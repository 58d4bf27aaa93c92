"""A Keras model's saved description, as one of our models."""

import logging
import math
from dataclasses import replace
from typing import Any

import numpy as np

from partition import dsl
from partition.dsl.calls import Layer, Symbol, expansion
from partition.errors import UsageError, prefixed
from partition.interop.keras_graphs import KerasLayer, flattened
from partition.interop.keras_layers import Config, translate
from partition.ir.nodes import Node

_KEEP_ORDER = dsl.Activation, dsl.Dropout, dsl.Flatten, dsl.Rescale


class Translation:
    """`model` has its features last, whichever order Keras's had.

    Keras flattens a channels-first grid in another order than we do. For each dense layer that
    reads such a vector, `rows` says which of its kernel's rows is for each of our values.
    """

    def __init__(self, description: Config) -> None:
        layers, inputs, outputs = flattened(description)
        self.channels_first = _is_channels_first(layers)
        self.rows: dict[str, np.ndarray] = {}
        self._orders: dict[str, np.ndarray] = {}  # the same, for the vectors themselves
        self._values: dict[str, Symbol] = {}
        self._nodes: dict[str, Node] = {}
        read = {name for layer in layers for name in layer.sources}
        for kind, config, sources, _ in layers:
            name = config["name"]
            with prefixed(f"layer {name!r}"):
                if kind == "InputLayer":
                    self._add_input(name, config)
                else:
                    self._add_layer(name, kind, config, sources, ends=name not in read)
        if reordered := self._orders.keys() & outputs:
            raise UsageError(
                f"the output {min(reordered)!r} is a flattened channels-first grid; end the model "
                "before its Flatten, or with a Dense"
            )
        ends = {name: self._values[name] for name in outputs}
        starts: list[Any] = [self._values[name] for name in inputs]
        self.model = dsl.Model(starts, ends if len(ends) > 1 else ends[outputs[0]])

    def _add_input(self, name: str, config: Config) -> None:
        shape = tuple((config.get("batch_input_shape") or config["batch_shape"])[1:])
        if None in shape:
            raise UsageError(f"its shape is {shape}; save the model with a fixed input shape")
        shape = (*shape[1:], shape[0]) if self.channels_first else shape
        self._values[name], self._nodes[name] = dsl.Input(shape, name), Node(name, shape)

    def _add_layer(
        self, name: str, kind: str, config: Config, sources: list[str], ends: bool
    ) -> None:
        shape = self._nodes[sources[0]].shape
        moved = self.channels_first and len(shape) > 1
        if kind == "Softmax" and config["axis"] in (-1, len(shape)):
            kind, config = "Activation", {"activation": "softmax"}
        if config.get("activation") == "softmax" and ends and not moved:
            config = config | {"activation": "linear"}
            logging.getLogger("partition").warning(
                "Keras's layer %r ends in a softmax, which is left out: the model gives logits.",
                name,
            )
        layer = translate(kind, config, shape, 1 if moved else len(shape))
        if kind.startswith("Global"):
            vector = self._add(f"{name}/vector", layer, sources)
            layer, sources = dsl.Reshape((*[1] * len(shape[:-1]), shape[-1])), [vector]
            if not config.get("keepdims"):
                layer, sources = dsl.Flatten(), [self._add(f"{name}/pool", layer, sources)]
            self._add(name, layer, sources)
            return
        merges = kind in ("Add", "Multiply")
        self._add(name, layer, self._broadcast(name, sources) if merges else sources)
        if kind == "Reshape" and self.channels_first and len(self._nodes[name].shape) > 1:
            raise UsageError("it makes a channels-first grid; use channels_last in Keras")

        if isinstance(layer, dsl.Flatten) and moved and config["data_format"] != "channels_first":
            positions = np.arange(np.prod(shape)).reshape(shape[-1], -1)
            self._orders[name] = positions.T.ravel()
        elif self._orders.keys() & sources:
            if not isinstance(layer, (dsl.Dense, *_KEEP_ORDER)):
                raise UsageError(
                    "it reads a flattened channels-first grid, which only a Dense can; write the "
                    "model with partition's layers, and reorder that layer's weights yourself"
                )
            orders = self.rows if isinstance(layer, dsl.Dense) else self._orders
            orders[name] = self._orders[sources[0]]

    def _broadcast(self, name: str, sources: list[str]) -> list[str]:
        """Keras repeats a value of one site for all sites, as we do a vector."""
        shapes, found = [self._nodes[x].shape for x in sources], []
        grid = max((shape[:-1] for shape in shapes), key=lambda grid: (len(grid), math.prod(grid)))
        for i, (x, (*own, _)) in enumerate(zip(sources, shapes, strict=True)):
            if self.channels_first and len(own) < len(grid):
                raise UsageError(
                    f"it repeats {x!r} along the features of a channels-first grid; use "
                    "channels_last in Keras"
                )
            if tuple(own) != grid and math.prod(own) == 1:
                x = self._add(f"{name}/vector_{i}", dsl.Flatten(), [x]) if own else x
            found.append(x)
        return found

    def _add(self, name: str, layer: Layer, sources: list[str]) -> str:
        self._values[name] = replace(layer, name=name)(*(self._values[x] for x in sources))
        self._nodes[name] = Node(name, expansion(layer, *(self._nodes[x] for x in sources)).shape)
        return name


def _is_channels_first(layers: list[KerasLayer]) -> bool:
    # A Flatten's default leaves any order as it is, and so says nothing.
    by_order = {
        config["data_format"]: config["name"]
        for kind, config, *_ in layers
        if config.get("data_format") not in (None, "channels_last" if kind == "Flatten" else None)
    }
    if len(by_order) > 1:
        raise UsageError(f"its layers mix two orders, {by_order}; use one data_format in Keras")
    return "channels_first" in by_order
