"""What a primitive is given on one device."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, random
from jax.ad_checkpoint import checkpoint_name

from partition.errors import UsageError
from partition.ir.operations import Compute, Target
from partition.ir.tables import Tables
from partition.kernels.buffers import add_at
from partition.kernels.choice import KernelBackend
from partition.kernels.graphs import gather
from partition.kernels.protocol import NARROW
from partition.kernels.ragged import End
from partition.kernels.varying import zeros
from partition.runtime.communication.moves import KEPT, Mover
from partition.runtime.execution.batches import BatchSlice


@dataclass
class Context:
    compute: Compute
    backend: KernelBackend
    target: Target
    mover: Mover
    weights: Mapping[str, Array]
    scale: Array | None  # the factors of a kernel in int8
    batch: BatchSlice
    key: Array | None  # for random numbers, in training mode
    measuring: bool  # whether batch statistics are used, in place of running ones
    running: dict[str, Array] = field(default_factory=dict)  # for the primitive to put new ones in

    def __post_init__(self) -> None:
        self.place, self.tables = self.compute.place, self.mover.tables
        self._moves = iter(self.compute.inner.moves)

    @property
    def reads(self) -> Tables:
        """The tables of the link to the first operand."""
        return self.tables["links"]["0"]

    @property
    def targets(self) -> End:
        """Of the graph that the primitive works along."""
        return End(self.tables["graph"]["targets"], self.tables["graph"]["starts"])

    @property
    def groups(self) -> Array:
        """Which group of features each unit of work is, or -1 in the padding."""
        return self.tables["work"] // self.place.work_sites

    @property
    def real(self) -> Array:
        """[site, 1, 1]: False in the padding."""
        return self.tables["sites"][:, None, None] >= 0

    @property
    def padded(self) -> bool:
        parts = self.place.result_parts
        return bool(self.place.node.on or (parts and parts.padded))

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the result on this device: its rows, features and examples."""
        return result_shape(self.compute, self.tables, self.batch.share)

    def for_rows(self, vector: Array, batched: bool = True) -> Array:
        """`[1, feature, example]`. On a batch of different graphs, each row gets its example's."""
        if batched and "examples" in self.tables:
            return gather(self.backend, self.tables["examples"], vector.T)
        return vector

    @property
    def narrow(self) -> bool:
        return self.weights["kernel"].dtype in NARROW

    def scaled(self, y: Array) -> Array:
        return y if self.scale is None else y * self.scale[:, :, None]

    def whole(self, position: int, x: Array) -> Array:
        """An operand of which it reads everything, as `[site, feature, batch]`."""
        value = self.compute.inputs[position]
        if not value.layout.batch_first:
            return x
        return jnp.moveaxis(x.reshape(len(x), value.node.sites, value.node.features), 0, 2)

    def move(self, x: Array) -> Any:
        """Makes the primitive's next move, if its split needs one."""
        move = next(self._moves, None)
        return self.mover(move, x) if move else x

    def to_owners(self, y: Array) -> Array:
        """Adds up the results of units of work on their sites, if they are not those already."""
        if not (self.place.adds_to and (buffer := self.compute.inner.buffer)):
            return y
        sums, taps = zeros((buffer.rows, *y.shape[1:]), y), self.tables["links"]["inner"]["taps"]
        return self.move(add_at(sums, taps[:, 0], y.astype(sums.dtype)))

    def keep(self, x: Array) -> Array:
        """`x`, which the backward pass will never compute again."""
        return checkpoint_name(x, KEPT)

    def clear_padding(self, y: Array) -> Array:
        return jnp.where(self.real, y, 0) if self.padded else y

    def activate(self, activation: Any, y: Array) -> Array:
        # Padding is cleared on both sides: the function or its derivative may be infinite at zero.
        y = self.clear_padding(y.astype(jnp.float32))
        return y if activation is None else self.clear_padding(self.call_activation(activation, y))

    def call_activation(self, activation: Any, y: Array) -> Array:
        function = getattr(jax.nn, activation) if isinstance(activation, str) else activation
        try:
            one = jax.eval_shape(lambda x: function(x), jax.ShapeDtypeStruct((1, 1, 1), y.dtype))
            result = function(y) if one.shape == (1, 1, 1) else None
        except jax.errors.JAXTypeError as error:
            raise UsageError(
                f"layer {self.place.node.scope!r}: JAX cannot trace its activation "
                f"({type(error).__name__}); write it with jax.numpy, and not NumPy, math or `if`"
            ) from error
        if result is None or jnp.shape(result) != y.shape:
            raise UsageError(
                f"layer {self.place.node.scope!r}: its activation changes the shape of its "
                "argument; give an elementwise function"
            )
        return result.astype(y.dtype)

    def random_bits(self) -> Array | None:
        """For each value of the result. They depend on its place in the model and in the batch, and
        not on the plan."""
        if self.key is None:
            return None
        node = self.place.node
        key = random.fold_in(self.key, jnp.uint32(zlib.crc32(node.name.encode())))
        seeds = random.bits(key, (3,), jnp.uint32)
        sites = self.tables["sites"] if "sites" in self.tables else lax.iota(jnp.int32, node.sites)
        places = sites, lax.iota(jnp.int32, node.features), self.batch.examples * node.batched
        by_site, by_feature, by_example = (
            _scramble(numbers.astype(jnp.uint32) ^ seeds[i]) for i, numbers in enumerate(places)
        )
        by_value = _scramble(by_site[:, None] + by_feature[None])
        if node.on:
            return _scramble(by_value + by_example[self.tables["examples"].sites, None])[:, :, None]
        return _scramble(by_value[:, :, None] + by_example[None, None])


def result_shape(compute: Compute, tables: Tables, examples: int) -> tuple[int, int, int]:
    rows = len(tables["sites"]) if "sites" in tables else compute.result.rows
    return rows, compute.node.features, 1 if compute.node.on else examples


def _scramble(bits: Array) -> Array:
    """A bijection in which each bit changes all, with the multipliers of MurmurHash3's finaliser.

    Unlike JAX's generators, it fuses with the values that it masks.
    """
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(multiplier)
    return bits ^ (bits >> 16)
