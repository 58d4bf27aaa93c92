"""Layers whose connections are those of a matrix: all of them, or any."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from partition.dsl import arguments, edges
from partition.dsl.arguments import Nonlinearity
from partition.dsl.connectivity import Everything, SameSite
from partition.dsl.nodes import Node, Wiring, keeps_for, product_wiring
from partition.dsl.tying import Tieable
from partition.dsl.weights import Weight, kernel_and_bias
from partition.errors import whole_number


@dataclass(frozen=True)
class _Matrix(Tieable):
    features: int
    _: KW_ONLY
    use_bias: bool = True
    activation: Nonlinearity = None
    kernel_init: Callable[..., Any] | None = None

    _looks_up: ClassVar = True

    def __post_init__(self) -> None:
        self._check(
            features=whole_number,
            use_bias=arguments.flag,
            activation=arguments.activation,
            kernel_init=arguments.function,
        )

    def _wire(self, x: Node) -> Wiring:
        shape = math.prod(x.shape), self.features
        kernel = Weight(shape, per="connection", init=self.kernel_init)
        weights = kernel_and_bias(kernel, (), self.use_bias)
        keeps = keeps_for(self.activation)
        return Wiring((self.features,), (Everything(),), weights, keeps=keeps, looks_up=x.sparse)


@dataclass(frozen=True)
class Dense(_Matrix):
    """`activation(x @ kernel + bias)`, on all of the input, flattened row-major.

    `kernel_init(key, shape, dtype)` is called once, with the shape `(in, out)`.
    """


@dataclass(frozen=True)
class Linear(_Matrix):
    """`activation(x @ kernel + bias)` along the last axis, with one kernel `(in, out)`.

    On a plain vector it is `Dense`.
    """

    def _wire(self, x: Node) -> Wiring:
        if len(x.shape) == 1:
            return super()._wire(x)
        kernel = Weight((x.features, self.features), per="layer", init=self.kernel_init)
        return Wiring(
            (*x.grid, self.features),
            (SameSite(),),
            kernel_and_bias(kernel, (self.features,), self.use_bias, per="layer"),
            linear=True,
            rectifies=self.activation == "relu",
            keeps=keeps_for(self.activation),
        )


@dataclass(frozen=True)
class Sparse(Tieable):
    """A layer on any graph, with weights of its own on each connection.

        y[s, f] = activation(bias[s, f] + Σ over e = (i → s) and c of kernel[e, c, f] x[i, c])

    `connectivity` is a SciPy sparse matrix of output sites by input sites, which are flattened
    row-major. Each nonzero is one connection: duplicates merge, and values are ignored. Connections
    are in order of row and then column, which `Model.edges` lists. `kernel_init(key, shape, dtype)`
    is called for each, with the shape `(in, out)`.
    """

    features: int
    connectivity: Any
    _: KW_ONLY
    use_bias: bool = True
    activation: Nonlinearity = None
    kernel_init: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        self._check(
            features=whole_number,
            connectivity=edges.from_matrix,
            use_bias=arguments.flag,
            activation=arguments.activation,
            kernel_init=arguments.function,
        )

    def _wire(self, x: Node) -> Wiring:
        edges.check_fit(self.connectivity, x.shape, x.sites)
        kernel = Weight((x.features, self.features), per="connection", init=self.kernel_init)
        weights = kernel_and_bias(kernel, (self.features,), self.use_bias)
        shape = (*self.connectivity.grid, self.features)
        return product_wiring(shape, self.connectivity, weights, self.activation)
