"""A replica's side of the kernels that it has only a batch's rows of."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from partition.data import Batch
from partition.runtime.execution.program import ByLayer, Program
from partition.runtime.mesh.devices import every_part, from_parts, own_parts, to_parts
from partition.training.job import Leaves
from partition.training.server.division import Division
from partition.training.server.shards import SparseRows, with_kernels, with_room, without_kernels

Slots = dict[str, np.ndarray]  # by layer
Pull = Callable[[list[Slots]], list[dict[str, np.ndarray]]]  # from each shard


class Pulling:
    """One that `keeps` its rows until it is told to `forget` them has each as it was at the last
    fetch, but for the pushes of other replicas."""

    def __init__(
        self, program: Program, layers: Sequence[str], division: Division, keeps: bool
    ) -> None:
        self._inputs = {layer: program.plan.dataflow.lookups[layer] for layer in layers}
        self._layouts: Any = {layer: program.layouts[layer]["kernel"] for layer in layers}
        self._mesh, self._single, self._keeps = program.mesh, division.single, keeps
        self._parts = range(program.plan.devices) if self._single else own_parts(self._mesh)
        self._kept: list[dict[str, Any]] = [{} for _ in division.shards]  # like `SparseRows`

    def filled(
        self,
        leaves: Leaves,
        batch: Batch,
        pull: Pull | None,
        unpushed: Sequence[list[SparseRows]] = (),
    ) -> Leaves:
        """With the rows that the batch touches, or for compiling with zeros."""
        if not self._inputs:
            return leaves
        slots = {layer: self._slots(layer, batch) for layer in self._inputs} if pull else {}
        found, kernels = self._rows(slots, pull, unpushed) if pull else None, {}
        for layer, name in self._inputs.items():
            room, width = batch.arrays[name].values.shape[-1], self._layouts[layer].shape[1]
            rows = [np.zeros((0, width), np.float32)] * len(self._parts)
            if found and self._single:
                rows = np.split(found[0][layer], np.cumsum([*map(len, slots[layer][:-1])]))
            elif found:
                rows = [own[layer] for own in found]
            padded = {part: with_room(x, room) for part, x in zip(self._parts, rows, strict=True)}
            kernels[layer] = from_parts(self._mesh, (room, width), padded.__getitem__)
        return Leaves._make(with_kernels(group, kernels) for group in leaves)

    def detach(self, gradient: ByLayer, batch: Batch) -> tuple[ByLayer, list[SparseRows]]:
        """The rest of the gradient, and each shard's rows."""
        rows = list[Any]({} for _ in self._kept)
        for layer in filter(gradient.__contains__, self._inputs):
            slots = self._slots(layer, batch)
            parts = zip(slots, self._split(gradient[layer]["kernel"]), strict=True)
            values = [part[: len(at)] for at, part in parts]
            values = [np.concatenate(values)] if self._single else values
            for own, at, x in zip(rows, self._by_shard(layer, slots), values, strict=True):
                own[layer] = at, x
        return without_kernels(gradient, self._inputs), rows

    def descend(self, gradient: list[SparseRows], rate: float) -> None:
        """A step of SGD on the rows that it keeps."""
        for kept, own in zip(self._kept, gradient, strict=True):
            for layer in kept.keys() & own.keys():
                (slots, rows), (at, values) = kept[layer], own[layer]
                rows[np.searchsorted(slots, at)] -= rate * values

    def forget(self) -> None:
        self._kept = [{} for _ in self._kept]

    def _rows(
        self, slots: dict[str, list[np.ndarray]], pull: Pull, unpushed: Sequence[list[SparseRows]]
    ) -> list[dict[str, np.ndarray]]:
        by_layer = (self._by_shard(layer, own) for layer, own in slots.items())
        wanted = [dict(zip(slots, own, strict=True)) for own in zip(*by_layer, strict=True)]
        if not self._keeps:
            return pull(wanted)
        lacking: list[Slots] = [{} for _ in wanted]
        for shard, kept in enumerate(self._kept):
            for layer, at in wanted[shard].items():
                # Rows with a gradient from before the fetch are taken before that is pushed.
                due = [each[shard][layer][0] for each in unpushed if layer in each[shard]]
                held = kept[layer][0] if layer in kept else at[:0]
                lacking[shard][layer] = np.setdiff1d(np.concatenate([at, *due]), held)
        for kept, asked, new in zip(self._kept, lacking, pull(lacking), strict=True):
            for layer, at in asked.items():
                held, rows = kept.get(layer, (at[:0], new[layer][:0]))
                where = np.searchsorted(held, at)
                kept[layer] = np.insert(held, where, at), np.insert(rows, where, new[layer], 0)
        return [
            {layer: rows[np.searchsorted(held, own[layer])] for layer, (held, rows) in kept.items()}
            for kept, own in zip(self._kept, wanted, strict=True)
        ]

    def _slots(self, layer: str, batch: Batch) -> list[np.ndarray]:
        """For each of the parts."""
        end = np.int32(self._layouts[layer].leaf_shape[0])
        parts = self._split(batch.arrays[self._inputs[layer]].ids)
        return [ids[: np.searchsorted(ids, end)] for ids in parts]

    def _split(self, array: Any) -> list[np.ndarray]:
        return [*every_part(array)] if self._single else to_parts(array)

    def _by_shard(self, layer: str, slots: list[np.ndarray]) -> list[np.ndarray]:
        if not self._single:
            return slots
        size = self._layouts[layer].leaf_shape[0]
        return [np.concatenate([at + part * size for part, at in enumerate(slots)])]


def summed(batches: Sequence[SparseRows], dtype: str) -> SparseRows:
    """Of one shard."""
    total = {}
    for layer in batches[0] if batches else ():
        slots, rows = map(np.concatenate, zip(*(own[layer] for own in batches), strict=True))
        if len(batches) > 1:
            slots, where = np.unique(slots, return_inverse=True)
            each, rows = rows, np.zeros((len(slots), rows.shape[1]), rows.dtype)
            np.add.at(rows, where, each)
        total[layer] = slots, rows.astype(jnp.dtype(dtype), copy=False)
    return total
