"""The layer that sums up all sites of an example."""

from dataclasses import dataclass

from partition.dsl.calls import Layer
from partition.errors import check_name
from partition.ir.nodes import Node
from partition.ir.primitive import Primitive
from partition.primitives import (
    Total,
)


@dataclass(frozen=True)
class GlobalPool(Layer):
    """Each feature's "sum", "mean" or "max" over an example's sites, as a vector. Equal maxima
    share the gradient."""

    reduce: str = "mean"

    def __post_init__(self) -> None:
        self._check()
        check_name(f"{self._place}: reduce", self.reduce, ("sum", "mean", "max"))

    def _expand(self, x: Node) -> Primitive:
        return Total(x, self.reduce)
