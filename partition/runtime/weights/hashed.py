"""The kernel of a layer that reads a sparse input. Its rows are dealt out with no table.

Each run of as many ids as there are devices takes one slot on every device, and a hash of the slot
turns it round. So neither low ids nor those with a common factor gather on one device.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh

from partition.runtime.mesh.devices import PART, along, every_part, from_parts

_CHUNK_ROWS = 1 << 20


def locate(ids: Any, devices: int) -> tuple[Any, Any]:
    """The owner and the slot of each."""
    slots = ids // devices
    return (ids % devices + _turn(slots, devices)) % devices, slots


def _turn(slots: Any, devices: int) -> Any:
    scrambled = slots.astype(np.uint32) * np.uint32(0x9E3779B1)
    return (scrambled >> 12).astype(np.int32) % devices


@dataclass(frozen=True)
class Hashed:
    shape: tuple[int, ...]
    devices: int
    axis, dtype = PART, "float32"

    @property
    def leaf_shape(self) -> tuple[int, int]:
        return -(-self.shape[0] // self.devices), self.shape[1]

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.devices * self.leaf_shape[0], self.shape[1]

    def ids(self, device: Any, slots: Any) -> Any:
        """The inverse of `locate`. A device's last may be past the end, and is then padding."""
        return slots * self.devices + (device - _turn(slots, self.devices)) % self.devices

    def scatter(self, mesh: Mesh | AbstractMesh, weight: np.ndarray) -> Array:
        def part(device: int) -> np.ndarray:
            rows = np.zeros(self.leaf_shape, np.float32)
            for slots, ids in self._chunks(device):
                rows[slots] = weight[ids]
            return rows

        return from_parts(mesh, self.leaf_shape, part)

    def gather(self, leaf: Array) -> np.ndarray:
        weight = np.empty(self.shape, np.float32)
        for device, rows in enumerate(every_part(leaf)):
            for slots, ids in self._chunks(device):
                weight[ids] = rows[slots]
        return weight

    def unfold(self, leaf: Array) -> Array:
        return leaf

    def view(self, mesh: Mesh | AbstractMesh, tables: Any, leaf: Array) -> Array:
        return self.to_public(jax.reshard(leaf, along(mesh, None)) if mesh.explicit_axes else leaf)

    def to_public(self, leaf: Array) -> Array:
        return leaf if self.devices == 1 else leaf[self._places()]

    def to_leaf(self, weight: Array) -> Array:
        return jnp.zeros(self.whole_shape, weight.dtype).at[self._places()].set(weight)

    def _places(self) -> Array:
        owners, slots = locate(jax.lax.iota(jnp.int32, self.shape[0]), self.devices)
        return owners * self.leaf_shape[0] + slots

    def _chunks(self, device: int) -> Any:
        size = self.leaf_shape[0]
        if self.devices == 1:
            yield slice(None), slice(None)
            return
        for first in range(0, size, _CHUNK_ROWS):
            ids = self.ids(device, np.arange(first, min(first + _CHUNK_ROWS, size)))
            ids = ids[ids < self.shape[0]]
            yield slice(first, first + len(ids)), ids
