"""A batch of a sparse input as the devices take it: the distinct rows of a kernel that it touches
on each device, and a graph from those to its examples."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from partition.kernels.ragged import Ragged
from partition.runtime.execution.batches import BatchSlice
from partition.runtime.mesh.devices import PART, REPLICA, along
from partition.runtime.weights.hashed import locate


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Compacted:
    """All has room for one number of entries. The padding of `ids` is past the kernel's end."""

    ids: Any  # [part × room]: the slots that each part reads, in order
    graph: Any  # [replica, part, ...]: the arrays of a `Ragged`, end to end
    values: Any  # [replica, part, room]
    shape: tuple[int, int] = field(metadata={"static": True})
    dtype = np.dtype(np.float32)

    def __len__(self) -> int:
        return self.shape[0]

    def specs(self, mesh: Mesh | AbstractMesh) -> "Compacted":
        both = PartitionSpec(*(x if mesh.shape.get(x, 1) > 1 else None for x in (REPLICA, PART)))
        return Compacted(along(mesh, PART).spec, both, both, self.shape)

    def placed(self, mesh: Mesh | AbstractMesh, make: Any) -> "Compacted":
        """`make` is like `jax.make_array_from_callback`."""

        def place(x: np.ndarray, spec: PartitionSpec) -> Array:
            return make(x.shape, NamedSharding(mesh, spec), x.__getitem__, x.dtype)

        return jax.tree.map(place, self, self.specs(mesh))

    def own_graph(self) -> Ragged:
        """On one device."""
        room, whole = len(self.ids), self.graph[0, 0]
        return Ragged(*lax.split(whole, [len(whole) - 5 * room - 1, *[room] * 4, room + 1]))


def room_for(count: int) -> int:
    """One of a few sizes, so that few programs are compiled. A large one is under a third empty."""
    power = 1 << max(count - 1, 255).bit_length()
    if power <= 4096:
        return power << (power.bit_length() + 1) % 2
    return power * 3 // 4 if count <= power * 3 // 4 else power


def compact(x: Any, mesh: Mesh | AbstractMesh) -> Compacted:
    """Of a matrix in CSR format. Repeated ids add up."""
    shape, parts = x.shape, mesh.shape[PART]
    batch = BatchSlice(shape[0], mesh.shape.get(REPLICA, 1))
    x = x[batch.order] if shape[0] % batch.replicas else x
    examples = np.arange(x.shape[0], dtype=np.int32).repeat(np.diff(x.indptr))
    entries = x.indices[: x.nnz], examples, x.data[: x.nnz]
    by_part = [entries]
    if parts > 1:
        owners, slots = locate(entries[0], parts)
        chosen = (np.flatnonzero(owners == part) for part in range(parts))
        by_part = [(slots[own], examples[own], entries[2][own]) for own in chosen]
    graphs = [_Part(*own, batch) for own in by_part]
    room = room_for(max(int(part.most) for part in graphs))
    ids = np.tile(np.arange(room, dtype=np.int32) + -(-shape[1] // parts), (parts, 1))
    graph = np.full((batch.replicas, parts, batch.size + 5 * room + 2), -1, np.int32)
    values = np.zeros((batch.replicas, parts, room), np.float32)
    for number, part in enumerate(graphs):
        ids[number, : len(part.slots)] = part.slots
        for replica in range(batch.replicas):
            part.write(replica, graph[replica, number], values[replica, number])
    return Compacted(ids.ravel(), graph, values, shape)


class _Part:
    """The entries whose rows one device owns, in order of their examples."""

    def __init__(
        self, slots: np.ndarray, examples: np.ndarray, values: np.ndarray, batch: BatchSlice
    ) -> None:
        # NumPy sorts numbers several times as fast as it finds their order.
        keys = slots.astype(np.int64) << 32 | np.arange(len(slots))
        keys.sort()
        self._order, in_order = keys.astype(np.int32), (keys >> 32).astype(np.int32)
        first = np.ones(len(slots), bool)
        first[1:] = in_order[1:] != in_order[:-1]
        self.slots, self._sources = in_order[first], np.empty(len(slots), np.int32)
        self._sources[self._order] = first.cumsum(dtype=np.int32) - 1
        rows = np.arange(batch.size * batch.replicas + 1, dtype=np.int32)
        self._starts = np.searchsorted(examples, rows)
        self._examples, self._values, self._size = examples, values, batch.size
        self.most = max(len(self.slots), np.diff(self._starts[:: batch.size or 1]).max(initial=0))

    def write(self, replica: int, graph: np.ndarray, values: np.ndarray) -> None:
        first, room, order = replica * self._size, len(values), self._order
        starts = self._starts[first : first + self._size + 1]
        low, high = int(starts[0]), int(starts[-1])
        if high - low < len(order):
            order = order[(order >= low) & (order < high)] - low
        sources, targets = self._sources[low:high], self._examples[low:high] - first
        graph[: len(starts)], values[: high - low] = starts - low, self._values[low:high]
        lists = graph[len(starts) : -room - 1].reshape(4, room)
        for to, own in zip(lists, (sources, targets, order, targets[order]), strict=True):
            to[: len(own)] = own
        graph[-room - 1] = 0
        np.bincount(sources, minlength=room).cumsum(dtype=np.int32, out=graph[-room:])
