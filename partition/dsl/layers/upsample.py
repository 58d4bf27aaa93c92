"""The layer that makes a grid finer."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import numpy as np

from partition.dsl import grids
from partition.dsl.arguments import Sizes
from partition.dsl.calls import Layer
from partition.ir.connectivity import Axis, Window
from partition.ir.nodes import Node
from partition.ir.primitive import Primitive
from partition.primitives import Blend, ReduceWindow


@dataclass(frozen=True)
class Upsample(Layer):
    """`factor` times as many sites along each grid axis, as `jax.image.resize` gives them with the
    `method` "nearest" or "linear"."""

    factor: Sizes
    _: KW_ONLY
    method: Literal["nearest", "linear"] = "nearest"

    def _expand(self, x: Node) -> Primitive:
        factors = grids.per_axis(x.shape, "factor", self.factor)
        axes = [Axis(n, 1, 1, 1, "VALID", repeat=f) for n, f in zip(x.grid, factors, strict=True)]
        if self.method == "nearest":
            return ReduceWindow(x, Window(tuple(axes)), "sum")
        return Blend(x, Window(tuple(map(_with_both_neighbours, axes))), _by_nearness)


def _with_both_neighbours(axis: Axis) -> Axis:
    low = axis.repeat // 2
    return replace(axis, size=2, dilation=axis.repeat, padding=(low, axis.repeat - low))


def _by_nearness(axis: Axis, outputs: np.ndarray) -> np.ndarray:
    """The weights of the two inputs that each output lies between."""
    past_first = (outputs + 0.5) / axis.repeat - 0.5 - (outputs - axis.pads[0]) // axis.repeat
    return np.stack([1 - past_first, past_first], 1)
