"""The user's own layer: DistBelief's programming model."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from partition.dsl import arguments, edges, grids
from partition.dsl.arguments import Count, Paddings, Sizes
from partition.dsl.calls import Layer
from partition.dsl.weights import Weight
from partition.errors import UsageError
from partition.ir.connectivity import Edges, Window
from partition.ir.nodes import Node, Param
from partition.ir.primitive import Primitive
from partition.primitives import ReduceWith


def _connectivity(place: str, value: Any) -> Sizes | Edges:
    if isinstance(value, Edges) or getattr(value, "ndim", 0) > 1:
        return edges.from_matrix(place, value)
    return arguments.sizes(f"{place} (a window's shape, or a sparse matrix)", value)


def _weights(place: str, value: Any) -> tuple[tuple[str, Weight], ...]:
    """As pairs, which hash."""
    paired = isinstance(value, tuple) and all(
        isinstance(pair, tuple) and isinstance(pair[-1], Weight) for pair in value
    )
    if not (paired or isinstance(value, Mapping)):
        raise UsageError(f"{place} is {value!r}; give a dict of shapes by name")
    pairs = []
    for name, weight in dict(value).items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise UsageError(f"{place} has the name {name!r}; use letters, digits and underscores")
        if not isinstance(weight, Weight):
            weight = Weight(arguments.sizes(f"{place}[{name!r}]", weight))
        pairs.append((name, weight))
    return tuple(pairs)


@dataclass(frozen=True)
class Custom(Layer):
    """A layer from what one site computes for one example: `function(weights, x, mask)`.

    `connectivity` is a window's shape, with `strides`, `padding` and `kernel_dilation` as for
    `Local`, or a matrix as for `Sparse`. `weights` maps names to shapes, or to `Weight`s.

    The function is pure JAX, and gives an array of shape `(features,)`. `x` is `(connections, in)`,
    in the window's row-major order or the matrix's. `mask` is False for the rows of `x` that are
    only padding, and those are zero. A weight for each connection has the same first axis.
    """

    features: Count
    connectivity: Annotated[Any, _connectivity]
    function: Callable[..., Any]
    _: KW_ONLY
    weights: Annotated[Any, _weights] = ()
    strides: Sizes = 1
    padding: Paddings = "SAME"
    kernel_dilation: Sizes = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.function):
            raise UsageError(
                f"{self._place}: function is {self.function!r}; give function(weights, x, mask)"
            )
        window = self.strides, self.padding, self.kernel_dilation
        if isinstance(self.connectivity, Edges) and window != (1, "SAME", 1):
            raise UsageError(
                f"{self._place}: a matrix has no strides, padding or kernel_dilation; leave them "
                "out, or give a window's shape as the connectivity"
            )

    def _expand(self, x: Node) -> Primitive:
        reads: Edges | Window = self.connectivity
        if isinstance(reads, Edges):
            edges.check_fit(reads, x.shape, x.sites)
        else:
            reads = grids.window(
                x.shape, self.connectivity, self.strides, self.kernel_dilation, self.padding
            )
        params = {name: Param(x.shape, x.per, x.init) for name, x in self.weights}
        return ReduceWith(self.function, x, reads, self.features, params)
