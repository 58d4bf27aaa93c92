"""The layer that sums up all sites of an example."""

from dataclasses import dataclass
from typing import Literal

from partition.dsl.calls import Layer
from partition.ir.nodes import Node
from partition.ir.primitive import Primitive
from partition.primitives import Total


@dataclass(frozen=True)
class GlobalPool(Layer):
    """Each feature's "sum", "mean" or "max" over an example's sites, as a vector. Equal maxima
    share the gradient."""

    reduce: Literal["sum", "mean", "max"] = "mean"

    def _expand(self, x: Node) -> Primitive:
        return Total(x, self.reduce)
