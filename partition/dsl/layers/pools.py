"""Layers that sum up each feature over a window."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from partition.dsl import grids
from partition.dsl.arguments import NotNegative, OptionalSizes, Paddings, Sizes
from partition.dsl.calls import Layer
from partition.errors import UsageError
from partition.ir.connectivity import Window
from partition.ir.nodes import Node
from partition.ir.primitive import Primitive
from partition.primitives import ReduceWindow, Rows
from partition.primitives.deferred import jnp


@dataclass(frozen=True)
class _Pool(Layer):
    window_shape: Sizes
    _: KW_ONLY
    strides: OptionalSizes = None
    padding: Paddings = "VALID"

    _how: ClassVar[str]

    def __post_init__(self) -> None:
        if self.strides is None:
            object.__setattr__(self, "strides", self.window_shape)
        super().__post_init__()

    def _expand(self, x: Node) -> Primitive:
        return ReduceWindow(x, self._window(x), self._how)

    def _window(self, x: Node) -> Window:
        assert self.strides is not None
        return grids.window(x.shape, self.window_shape, self.strides, 1, self.padding)


@dataclass(frozen=True)
class MaxPool(_Pool):
    """Each feature's largest value in a window. `strides` defaults to the window's shape.

    Padding never wins. Of equal values, the first in the window gets the gradient.
    """

    _how = "max"

    def _window(self, x: Node) -> Window:
        window = super()._window(x)
        for a, axis in enumerate(window.axes):
            low = axis.pads[0]
            if low >= axis.size or (axis.outputs - 1) * axis.stride - low >= axis.inputs:
                raise UsageError(
                    f"with padding {axis.pads} along axis {a}, a window of {axis.size} holds only "
                    "padding and has no maximum; pad by less than the window"
                )
        return window


@dataclass(frozen=True)
class AvgPool(_Pool):
    """Each feature's mean in a window. `strides` defaults to the window's shape.

    Padding counts as zeros, as in Flax.
    """

    _how = "mean"


@dataclass(frozen=True)
class L2Pool(_Pool):
    """Each feature's `√(epsilon + Σx²)` over a window. `strides` defaults to the window's shape."""

    _: KW_ONLY
    epsilon: NotNegative = 1e-6

    _how = "squares"

    def _expand(self, x: Node) -> Primitive:
        return Rows(lambda x: jnp.sqrt(self.epsilon + x), super()._expand(x), keeps="result alone")
