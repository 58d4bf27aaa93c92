"""The transposed convolution."""

from dataclasses import KW_ONLY, dataclass, replace

from partition.dsl import grids
from partition.dsl.arguments import Count, Flag, Initialiser, Nonlinearity, Paddings, Sizes
from partition.dsl.calls import Layer
from partition.dsl.weights import kernel_and_bias
from partition.errors import UsageError
from partition.ir.connectivity import Axis
from partition.ir.nodes import Node
from partition.ir.primitive import Primitive
from partition.primitives import TransposedProduct


@dataclass(frozen=True)
class ConvTranspose(Layer):
    """Flax's `ConvTranspose`: a convolution of the input with `strides - 1` zeros between sites.

    The kernel is `(*kernel_size, in, out)`. Numbers as `padding` pad that widened input.
    """

    features: Count
    kernel_size: Sizes
    _: KW_ONLY
    strides: Sizes = 1
    padding: Paddings = "SAME"
    use_bias: Flag = True
    activation: Nonlinearity = None
    kernel_init: Initialiser = None

    def _expand(self, x: Node) -> Primitive:
        given = grids.axes(x.shape, self.kernel_size, self.strides, 1, self.padding)
        window = grids.within_limits(tuple(map(_from_output, given)))
        kernel = *window.shape, x.features, self.features
        params = kernel_and_bias(self, kernel, "layer", (self.features,), "layer")
        return TransposedProduct(x, window, self.features, params, self.activation)


def _from_output(given: Axis) -> Axis:
    """The axis of the convolution that leads from the result back to the input."""
    sites, size, stride = given.inputs, given.size, given.stride
    overhang = max(size - stride, 0)
    if given.wraps:  # Flax folds the result of "VALID" about its middle
        period = sites * stride
        return replace(
            given, inputs=period, shift=(size - 1) // 2 + (-overhang % (2 * period) + 1) // 2
        )
    if isinstance(given.padding, str):
        low = overhang // 2 * (given.padding == "SAME")
        outputs = sites * stride + overhang * (given.padding == "VALID")
    else:
        low, outputs = (
            size - 1 - given.padding[0],
            (sites - 1) * stride + 2 - size + sum(given.padding),
        )
    if outputs < 1:
        raise UsageError(f"with the padding {given.padding}, its result has no sites; pad by more")
    return replace(
        given, inputs=outputs, padding=(low, (sites - 1) * stride + size - outputs - low)
    )
