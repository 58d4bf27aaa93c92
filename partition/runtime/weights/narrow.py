"""Kernels that are held in int8 or bfloat16. They are read and written a few rows at a time, as a
matrix `[rows, output features]`, so that no float32 copy of one exists."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh

from partition.errors import UsageError
from partition.hardware.chips import even_block, folded
from partition.ir.connectivity import Edges, Everything
from partition.ir.placement import Placement
from partition.runtime.mesh.devices import PART, every_part, from_parts, own_parts
from partition.runtime.weights.layouts import Divided, Replicated, WeightLayout, layouts

SCALE = "kernel scale"  # which is no weight's name
Reader = Callable[[int], Iterable[np.ndarray]]  # gives a matrix, that many rows at a time

_CHUNK_VALUES = 1 << 18
_BLOCK_FEATURES = 16
_ALIGNMENT = 64  # bytes, with which a CPU device takes an array without copying it


@dataclass(frozen=True)
class Narrow:
    """A device has the rows that it would have in float32. A dense layer's features are cut into
    blocks, which then multiply like the sites of a local layer."""

    layer: str
    rows: Divided
    dtype: str
    dense: bool
    edges: Edges | None
    scale: WeightLayout  # that of int8's factors, for each site and output feature
    axis = PART

    @property
    def part_shape(self) -> tuple[int, ...]:
        if not self.dense:
            return self.rows.part_shape
        height, columns = self._matrix
        width = even_block(columns, _BLOCK_FEATURES)
        return math.ceil(columns / width), 1, height, width

    @property
    def whole_shape(self) -> tuple[int, ...]:
        first, *rest = folded(self.part_shape)
        return (len(self.rows.parts.counts) * first, *rest)

    def unfold(self, leaf: Array) -> Array:
        return leaf.reshape(self.part_shape)

    def scatter(self, mesh: Mesh | AbstractMesh, read: Reader) -> dict[str, Array]:
        """The kernel's leaf, and its scale's."""
        scales = self._scales(read) if self.dtype == "int8" else None
        parts = {device: _zeros(self.part_shape, self.dtype) for device in own_parts(mesh)}
        for numbers, chunk in self._chunks(read):
            if scales is not None:
                chunk = np.rint(chunk / scales[self._sites(numbers)])
            chunk = chunk.astype(jnp.dtype(self.dtype))
            for device, at, own, columns in self._places(numbers, parts):
                blocks, values = self._blocks(parts[device]), chunk[own][:, columns]
                count, _, width = blocks.shape
                values = np.pad(values, [(0, 0), (0, count * width - values.shape[1])])
                blocks[:, at] = values.reshape(-1, count, width).swapaxes(0, 1)
        shape = folded(self.part_shape)
        leaves = {"kernel": from_parts(mesh, shape, lambda device: parts[device].reshape(shape))}
        if scales is not None:
            leaves[SCALE] = self.scale.scatter(mesh, scales.reshape(self.scale.shape))
        return leaves

    def gather(self, leaves: dict[str, Array]) -> np.ndarray:
        """The values that the leaves stand for, in float32."""
        weight, parts = np.empty(self.rows.shape, np.float32), [*every_part(leaves["kernel"])]
        scales = self.scale.gather(leaves[SCALE]) if SCALE in leaves else None
        for numbers, chunk in self._chunks(reader(weight)):
            for device, at, own, columns in self._places(numbers, range(len(parts))):
                rows = self._blocks(parts[device])[:, at].swapaxes(0, 1).reshape(len(at), -1)
                chunk[np.ix_(own, columns)] = rows[:, : len(columns)]
            if scales is not None:
                chunk *= scales.reshape(-1, chunk.shape[1])[self._sites(numbers)]
        return weight

    @property
    def _matrix(self) -> tuple[int, int]:
        """The shape of one device's."""
        *rest, last = self.rows.part_shape
        return (last, math.prod(rest)) if self.rows.transposed else (math.prod(rest), last)

    def _blocks(self, part: np.ndarray) -> np.ndarray:
        return part.reshape(-1, self._matrix[0], self.part_shape[-1])

    def _chunks(self, read: Reader) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """With the numbers of their rows."""
        first = 0
        for chunk in read(max(_CHUNK_VALUES // max(self.rows.shape[-1], 8), 1)):
            yield np.arange(first, first := first + len(chunk)), chunk

    def _sites(self, numbers: np.ndarray) -> np.ndarray:
        """The row of scales that each of those rows has."""
        if self.dense:
            return np.zeros_like(numbers)
        own = numbers // math.prod(self.rows.row[:-1])
        if self.edges:
            return np.searchsorted(self.edges.starts, own.astype(np.int32), "right") - 1
        return own

    def _scales(self, read: Reader) -> np.ndarray:
        largest = np.zeros(self.scale.shape, np.float32).reshape(-1, self.rows.shape[-1])
        for numbers, chunk in self._chunks(read):
            sites, starts = np.unique(self._sites(numbers), return_index=True)
            largest[sites] = np.maximum(largest[sites], np.maximum.reduceat(abs(chunk), starts))
        if not np.isfinite(largest).all():
            raise UsageError(
                f"layer {self.layer!r}: its kernel holds {largest.max()}, which int8 cannot; use "
                "dtype='float32', or weights from before the run diverged"
            )
        return np.maximum(largest / 127, np.finfo(np.float32).tiny)

    def _places(self, numbers: np.ndarray, devices: Iterable[int]) -> Iterator[tuple[Any, ...]]:
        """A device, the rows of its matrix, and the rows and columns of a chunk that go there."""
        rows, parts, (height, width) = self.rows, self.rows.parts, self._matrix
        if rows.transposed:
            yield from ((d, numbers, numbers - numbers[0], parts.sites(d)) for d in devices)
            return
        each = height // parts.size
        site, within = np.divmod(numbers, each * (rows.groups if self.dense else 1))
        for group in range(1 if self.dense else rows.groups):
            units = (within // each + group) * rows.sites + site
            owners, at = parts.owners[units], parts.slots[units] * np.int64(each) + within % each
            columns = np.arange(width) + group * width
            for device in devices:
                if len(own := np.flatnonzero(owners == device)):
                    yield device, at[own], own, columns


def reader(weight: np.ndarray) -> Reader:
    matrix = weight.reshape(-1, weight.shape[-1])
    return lambda count: (matrix[i : i + count] for i in range(0, len(matrix), count))


def stored_layouts(place: Placement, dtype: str) -> dict[str, Any]:
    """A kernel that all sites share is small, and stays in float32, as do a `Custom`'s weights."""
    found, node = layouts(place), place.node
    rows = found.get("kernel")
    if dtype == "float32" or not isinstance(rows, Divided) or not node.params["kernel"].is_kernel:
        return found
    dense, features = isinstance(node.connectivity, Everything), rows.shape[-1]
    parts = place.work if node.writes else place.parts
    by_site = Divided((len(parts.owners), features), parts, "sites", (features,))
    scale = Replicated((features,)) if dense else by_site
    narrow = Narrow(node.scope, rows, dtype, dense, node.edges, scale)
    return found | {"kernel": narrow} | ({SCALE: scale} if dtype == "int8" else {})


def _zeros(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    size = math.prod(shape) * jnp.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(jnp.dtype(dtype)).reshape(shape)
