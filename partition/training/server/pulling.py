"""A replica's side of the kernels that it has only a batch's rows of."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from partition.data import Batch
from partition.runtime.devices import to_parts
from partition.runtime.program import ByLayer, Program
from partition.training.job import Leaves
from partition.training.server.division import Division
from partition.training.server.shards import Rows, with_kernels, with_room, without_kernels

Slots = dict[str, np.ndarray]  # by layer
Pull = Callable[[list[Slots]], list[dict[str, np.ndarray]]]  # from each shard


class Pulling:
    def __init__(self, program: Program, layers: Sequence[str], division: Division) -> None:
        self._inputs = {layer: program.plan.dataflow.lookups[layer] for layer in layers}
        self._layouts: Any = {layer: program.layouts[layer]["kernel"] for layer in layers}
        self._division = division

    def filled(self, leaves: Leaves, batch: Batch, pull: Pull | None) -> Leaves:
        """With the rows that the batch touches, or for compiling with zeros."""
        if not self._inputs:
            return leaves
        found, kernels = pull(self._slots(batch)) if pull else None, {}
        for layer, name in self._inputs.items():
            room, none = batch.arrays[name].values.shape[-1], self._layouts[layer].shape[1]
            rows = [own[layer] for own in found or ()]
            rows = rows or [np.zeros((0, none), np.float32) for _ in self._division.parts]
            kernels[layer] = self._division.leaf(
                layer, "kernel", [with_room(x, room) for x in rows]
            )
        return Leaves._make(with_kernels(group, kernels) for group in leaves)

    def detach(self, gradient: ByLayer, batch: Batch) -> tuple[ByLayer, list[Rows]]:
        """The rest of the gradient, and each shard's rows."""
        slots, rows = self._slots(batch), list[Any]({} for _ in self._division.parts)
        for layer in gradient.keys() & self._inputs:
            for own, at, part in zip(rows, slots, to_parts(gradient[layer]["kernel"]), strict=True):
                own[layer] = at[layer], part[: len(at[layer])]
        return without_kernels(gradient, self._inputs), rows

    def _slots(self, batch: Batch) -> list[Slots]:
        slots: list[Slots] = [{} for _ in self._division.parts]
        for layer, name in self._inputs.items():
            for own, ids in zip(slots, to_parts(batch.arrays[name].ids), strict=True):
                own[layer] = ids[
                    : np.searchsorted(ids, np.int32(self._layouts[layer].leaf_shape[0]))
                ]
        return slots


def summed(batches: Sequence[Rows], dtype: str) -> Rows:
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
