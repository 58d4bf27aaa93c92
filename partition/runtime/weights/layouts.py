"""Where a layer's weights lie, and the way between that and the shapes that users see."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from partition.hardware.chips import folded
from partition.ir.connectivity import Everything, Window
from partition.ir.parts import Parts
from partition.ir.placement import Placement, Split
from partition.ir.slabs import Slabs
from partition.ir.tables import Tables
from partition.planning.plans import Plan
from partition.runtime.communication.slabs import to_slabs
from partition.runtime.mesh.devices import (
    PART,
    along,
    every_part,
    from_parts,
    on_every_device,
    to_parts,
)
from partition.runtime.weights.hashed import Hashed


@dataclass(frozen=True)
class Replicated:
    """A weight that every device has, as users see it."""

    shape: tuple[int, ...]
    axis, dtype = None, "float32"

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.shape

    def scatter(self, mesh: Mesh | AbstractMesh, weight: np.ndarray) -> Array:
        return on_every_device(mesh, np.array(weight, np.float32))

    def gather(self, leaf: Array) -> np.ndarray:
        return to_parts(leaf)[0].copy()

    def unfold(self, leaf: Array) -> Array:
        return leaf

    to_public = to_leaf = unfold

    def view(self, mesh: Mesh | AbstractMesh, tables: Tables, leaf: Array) -> Array:
        return leaf


@dataclass(frozen=True)
class Divided:
    """A weight as one row for each unit of `parts`. A device holds its rows, padded with zeros,
    in their `folded` shape."""

    shape: tuple[int, ...]  # as users see it
    parts: Parts
    table: str  # the one that numbers a device's rows
    row: tuple[int, ...]
    transposed: bool = False  # whether the sites are the last axis of the users' matrix
    groups: int = 1  # the number of units that share a site's weights,
    grouped: int = 0  # along this axis of a row
    axis, dtype = PART, "float32"

    @property
    def sites(self) -> int:
        return len(self.parts.owners) // self.groups

    @property
    def grid(self) -> tuple[int, ...]:
        """The leading axes that number the sites, if users' shape has them apart."""
        leading = (self.shape[:n] for n in range(1, len(self.shape) + 1) if not self.transposed)
        return next((x for x in leading if math.prod(x) == self.sites), (self.sites,))

    @property
    def part_shape(self) -> tuple[int, ...]:
        return (self.parts.size, *self.row)

    @property
    def leaf_shape(self) -> tuple[int, ...]:
        """On one device."""
        return folded(self.part_shape)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """Of the leaf on all devices together."""
        return (len(self.parts.counts) * self.leaf_shape[0], *self.leaf_shape[1:])

    @property
    def real(self) -> np.ndarray:
        """For each device: how much of its leaf's first axis comes before the padding."""
        return (self.parts.counts * (self.leaf_shape[0] // self.parts.size)).astype(np.int32)

    def scatter(self, mesh: Mesh | AbstractMesh, weight: np.ndarray) -> Array:
        rows = self._rows(weight)

        def part(device: int) -> np.ndarray:
            units = self.parts.sites(device)
            padded = np.zeros(self.part_shape, np.float32)
            padded[: len(units)] = rows[divmod(units, self.sites)]
            return padded.reshape(self.leaf_shape)

        return from_parts(mesh, self.leaf_shape, part)

    def gather(self, leaf: Array) -> np.ndarray:
        weight = np.empty(self.shape, np.float32)
        rows = self._rows(weight)
        for device, part in enumerate(every_part(leaf)):
            units = self.parts.sites(device)
            rows[divmod(units, self.sites)] = part.reshape(self.part_shape)[: len(units)]
        return weight

    def unfold(self, leaf: Array) -> Array:
        """One device's rows."""
        return leaf.reshape(self.part_shape)

    def view(self, mesh: Mesh | AbstractMesh, tables: Tables, leaf: Array) -> Array:
        """`gather`, under `jit`. It lies in slabs, so that no device holds all of it."""
        count, devices = len(self.parts.owners), len(self.parts.counts)
        if devices == 1 or not count:
            return self._arranged(leaf.reshape(-1, *self.row)[:count])
        slabs = Slabs((self.groups, *self.grid), devices)

        def body(leaf: Array, numbers: Array) -> Array:
            rows = to_slabs(slabs, self.parts, numbers, self.unfold(leaf))
            return rows.reshape(*slabs.shape, *self.row)

        split, result = PartitionSpec(PART), PartitionSpec(*[None] * slabs.axis, PART)
        rows = jax.shard_map(body, mesh=mesh, in_specs=split, out_specs=result)(
            leaf, tables[self.table]
        )
        rows = jax.reshard(rows, along(mesh, None)) if mesh.explicit_axes else rows
        return self._arranged(slabs.unpadded(rows, 0), self.grid)

    def to_public(self, leaf: Array) -> Array:
        """`gather`, under `jit` and outside of a `shard_map`."""
        rows = leaf.reshape(len(self.parts.counts) * self.parts.size, *self.row)
        return self._arranged(rows[self._places])

    def to_leaf(self, weight: Array) -> Array:
        """`scatter`, likewise."""
        rows = self._rows(weight, jnp).reshape(len(self.parts.owners), *self.row)
        padded = jnp.zeros((len(self.parts.counts) * self.parts.size, *self.row), weight.dtype)
        return padded.at[self._places].set(rows).reshape(self.whole_shape)

    @property
    def _places(self) -> np.ndarray | slice:
        """Of the rows, when all parts are put end to end."""
        parts = self.parts
        lone = len(parts.counts) == 1
        return slice(len(parts.owners)) if lone else parts.owners * parts.size + parts.slots

    def _arranged(self, rows: Array, grid: tuple[int, ...] = ()) -> Array:
        rows = rows.reshape(self.groups, *(grid := grid or (self.sites,)), *self.row)
        if self.transposed:
            return rows[0].T
        return jnp.moveaxis(rows, 0, len(grid) + self.grouped).reshape(self.shape)

    def _rows(self, weight: Any, library: Any = np) -> Any:
        """A view, as [group, site, *row]."""
        if self.transposed:
            return weight.T[None]
        before, after = self.row[: self.grouped], self.row[self.grouped :]
        apart = weight.reshape(self.sites, *before, self.groups, *after)
        return library.moveaxis(apart, 1 + self.grouped, 0)


WeightLayout = Replicated | Divided | Hashed


def by_layer(
    plan: Plan, find: Callable[[Placement], dict[str, Any]], layers: Container[str] | None = None
) -> dict[str, dict[str, Any]]:
    """Joins what `find` gives for each primitive that holds weights, of some or all `layers`."""
    found: dict[str, dict[str, Any]] = {}
    for place in plan.placements.values():
        if (layers is None or place.node.scope in layers) and place.node.weights:
            found.setdefault(place.node.scope, {}).update(find(place))
    return found


def layouts(place: Placement) -> dict[str, WeightLayout]:
    return {name: _layout(place, name) for name in place.node.weights}


def _layout(place: Placement, name: str) -> WeightLayout:
    node, parts, groups = place.node, place.parts_of(name), place.groups
    weight, shape = node.params[name], node.weights[name]
    work = "sites" if place.split is Split.OUTPUTS else "work"
    if parts is None:
        return Replicated(shape)
    if weight.per == "site":
        return Divided(shape, parts, "sites", weight.shape)
    if node.source.sparse:
        return Hashed(shape, place.devices)
    if isinstance(node.connectivity, Everything):
        if place.split is Split.OUTPUTS:
            return Divided(shape, parts, work, (math.prod(place.source.shape),), transposed=True)
        return Divided(
            shape, parts, work, (place.source.features // groups, node.sites), groups=groups
        )
    table, row = "connections", weight.shape
    if isinstance(node.connectivity, Window):
        table, row = work, (node.connectivity.size, *row)
    if groups == 1:
        return Divided(shape, parts, table, row)
    row = *row[:-1], row[-1] // groups
    return Divided(shape, parts, table, row, groups=groups, grouped=len(row) - 1)
