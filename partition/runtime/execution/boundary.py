"""Converts between ordinary arrays and the layouts of a step's inputs and outputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from partition.ir.layouts import Value
from partition.ir.slabs import Slabs
from partition.kernels.operations import transpose
from partition.runtime.communication.slabs import from_slabs
from partition.runtime.execution.batches import BatchSlice
from partition.runtime.execution.compacted import Compacted
from partition.runtime.execution.packed import Packed
from partition.runtime.mesh.devices import PART, REPLICA

# An ordinary array of up to this many values is copied to every device, which needs no message if
# it is there already. A larger one may lie in parts, so it goes in slabs.
MOST_COPIED = 1 << 22

# Like `jax.make_array_from_callback`.
Make = Callable[[tuple[int, ...], NamedSharding, Callable[[Any], np.ndarray], Any], Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fed:
    """An input in its own layout, as the host has cut it up."""

    array: Array
    examples: int = field(metadata={"static": True})

    def __len__(self) -> int:
        return self.examples


@dataclass(frozen=True)
class Boundary:
    """The two sides of a `shard_map`: where inputs enter it, and where outputs leave."""

    mesh: Mesh | AbstractMesh

    def batch(self, total: int) -> BatchSlice:
        return BatchSlice(total, self.mesh.shape.get(REPLICA, 1))

    def sharding(self, slabs: int | None = None, *batch: str) -> NamedSharding:
        """With the axis `slabs` along the parts, and the examples along the axes `batch`."""
        names = tuple(name for name in batch if self.mesh.shape.get(name, 1) > 1)
        rest = [] if slabs is None else [*[None] * (slabs - 1), PART]
        return NamedSharding(self.mesh, PartitionSpec(names or None, *rest))

    def lay_out(self, x: Array, sharding: NamedSharding) -> Array:
        """On a mesh with explicit axes, JAX moves nothing unless it is told to."""
        return jax.reshard(x, sharding) if self.mesh.explicit_axes else x

    def feed(self, value: Value, x: Any, total: int, dtype: Any, make: Make) -> Fed:
        """`x` gives the host's rows for an array of examples. Each device gets only its own."""
        cover, node = value.layout.cover, value.node
        order = replace(self.batch(total), parts=value.layout.batch_parts).order
        if not cover:
            shape = (len(order), *node.shape)
            return Fed(
                make(shape, self._fed(value), lambda index: x(order[index[0]]), dtype), total
            )

        def piece(index: Any) -> np.ndarray:
            rows, sites = x(order[index[0]]), cover.sites((index[1].start or 0) // cover.size)
            rows = rows.reshape(len(rows), node.sites, node.features)
            return rows.take(np.pad(sites, (0, cover.size - len(sites))), 1)

        shape = len(order), cover.devices * cover.size, node.features
        return Fed(make(shape, self._fed(value), piece, dtype), total)

    def enter(self, value: Value, x: Array | Fed | Compacted) -> tuple[Any, Any]:
        """An input as `shard_map` takes it."""
        layout, batch = value.layout, replace(self.batch(len(x)), parts=value.layout.batch_parts)
        if isinstance(x, Compacted):
            return jax.tree.map(self._lay_out_as, x, x.specs(self.mesh)), x.specs(self.mesh)
        if isinstance(x, Fed):
            return x.array, self._fed(value).spec
        if len(batch.order) > len(x):  # copies of real examples: zeros may have no finite gradient
            x = self.lay_out(x, self.sharding())[batch.order]
        sharding = self._fed(value) if layout.by_batch else self.sharding(None, REPLICA)
        if slabs := self._in_slabs(value, x):
            x, sharding = (
                jnp.pad(x, slabs.padding(x.ndim, 1)),
                self.sharding(1 + slabs.axis, REPLICA),
            )
        return self.lay_out(x, sharding), sharding.spec

    def packed_specs(self, x: Any) -> Any:
        """Of a batch of graphs, or of a value on it."""
        rows, examples = (self.sharding(None, *axes).spec for axes in ([REPLICA, PART], [REPLICA]))
        if not isinstance(x, Packed):
            return rows
        return replace(x, tables=rows, values=None if x.values is None else rows, counts=examples)

    def enter_packed(self, x: Any) -> tuple[Any, Any]:
        return jax.tree.map(self._lay_out_as, x, self.packed_specs(x)), self.packed_specs(x)

    def arrive(self, value: Value, given: Any, x: Array, sites: Any, backend: Any) -> Array:
        """On a device: what `enter` made of `given`, in the value's own layout."""
        cover, node = value.layout.cover, value.node
        if not cover or isinstance(given, Fed):
            return x
        if slabs := self._in_slabs(value, given):
            rows = transpose(backend, x.astype(jnp.float32), 1)
            rows = rows.reshape(math.prod(slabs.shape), node.features, len(x))
            return transpose(backend, from_slabs(slabs, cover, sites, rows), 2)
        x = x.reshape(len(x), node.sites, node.features)
        return x.at[:, jnp.maximum(sites, 0)].get(mode="promise_in_bounds")

    def leave(self, slabs: Slabs | None, y: Array, total: int, whole: bool) -> Array:
        """An output without its padding. If it is `whole`, every part gets all of it."""
        if slabs and (whole or self.mesh.explicit_axes):  # there a split would show in its type
            move = jax.reshard if self.mesh.explicit_axes else lax.with_sharding_constraint
            y = move(y, self.sharding(None, REPLICA))
        y = self.lay_out(y, self.sharding())[:total] if len(y) > total else y
        return slabs.unpadded(y, 1) if slabs else y

    def _lay_out_as(self, x: Array, spec: PartitionSpec) -> Array:
        return self.lay_out(x, NamedSharding(self.mesh, spec))

    def _fed(self, value: Value) -> NamedSharding:
        return (
            self.sharding(1, REPLICA) if value.layout.cover else self.sharding(None, REPLICA, PART)
        )

    def _in_slabs(self, value: Value, x: Array) -> Slabs | None:
        cover, rows = value.layout.cover, self.batch(len(x)).size * self.batch(0).replicas
        large = rows * math.prod(value.node.shape) > MOST_COPIED and not self.mesh.explicit_axes
        return Slabs(value.node.grid, cover.devices) if cover and large else None
