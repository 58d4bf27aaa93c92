"""Normalisations. Their statistics never depend on how the layer is split."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from partition.dsl import grids
from partition.dsl.arguments import Flag, Fraction, NotNegative, Sizes
from partition.dsl.calls import Layer
from partition.ir.connectivity import Axis
from partition.ir.nodes import Node, Param
from partition.ir.primitive import Primitive
from partition.primitives import Blend, RowNorm, Rows, Running, Total
from partition.primitives.deferred import jnp, lax


def scale_and_bias(x: Node, per_site: bool = False) -> dict[str, Param]:
    # Each element of a plain vector is a site, and also what users call a feature.
    shape, per = x.shape[len(x.grid) :], "site" if per_site or x.is_vector else "layer"
    return {"scale": Param(shape, per, 1.0), "bias": Param(shape, per, 0.0)}


def _like(x: Any, statistic: Any) -> Any:
    """For one example, so that its gradient sums over that axis too. XLA for CPUs is otherwise four
    times as slow on it."""
    alone = statistic.shape == (1, x.shape[1], 1) and x.shape[2] == 1
    return lax.broadcast_in_dim(statistic.ravel(), x.shape, [1]) if alone else statistic


def normalised(x: Node, epsilon: float, params: dict[str, Param], mean_of: Any) -> Primitive:
    """(x − mean) / √(variance + epsilon) × scale + bias

    `mean_of(value, name)` gives a `Total`. There are two passes, which a large mean survives.
    """
    mean = mean_of(x, "mean")
    vectors = () if mean.per_site else (1, 2)

    def spread(statistic: Any) -> Any:
        """From groups to their features."""
        each = x.features // statistic.shape[1]
        return statistic if 1 in (each, statistic.shape[1]) else jnp.repeat(statistic, each, 1)

    def centred(x: Any, mean: Any) -> Any:
        return x - _like(x, spread(mean))

    def rescale(x: Any, mean: Any, variance: Any, scale: Any, bias: Any) -> Any:
        # This zero carries the mean's derivatives, which then need no sums over x of their own.
        change = mean - lax.stop_gradient(mean)
        factor = spread(lax.rsqrt(variance + epsilon)) * scale
        shift = bias - spread(change) * factor
        return centred(x, lax.stop_gradient(mean)) * _like(x, factor) + _like(x, shift)

    # The squares keep the mean's derivative, which cancels its rounding in the gradient.
    squares = Rows(lambda *x: centred(*x) ** 2, x, mean, vectors=vectors[:1], finite=True)
    options: Any = {"params": params, "vectors": vectors, "finite": bool(vectors), "keeps": "sums"}
    return Rows(rescale, x, mean, mean_of(squares, "var"), **options)


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Layer):
    """Normalises each example over all sites and features (Ba et al. 2016).

        y = (x − mean) / √(variance + epsilon) × scale + bias

    With `over="features"`, each row is normalised by itself. There is a scale and a bias for each
    feature, or with `per_site` for each site and feature.
    """

    per_site: Flag = False
    epsilon: NotNegative = 1e-6
    over: Literal["all", "features"] = "all"

    def _expand(self, x: Node) -> Primitive:
        params = scale_and_bias(x, self.per_site)
        if self.over == "features" and not x.is_vector:
            return RowNorm(x, self.epsilon, params)
        return normalised(x, self.epsilon, params, lambda y, _: Total(y, groups=1))


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Layer):
    """Normalises each feature over the batch and all sites (Ioffe and Szegedy 2015).

        y = (x − mean) / √(var + epsilon) × scale + bias

    With `per_site`, each site and feature is normalised over the batch alone. In training mode the
    statistics are the batch's, and `running = momentum × running + (1 − momentum) × batch's`.
    Inference uses the running ones.
    """

    per_site: Flag = False
    momentum: Fraction = 0.99
    epsilon: NotNegative = 1e-5

    def _expand(self, x: Node) -> Primitive:
        def mean_of(y: Node, name: str) -> Total:
            running = Running(name, float(name == "var"), self.momentum)
            return Total(y, running=running, per_site=self.per_site or x.is_vector)

        return normalised(x, self.epsilon, scale_and_bias(x, self.per_site), mean_of)


@dataclass(frozen=True)
class LocalContrastNorm(Layer):
    """Subtracts a local mean, and divides by a local deviation (Jarrett et al. 2009).

        v = x − G * mean over features of x
        y = v / max(threshold, √(G * mean over features of v²))

    G is a Gaussian window, whose deviation is a quarter of its size. It is scaled to sum to one
    over the sites that are on the grid, and the output keeps the input's shape.
    """

    window_shape: Sizes
    _: KW_ONLY
    threshold: NotNegative = 0.01

    def _expand(self, x: Node) -> Primitive:
        window = grids.window(x.shape, self.window_shape, 1, 1, "SAME")

        def local_mean(values: Any, *operands: Node) -> Blend:
            """Features are averaged first, so that a site of the halo is one value."""
            each = Rows(
                lambda *x: values(*x).mean(1, keepdims=True),
                *operands,
                shape=(*x.grid, 1),
                finite=True,
            )
            return Blend(each, window, _gaussian)

        def divide(x: Any, mean: Any, variance: Any) -> Any:
            return (x - mean) * lax.rsqrt(jnp.maximum(variance, self.threshold**2))

        mean = local_mean(lambda x: x, x)
        variance = local_mean(lambda x, mean: (x - mean) ** 2, x, mean)
        return Rows(divide, x, mean, variance, finite=self.threshold >= 1e-6, keeps="sums")


def _gaussian(axis: Axis, outputs: np.ndarray) -> np.ndarray:
    return np.exp(-8 * ((np.arange(axis.size) - (axis.size - 1) / 2) / axis.size) ** 2)
