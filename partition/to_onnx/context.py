"""What a primitive is given to write itself in ONNX. A value is `[example, site, feature]`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import numpy as np

from partition.ir.connectivity import Window
from partition.ir.primitive import Primitive
from partition.to_onnx.builder import Builder
from partition.to_onnx.functions import NoOperatorError, of_rows


@dataclass(frozen=True)
class OnnxContext:
    b: Builder
    node: Primitive
    weights: dict[str, np.ndarray]

    def refuse(self, reason: str) -> NoReturn:
        raise NoOperatorError(reason)

    def weight(self, name: str) -> np.ndarray:
        """As [1, site or 1, feature]."""
        return self.weights[name].reshape(1, -1, self.node.features)

    def rows(self, function: Any, inputs: Sequence[str], features: Sequence[int]) -> str:
        """A JAX function of one row of each input."""
        return of_rows(self.b, function, inputs, features)

    def activate(self, activation: Any, y: str) -> str:
        if activation is None:
            return y
        if activation == "relu":
            return self.b("Relu", y)
        function = getattr(jax.nn, activation) if isinstance(activation, str) else activation
        return self.rows(function, [y], [self.node.features])

    def taps(self, window: Window) -> np.ndarray:
        return window.taps(np.arange(math.prod(window.grid))).astype(np.int32)

    def patches(self, x: str, window: Window, fill: float = 0.0) -> str:
        """[example, site, tap, feature]. The padding's -1 finds a last site that holds `fill`."""
        padded = self.b("Pad", x, [0, 0, 0, 0, 1, 0], fill)
        return self.b("Gather", padded, self.taps(window), axis=1)

    def convolve(self, operator: str, x: str, kernel: np.ndarray, window: Window) -> str:
        """ONNX's convolutions take the features before the grid."""
        b, axes = self.b, window.axes
        y = b(
            operator,
            b.reshape(b("Transpose", x, perm=[0, 2, 1]), 0, *self.node.source.grid),
            kernel,
            strides=[axis.stride for axis in axes],
            dilations=[axis.dilation for axis in axes],
            pads=[axis.pads[side] for side in range(2) for axis in axes],
        )
        return b("Transpose", b.reshape(y, 0, self.node.sites), perm=[0, 2, 1])

    def times_each(self, x: str, matrices: np.ndarray) -> str:
        """Each row by a matrix of its own."""
        b = self.b
        y = b("MatMul", b("Transpose", x, perm=[1, 0, 2]), matrices)
        return b("Transpose", y, perm=[1, 0, 2])

    def collect(self, e: str, targets: np.ndarray, start: np.ndarray, how: str = "add") -> str:
        """Reduces the rows of e into their `targets`, each of which has a `start`."""
        b = self.b
        index = b("Expand", targets.astype(np.int32)[None, :, None], b("Shape", e))
        data = b.spread(start[None, :, None], e, 1, self.node.features)
        return b("ScatterElements", data, index, e, axis=1, reduction=how) if len(targets) else data

    def at_targets(self, e: str, how: str = "add") -> str:
        """Reduces a value on the connections of the primitive's graph."""
        edges = self.node.edges
        assert edges
        start = np.where((edges.degrees > 0) & (how == "max"), -np.inf, 0)
        return self.collect(e, edges.rows(), start, how)
