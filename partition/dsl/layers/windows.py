"""Layers that slide a window of weights over a grid."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Annotated

from partition.dsl import arguments, grids
from partition.dsl.arguments import (
    Count,
    Flag,
    Initialiser,
    Name,
    Nonlinearity,
    OptionalSizes,
    Paddings,
    Sizes,
)
from partition.dsl.calls import Layer
from partition.dsl.tying import Tieable
from partition.dsl.weights import kernel_and_bias
from partition.errors import UsageError, whole_number
from partition.ir.connectivity import Window
from partition.ir.dataflow import LayerNode
from partition.ir.nodes import Node
from partition.ir.primitive import Primitive
from partition.primitives import Product, TransposedProduct


@dataclass(frozen=True)
class _Filters(Tieable):
    features: Count
    kernel_size: Sizes
    _: KW_ONLY
    strides: Sizes = 1
    padding: Paddings = "SAME"
    kernel_dilation: Sizes = 1
    use_bias: Flag = True
    activation: Nonlinearity = None
    kernel_init: Initialiser = None

    def _window(self, x: Node) -> Window:
        return grids.window(
            x.shape, self.kernel_size, self.strides, self.kernel_dilation, self.padding
        )


@dataclass(frozen=True)
class Local(_Filters):
    """A locally connected layer: a convolution in which every site has weights of its own.

        y[s, f] = activation(bias[s, f] + Σ over taps t and c of kernel[s, t, c, f] x[s + t, c])

    The arguments mean what they do in Flax's `ConvLocal`, except that an integer `kernel_size`
    holds for every grid axis. `kernel_init(key, shape, dtype)` is called for each site, with the
    shape `(*kernel_size, in, out)`. By default a site's weights are normal, with a variance of one
    over the number of values that it reads.
    """

    def _expand(self, x: Node) -> Primitive:
        params = kernel_and_bias(self, (x.features, self.features), "connection", (self.features,))
        return Product(x, self._window(x), params, self.activation)


@dataclass(frozen=True)
class Conv(_Filters):
    """A convolution: `Local`, with one kernel and one bias for all sites.

    Every device keeps a copy of them, and their gradients are summed over the devices.
    """

    def _expand(self, x: Node) -> Primitive:
        window = self._window(x)
        kernel = *window.shape, x.features, self.features
        params = kernel_and_bias(self, kernel, "layer", (self.features,), "layer")
        return Product(x, window, params, self.activation)


@dataclass(frozen=True)
class LocalTranspose(Layer):
    """The transpose of a `Local` layer: each input site adds to a window of output sites.

        y[s + t, c] = activation(bias[s + t, c] + Σ over s, t and f of kernel[s, t, c, f] x[s, f])

    The window's arguments, and the kernel's shape `(*in_grid, *kernel_size, out, in)`, are those of
    the `Local` layer that goes the other way. With strides, several grids lead to this layer's
    input: `output_grid` chooses one.

    `LocalTranspose(tied_to="name")` uses the window and the kernel of that `Local` layer, and gives
    the shape of its input. The bias is its own.
    """

    features: Annotated[int | None, arguments.optional(whole_number)] = None
    kernel_size: OptionalSizes = None
    _: KW_ONLY
    strides: Sizes = 1
    padding: Paddings = "SAME"
    kernel_dilation: Sizes = 1
    output_grid: OptionalSizes = None
    tied_to: Name = None
    use_bias: Flag = True
    activation: Nonlinearity = None
    kernel_init: Initialiser = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tied_to is None and (self.features is None or self.kernel_size is None):
            raise UsageError(f"{self._place}: give features and kernel_size, or tied_to=")
        own = "name", "tied_to", "use_bias", "activation"
        for field in fields(self) if self.tied_to else ():
            value = getattr(self, field.name)
            if field.name not in own and repr(value) != repr(field.default):
                raise UsageError(
                    f"{self._place}: {field.name} is {value!r}, but a tied layer takes that from "
                    f"{self.tied_to!r}; leave it out"
                )

    def _expand_among(self, earlier: Mapping[str, LayerNode], *sources: Node) -> Primitive:
        (x,) = sources
        if self.tied_to is None:
            assert self.features is not None and self.kernel_size is not None
            window = grids.transposed_window(
                x.shape,
                self.kernel_size,
                self.strides,
                self.kernel_dilation,
                self.padding,
                self.output_grid,
            )
            features, holder = self.features, None
        else:
            window, features, holder = self._tie(earlier, x)
        params = kernel_and_bias(self, (features, x.features), "connection", (features,))
        params["kernel"] = replace(params["kernel"], tied_to=holder)
        return TransposedProduct(x, window, features, params, self.activation)

    def _tie(self, earlier: Mapping[str, LayerNode], x: Node) -> tuple[Window, int, str]:
        candidates = {name: node for name, node in earlier.items() if isinstance(node.layer, Local)}
        if self.tied_to not in candidates:
            raise UsageError(
                f"tied_to is {self.tied_to!r}, but the Local layers before it are "
                f"{list(candidates)}; name one that its input, or an earlier output, comes through"
            )
        local = candidates[self.tied_to]
        if x.shape != local.shape:
            raise UsageError(
                f"its input has shape {x.shape}, but {local.name!r} gives {local.shape}; a tied "
                "layer takes what its Local layer gives"
            )
        assert isinstance(local.connectivity, Window)
        return local.connectivity, local.lead.source.features, local.tied_to or local.name
