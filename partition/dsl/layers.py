"""The layers. Each declares its connectivity, its output and its weights, and nothing more."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from partition.dsl import arguments
from partition.dsl.arguments import Activation, Paddings, Sizes
from partition.dsl.connectivity import Everything, SameSite, Window
from partition.dsl.graph import Layer, Shape, Wiring
from partition.errors import UsageError, whole_number


def _weights(kernel: Shape, bias: Shape, use_bias: bool) -> dict[str, Shape]:
    return {"kernel": kernel, "bias": bias} if use_bias else {"kernel": kernel}


@dataclass(frozen=True)
class Local(Layer):
    """A locally connected layer: a convolution in which every site has weights of its own.

        y[s, f] = activation(bias[s, f] + Σ over taps t and c of kernel[s, t, c, f] x[s + t, c])

    The arguments mean what they do in Flax's `ConvLocal`, except that an integer `kernel_size`
    holds for every grid axis. `kernel_init(key, shape, dtype)` is called for each site, with the
    shape `(*kernel_size, in, out)`. By default a site's weights are normal, with a variance of one
    over the number of values that it reads.
    """

    features: int
    kernel_size: Sizes
    _: KW_ONLY
    strides: Sizes = 1
    padding: Paddings = "SAME"
    kernel_dilation: Sizes = 1
    use_bias: bool = True
    activation: Activation = None
    kernel_init: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        self._check(
            features=whole_number,
            kernel_size=arguments.sizes,
            strides=arguments.sizes,
            padding=arguments.padding,
            kernel_dilation=arguments.sizes,
            use_bias=arguments.flag,
            activation=arguments.activation,
            kernel_init=arguments.function,
        )

    def _wire(self, shape: Shape) -> Wiring:
        window = arguments.window(
            shape, self.kernel_size, self.strides, self.kernel_dilation, self.padding
        )
        output = (*window.grid, self.features)
        kernel = (*window.grid, *window.shape, shape[-1], self.features)
        return Wiring(window, output, _weights(kernel, output, self.use_bias))


@dataclass(frozen=True)
class _Pool(Layer):
    window_shape: Sizes
    _: KW_ONLY
    strides: Sizes | None = None
    padding: Paddings = "VALID"

    def __post_init__(self) -> None:
        if self.strides is None:
            object.__setattr__(self, "strides", self.window_shape)
        self._check(
            window_shape=arguments.sizes, strides=arguments.sizes, padding=arguments.padding
        )

    def _wire(self, shape: Shape) -> Wiring:
        assert self.strides is not None
        window = arguments.window(shape, self.window_shape, self.strides, 1, self.padding)
        return Wiring(window, (*window.grid, shape[-1]), {})


@dataclass(frozen=True)
class MaxPool(_Pool):
    """Each feature's largest value in a window. `strides` defaults to the window's shape.

    Padding never wins. Of equal values, the first in the window gets the gradient.
    """

    def _wire(self, shape: Shape) -> Wiring:
        wiring = super()._wire(shape)
        assert isinstance(wiring.connectivity, Window)
        for a, axis in enumerate(wiring.connectivity.axes):
            low = axis.pads[0]
            if low >= axis.size or (axis.outputs - 1) * axis.stride - low >= axis.inputs:
                raise UsageError(
                    f"with padding {axis.pads} along axis {a}, a window of {axis.size} holds only "
                    "padding and has no maximum; pad by less than the window"
                )
        return wiring


@dataclass(frozen=True)
class AvgPool(_Pool):
    """Each feature's mean in a window. `strides` defaults to the window's shape.

    Padding counts as zeros, as in Flax.
    """


@dataclass(frozen=True)
class Dense(Layer):
    """`activation(x @ kernel + bias)`, on all of the input, flattened row-major."""

    features: int
    _: KW_ONLY
    use_bias: bool = True
    activation: Activation = None

    def __post_init__(self) -> None:
        self._check(features=whole_number, use_bias=arguments.flag, activation=arguments.activation)

    def _wire(self, shape: Shape) -> Wiring:
        output = (self.features,)
        kernel = (math.prod(shape), self.features)
        return Wiring(Everything(), output, _weights(kernel, output, self.use_bias))


@dataclass(frozen=True)
class Rescale(Layer):
    """`x * scale + offset`. Integer input is converted by value, so this is where to scale it."""

    scale: float
    offset: float = 0.0

    def __post_init__(self) -> None:
        self._check(scale=arguments.number, offset=arguments.number)

    def _wire(self, shape: Shape) -> Wiring:
        return Wiring(SameSite(), shape, {})
