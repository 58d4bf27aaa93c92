"""The layers that the benchmarks time."""

from typing import NamedTuple

import numpy as np
from flax import nnx

import partition as pt
from partition.benchmark.limits import StepWork


class Shape(NamedTuple):
    batch: int
    input: tuple[int, ...]
    features: int
    window: int
    stride: int = 1


SHAPES = {
    "deepface": Shape(64, (63, 63, 16), 16, 9),
    "cifar": Shape(128, (8, 8, 64), 64, 3),
    "le": Shape(32, (96, 96, 3), 8, 18),
    "small": Shape(128, (28, 28, 8), 16, 5),
    "genome": Shape(64, (100_000, 4), 4, 16, 16),
}
# Layers of All-TNN and of DistBelief's image model, on smaller grids where PyTorch needs that.
OTHER_SHAPES = {
    "tnn_1": Shape(50, (150, 150, 3), 64, 7, 3),
    "tnn_2": Shape(24, (24, 24, 64), 81, 3),
    "image_1": Shape(24, (60, 60, 3), 36, 10),
    "image_2": Shape(50, (24, 24, 36), 36, 10),
    "odd": Shape(50, (28, 28, 7), 13, 5),
    "serving": Shape(1, (40, 40, 16), 16, 9),
}


def network(shape: Shape, kernel: str = "auto", dtype: str = "float32") -> pt.Network:
    layer = pt.Local(shape.features, shape.window, strides=shape.stride, padding="VALID", name="a")
    plan = pt.plan(pt.sequential(shape.input, layer), 1, shape.batch, dtype=dtype)
    return pt.Network(plan, rngs=nnx.Rngs(0), kernel=kernel)


def operands(shape: Shape, net: pt.Network) -> list[np.ndarray]:
    """x, the kernel, the bias and a cotangent."""
    weights, rng = net.get_weights()["a"], np.random.default_rng(0)
    x = rng.standard_normal((shape.batch, *shape.input), np.float32)
    dy = rng.standard_normal((shape.batch, *weights["bias"].shape), np.float32)
    return [x, weights["kernel"], weights["bias"], dy]


def work(arrays: list[np.ndarray]) -> StepWork:
    """Each of the three products reads two of these arrays, and writes the third."""
    x, kernel, _, dy = arrays
    return StepWork(6 * kernel.size * len(x), 3 * (x.nbytes + dy.nbytes + kernel.nbytes))
