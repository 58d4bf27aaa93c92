"""What a layer's computation is given on one device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from partition.dsl.arguments import Nonlinearity
from partition.dsl.nodes import Layer
from partition.errors import UsageError
from partition.ir.operations import Compute
from partition.kernels.buffers import Buffer
from partition.runtime.batches import BatchSlice
from partition.runtime.exchange import Mover
from partition.runtime.tables import Tables


@dataclass
class LayerContext:
    operation: Compute
    mover: Mover
    weights: Mapping[str, Array]
    batch: BatchSlice
    key: Array | None  # for dropout, in training mode
    measuring: bool  # whether batch statistics are used, in place of running ones
    narrow: bool  # whether the kernel is in int8 or bfloat16
    running: dict[str, Array] = field(default_factory=dict)  # for the layer to put new ones in

    def __post_init__(self) -> None:
        self.place, self._moves = self.operation.place, iter(self.operation.moves)
        self.backend, self.tables = self.mover.backend, self.mover.tables

    @property
    def reads(self) -> Tables:
        """The tables of the link to the first input."""
        return self.tables["links"]["0"]

    @property
    def inner(self) -> Tables:
        return self.tables["links"]["inner"]

    @property
    def groups(self) -> Array:
        """Which group of features each unit of work is, or -1 in the padding."""
        return self.tables["work"] // self.place.work_sites

    def move(self, x: Array) -> Any:
        """Makes the operation's next move."""
        move = next(self._moves)
        return self.mover(move, x) if move else x

    def clear_padding(self, y: Array) -> Array:
        parts = self.place.result_parts
        if parts is None or not parts.padded:
            return y
        return jnp.where(self.tables["sites"][:, None, None] >= 0, y, 0)

    def activate(self, activation: Nonlinearity, y: Array) -> Array:
        # Padding is cleared on both sides: the function or its derivative may be infinite at zero.
        y = self.clear_padding(y.astype(jnp.float32))
        if activation is None:
            return y
        try:
            result = (getattr(jax.nn, activation) if isinstance(activation, str) else activation)(y)
        except jax.errors.JAXTypeError as error:
            raise UsageError(
                f"layer {self.place.node.name!r}: JAX cannot trace its activation "
                f"({type(error).__name__}); write it with jax.numpy, and not NumPy, math or `if`"
            ) from error
        if jnp.shape(result) != y.shape:
            raise UsageError(
                f"layer {self.place.node.name!r}: its activation changes the shape of its "
                "argument; give an elementwise function"
            )
        return self.clear_padding(result.astype(y.dtype))


@singledispatch
def compute(layer: Layer, context: LayerContext, *inputs: Buffer) -> Array:
    """The layer's result: in its `result_parts`, with zeros as padding, or else whole."""
    raise NotImplementedError(type(layer).__name__)
