"""Layers whose connections are those of a matrix: all of them, or any."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar

from partition.dsl import edges
from partition.dsl.arguments import Count, Flag, Initialiser, Nonlinearity
from partition.dsl.tying import Tieable
from partition.dsl.weights import kernel_and_bias
from partition.ir.nodes import Node
from partition.ir.primitive import Primitive
from partition.primitives import DenseProduct, Product, RowProduct


@dataclass(frozen=True)
class _Matrix(Tieable):
    features: Count
    _: KW_ONLY
    use_bias: Flag = True
    activation: Nonlinearity = None
    kernel_init: Initialiser = None

    _looks_up: ClassVar = True

    def _expand(self, x: Node) -> Primitive:
        kernel = math.prod(x.shape), self.features
        return DenseProduct(x, kernel_and_bias(self, kernel, "connection", ()), self.activation)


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

    def _expand(self, x: Node) -> Primitive:
        if x.is_vector:
            return super()._expand(x)
        params = kernel_and_bias(
            self, (x.features, self.features), "layer", (self.features,), "layer"
        )
        return RowProduct(x, params, self.activation)


@dataclass(frozen=True)
class Sparse(Tieable):
    """A layer on any graph, with weights of its own on each connection.

        y[s, f] = activation(bias[s, f] + Σ over e = (i → s) and c of kernel[e, c, f] x[i, c])

    `connectivity` is a SciPy sparse matrix of output sites by input sites, which are flattened
    row-major. Each nonzero is one connection: duplicates merge, and values are ignored. Connections
    are in order of row and then column, which `Model.edges` lists. `kernel_init(key, shape, dtype)`
    is called for each, with the shape `(in, out)`.
    """

    features: Count
    connectivity: Annotated[Any, edges.from_matrix]
    _: KW_ONLY
    use_bias: Flag = True
    activation: Nonlinearity = None
    kernel_init: Initialiser = None

    def _expand(self, x: Node) -> Primitive:
        edges.check_fit(self.connectivity, x.shape, x.sites)
        params = kernel_and_bias(self, (x.features, self.features), "connection", (self.features,))
        return Product(x, self.connectivity, params, self.activation)
