"""Each layer in ONNX's operators. A value is [example, site, feature]."""

import math
from dataclasses import dataclass
from functools import reduce, singledispatch
from typing import Any

import jax
import numpy as np

from partition import dsl
from partition.dsl.connectivity import Edges, Flat, Window
from partition.dsl.layers import Reshape, ScanInput, ScanVectors
from partition.dsl.layers.norms import bell
from partition.dsl.nodes import Layer, LayerNode, Node
from partition.to_onnx.builder import Builder
from partition.to_onnx.functions import NoOperatorError, of_rows


@dataclass(frozen=True)
class Context:
    b: Builder
    node: LayerNode
    sources: list[Node]
    weights: dict[str, np.ndarray]

    @property
    def window(self) -> Window:
        assert isinstance(self.node.connectivity, Window)
        return self.node.connectivity

    @property
    def edges(self) -> Edges:
        assert self.node.edges
        return self.node.edges

    def weight(self, name: str) -> np.ndarray:
        """As [1, site or 1, feature]."""
        return self.weights[name].reshape(1, -1, self.node.features)

    def activate(self, activation: Any, y: str) -> str:
        if activation is None:
            return y
        if activation == "relu":
            return self.b("Relu", y)
        function = getattr(jax.nn, activation) if isinstance(activation, str) else activation
        return of_rows(self.b, function, [y], [self.node.features])

    def finish(self, layer: Any, y: str) -> str:
        y = self.b("Add", y, self.weight("bias")) if layer.use_bias else y
        return self.activate(layer.activation, y)

    def patches(self, x: str, window: Window, fill: float = 0.0) -> str:
        """[example, site, tap, feature]. The padding's -1 finds a last site that holds `fill`."""
        padded = self.b("Pad", x, [0, 0, 0, 0, 1, 0], fill)
        return self.b("Gather", padded, _taps(window), axis=1)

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
        start = np.where((self.edges.degrees > 0) & (how == "max"), -np.inf, 0)
        return self.collect(e, self.edges.rows(), start, how)


def _taps(window: Window) -> np.ndarray:
    return window.taps(np.arange(math.prod(window.grid))).astype(np.int32)


@singledispatch
def convert(layer: Layer, c: Context, *inputs: str) -> str:
    raise NoOperatorError(f"it is a {type(layer).__name__}")


@convert.register
def _local(layer: dsl.Local, c: Context, x: str) -> str:
    kernel = c.weights["kernel"].reshape(c.node.sites, -1, layer.features)
    return c.finish(
        layer, c.times_each(c.b.reshape(c.patches(x, c.window), *kernel.shape[:2]), kernel)
    )


@convert.register
def _conv(layer: dsl.Conv, c: Context, x: str) -> str:
    b, axes, kernel = c.b, c.window.axes, c.weights["kernel"]
    if any(axis.wraps for axis in axes):
        matrix = kernel.reshape(-1, layer.features)
        patches = b.reshape(c.patches(x, c.window), c.node.sites, len(matrix))
        return c.finish(layer, b("MatMul", patches, matrix))
    x = b.reshape(b("Transpose", x, perm=[0, 2, 1]), 0, *(axis.inputs for axis in axes))
    y = b(
        "Conv",
        x,
        np.moveaxis(kernel, (-1, -2), (0, 1)),
        strides=[axis.stride for axis in axes],
        dilations=[axis.dilation for axis in axes],
        pads=[axis.pads[side] for side in range(2) for axis in axes],
    )
    return c.finish(layer, b("Transpose", b.reshape(y, 0, c.node.sites), perm=[0, 2, 1]))


@convert.register
def _transposed(layer: dsl.LocalTranspose, c: Context, x: str) -> str:
    b, source, taps = c.b, c.sources[0], _taps(c.window).ravel()
    kernel = c.weights["kernel"].reshape(source.sites, -1, source.features)
    shares = b("Transpose", b("MatMul", kernel, b("Transpose", x, perm=[1, 2, 0])), perm=[2, 0, 1])
    shares, sites = b.reshape(shares, len(taps), c.node.features), c.node.sites
    sums = c.collect(shares, taps % (sites + 1), np.zeros(sites + 1))  # the last takes the padding
    return c.finish(layer, b("Slice", sums, [0], [sites], [1]))


@convert.register
def _sparse(layer: dsl.Sparse, c: Context, x: str) -> str:
    read = c.b("Gather", x, c.edges.columns, axis=1)
    return c.finish(layer, c.at_targets(c.times_each(read, c.weights["kernel"])))


@convert.register
def _dense(layer: dsl.Dense | dsl.Linear, c: Context, x: str) -> str:
    b, kernel = c.b, c.weights["kernel"]
    if c.node.wiring.linear:
        return c.finish(layer, b("MatMul", x, kernel))
    return c.finish(layer, b.reshape(b("MatMul", b.reshape(x, len(kernel)), kernel), 0, 1))


@convert.register
def _max_pool(layer: dsl.MaxPool, c: Context, x: str) -> str:
    return c.b("ReduceMax", c.patches(x, c.window, -np.inf), [2], keepdims=0)


@convert.register
def _avg_pool(layer: dsl.AvgPool, c: Context, x: str) -> str:
    return c.b("ReduceMean", c.patches(x, c.window), [2], keepdims=0)


@convert.register
def _l2_pool(layer: dsl.L2Pool, c: Context, x: str) -> str:
    squares = c.b("ReduceSumSquare", c.patches(x, c.window), [2], keepdims=0)
    return c.b("Sqrt", c.b("Add", squares, layer.epsilon))


@convert.register
def _norm(layer: dsl.LayerNorm | dsl.BatchNorm, c: Context, x: str) -> str:
    b, axes = c.b, [1, 2] if c.node.wiring.moments else [2]
    running = isinstance(layer, dsl.BatchNorm)
    centred = b("Sub", x, c.weight("mean") if running else b("ReduceMean", x, axes))
    variance = c.weight("var") if running else b("ReduceMean", b("Mul", centred, centred), axes)
    y = b("Div", centred, b("Sqrt", b("Add", variance, layer.epsilon)))
    return b("Add", b("Mul", y, c.weight("scale")), c.weight("bias"))


@convert.register
def _local_contrast_norm(layer: dsl.LocalContrastNorm, c: Context, x: str) -> str:
    b, window = c.b, c.node.wiring.surround
    assert window is not None
    on_grid = (_taps(window) >= 0) @ bell(window)

    def smooth(values: str) -> str:
        patches = b.reshape(c.patches(b("ReduceMean", values, [2]), window), 0, 0)
        return b("Div", b("MatMul", patches, bell(window)[:, None]), on_grid[:, None])

    centred = b("Sub", x, smooth(x))
    variance = b("Max", smooth(b("Mul", centred, centred)), layer.threshold**2)
    return b("Div", centred, b("Sqrt", variance))


@convert.register
def _rescale(layer: dsl.Rescale, c: Context, x: str) -> str:
    return c.b("Add", c.b("Mul", x, layer.scale), layer.offset)


@convert.register
def _activation(layer: dsl.Activation, c: Context, x: str) -> str:
    return c.activate(layer.activation, x)


@convert.register
def _unchanged(layer: dsl.Dropout | ScanInput, c: Context, x: str) -> str:
    return x


@convert.register
def _combine(layer: dsl.Add | dsl.Multiply, c: Context, *inputs: str) -> str:
    return reduce(lambda x, y: c.b("Add" if c.node.wiring.adds else "Mul", x, y), inputs)


@convert.register
def _map(layer: dsl.Map, c: Context, *inputs: str) -> str:
    return of_rows(c.b, layer.function, inputs, [x.features for x in c.sources])


@convert.register
def _join(layer: dsl.Concat | dsl.Flatten | Reshape | ScanVectors, c: Context, *inputs: str) -> str:
    if not isinstance(c.node.connectivity, Flat):
        return c.b("Concat", *inputs, axis=2)
    joined = c.b("Concat", *(c.b("Flatten", x) for x in inputs), axis=1)
    return c.b.reshape(joined, c.node.sites, c.node.features)


@convert.register
def _constant(layer: dsl.Constant, c: Context) -> str:
    return c.b.constant(layer.array.array.reshape(1, c.node.sites, -1).astype(np.float32))


@convert.register
def _parameter(layer: dsl.Parameter, c: Context) -> str:
    value = c.weight("value")
    return c.b("Gather", value, layer.groups.array, axis=1) if layer.groups else c.b.constant(value)


@convert.register
def _propagate(layer: dsl.Propagate, c: Context, x: str, w: str | None = None) -> str:
    b, count, features = c.b, len(c.edges.columns), c.node.features
    read = b("Gather", x, c.edges.columns, axis=1)
    if w is None:
        return c.at_targets(b("Mul", read, layer.matrix.values.array[None, :, None]))
    heads = c.sources[1].features
    scaled = b("Mul", b.reshape(read, count, heads, features // heads), b("Unsqueeze", w, [3]))
    return c.at_targets(b.reshape(scaled, count, features))


@convert.register
def _gather(layer: dsl.Gather, c: Context, x: str) -> str:
    return c.b("Gather", x, c.edges.columns if layer.end == "source" else c.edges.rows(), axis=1)


@convert.register
def _aggregate(layer: dsl.Aggregate, c: Context, e: str) -> str:
    y = c.at_targets(e, "max" if layer.reduce == "max" else "add")
    counts = np.maximum(c.edges.degrees, 1.0)[None, :, None]
    return c.b("Div", y, counts) if layer.reduce == "mean" else y


@convert.register
def _edge_softmax(layer: dsl.EdgeSoftmax, c: Context, e: str) -> str:
    b, targets = c.b, c.edges.rows()
    e = b("Exp", b("Sub", e, b("Gather", c.at_targets(e, "max"), targets, axis=1)))
    return b("Div", e, b("Gather", c.at_targets(e), targets, axis=1))
