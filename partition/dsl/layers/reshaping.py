"""Layers that give the same values another shape."""

import math
from dataclasses import dataclass

from partition.dsl.arguments import Sizes
from partition.dsl.calls import Layer
from partition.errors import UsageError
from partition.ir.nodes import Node
from partition.ir.primitive import Primitive
from partition.primitives import GatherFlat, Rows


@dataclass(frozen=True)
class Flatten(Layer):
    """All values as one vector, row-major. `Dense` does that by itself."""

    def _expand(self, x: Node) -> Primitive:
        return GatherFlat((math.prod(x.shape),), x)


@dataclass(frozen=True)
class Reshape(Layer):
    """The same values, row-major, in a `shape` without the batch axis. If the number of features
    stays, every site keeps its owner."""

    shape: Sizes

    def _expand(self, x: Node) -> Primitive:
        y = Node("", (self.shape,) if isinstance(self.shape, int) else tuple(self.shape))
        if math.prod(y.shape) != math.prod(x.shape) or not y.shape:
            raise UsageError(
                f"its input {x.shape} cannot take the shape {y.shape}; give one of "
                f"{math.prod(x.shape):,} values, without the batch axis"
            )
        if y.features != x.features:
            return GatherFlat(y.shape, x)
        return Rows(lambda x: x, x, shape=y.shape, finite=True)
