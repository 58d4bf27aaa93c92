"""Normalisations. Their statistics never depend on how the layer is split."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import reduce

import numpy as np

from partition.dsl import arguments
from partition.dsl.arguments import Sizes
from partition.dsl.connectivity import SameSite, Window
from partition.dsl.nodes import Layer, Node, Wiring
from partition.dsl.weights import Weight
from partition.errors import check_name


def _for_features(x: Node, per_site: bool, **starts: float) -> dict[str, Weight]:
    # Each element of a plain vector is a site, and also what users call a feature.
    vector = len(x.shape) == 1
    shape, per = () if vector else (x.features,), "site" if per_site or vector else "layer"
    return {name: Weight(shape, per=per, init=start) for name, start in starts.items()}


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Layer):
    """Normalises each example over all sites and features (Ba et al. 2016).

        y = (x − mean) / √(variance + epsilon) × scale + bias

    With `over="features"`, each row is normalised by itself. There is a scale and a bias for each
    feature, or with `per_site` for each site and feature.
    """

    per_site: bool = False
    epsilon: float = 1e-6
    over: str = "all"

    def __post_init__(self) -> None:
        self._check(per_site=arguments.flag, epsilon=arguments.not_negative)
        check_name(f"{self._place}: over", self.over, ("all", "features"))

    def _wire(self, x: Node) -> Wiring:
        weights = _for_features(x, self.per_site, scale=1, bias=0)
        if self.over == "features" and len(x.shape) > 1:
            return Wiring(x.shape, (SameSite(),), weights)
        return Wiring(x.shape, (SameSite(),), weights, moments="example", keeps="sums")


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Layer):
    """Normalises each feature over the batch and all sites (Ioffe and Szegedy 2015).

        y = (x − mean) / √(var + epsilon) × scale + bias

    With `per_site`, each site and feature is normalised over the batch alone. In training mode the
    statistics are the batch's, and `running = momentum × running + (1 − momentum) × batch's`.
    Inference uses the running ones.
    """

    per_site: bool = False
    momentum: float = 0.99
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        self._check(
            per_site=arguments.flag, momentum=arguments.fraction, epsilon=arguments.not_negative
        )

    def _wire(self, x: Node) -> Wiring:
        weights = _for_features(x, self.per_site, scale=1, bias=0, mean=0, var=1)
        wiring = Wiring(x.shape, (SameSite(),), weights, running=("mean", "var"), keeps="sums")
        return replace(wiring, moments="feature") if weights["mean"].per == "layer" else wiring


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
    threshold: float = 0.01

    def __post_init__(self) -> None:
        self._check(window_shape=arguments.sizes, threshold=arguments.not_negative)

    def _wire(self, x: Node) -> Wiring:
        window = arguments.window(x.shape, self.window_shape, 1, 1, "SAME")
        return Wiring(x.shape, (SameSite(),), surround=window, keeps="sums")


def bell(window: Window) -> np.ndarray:
    """That Gaussian at each tap, before it is scaled."""
    axes = [np.exp(-8 * ((np.arange(n) - (n - 1) / 2) / n) ** 2) for n in window.shape]
    return reduce(np.multiply.outer, axes).ravel()
