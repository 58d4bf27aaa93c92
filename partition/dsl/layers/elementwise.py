"""Layers that change each value by itself."""

from dataclasses import dataclass
from typing import Any

from partition.dsl.arguments import Fraction, Nonlinearity, Number
from partition.dsl.calls import Layer
from partition.errors import UsageError
from partition.ir.nodes import Node
from partition.ir.primitive import Primitive
from partition.primitives import Activate, Rows
from partition.primitives.deferred import jnp


@dataclass(frozen=True)
class Rescale(Layer):
    """`x * scale + offset`. Integer input is converted by value, so this is where to scale it."""

    scale: Number
    offset: Number = 0.0

    def _expand(self, x: Node) -> Primitive:
        return Rows(lambda x: x * self.scale + self.offset, x, finite=True)


@dataclass(frozen=True)
class Activation(Layer):
    """An elementwise function, or the name of one in `jax.nn`."""

    activation: Nonlinearity

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.activation is None:
            raise UsageError(f"{self._place}: activation is None; give a name, such as 'relu'")

    def _expand(self, x: Node) -> Primitive:
        return Activate(x, self.activation)


@dataclass(frozen=True)
class Dropout(Layer):
    """In training mode, zeroes each value with probability `rate`, and scales the others up.

    The mask depends on the network's "dropout" key and on each value's place, and not on the plan.
    """

    rate: Fraction

    def _expand(self, x: Node) -> Primitive:
        def drop(x: Any, bits: Any) -> Any:
            if bits is None:
                return x
            return jnp.where(bits >= jnp.uint32(self.rate * 2**32), x / (1 - self.rate), 0)

        return Rows(drop, x, finite=True, random=True)
