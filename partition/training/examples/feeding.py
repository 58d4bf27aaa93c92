"""Puts a batch on the devices, so that none holds more of an input or a label than it needs.

A loss gets ordinary arrays, which lie in slabs like the network's outputs. An input is also fed in
its own layout, which the network uses if the loss passes the array on unchanged.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from partition.data import Batch, Batches, Position
from partition.dsl.inputs import is_sparse
from partition.dsl.listed import Graphs, Listed
from partition.ir.layouts import WHOLE
from partition.ir.slabs import Slabs
from partition.runtime.execution.boundary import Fed, Make
from partition.runtime.execution.compacted import compact
from partition.runtime.execution.packing import Packer
from partition.runtime.execution.program import Program
from partition.runtime.mesh.devices import REPLICA, spans_processes
from partition.runtime.mesh.processes import check_alike
from partition.runtime.network import Feeds


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _InSlabs:
    padded: Array
    fed: Fed | None
    slabs: Slabs = field(metadata={"static": True})


class Feeder:
    def __init__(self, program: Program) -> None:
        step, devices, self._boundary = program.plan.step, program.plan.devices, program.boundary
        self._inputs = {
            name: x for name, x in step.inputs.items() if x.layout != WHOLE and not x.node.on
        }
        self._slabs = [output.slabs for output in step.outputs.values() if output.slabs]
        self._slabs += [Slabs(x.node.grid, devices) for x in self._inputs.values()]
        if program.mesh.explicit_axes:  # there a split would show in an array's type
            self._slabs = []
        flow = program.plan.dataflow
        # All replicas update the rows that any of them touches, and have one size of graph.
        self._reads_all, self._packer = (
            bool(flow.lookups or flow.graphs),
            Packer(flow, self._boundary),
        )
        self._pieces: list[tuple[int, dict[str, np.ndarray]]] = []

    def load(self, batches: Batches, position: Position) -> Batch:
        """A process reads only the rows of its own replicas."""
        total = batches.rows(position)
        own = self._own_rows(total)
        first, last = min(rows.start for rows in own), max(rows.stop for rows in own)
        if self._reads_all:
            first, last = 0, total
        batch = batches.read(position, slice(first, last))
        if spans_processes(self._boundary.mesh):
            self._pieces = []
            for rows in own:
                read = slice(rows.start - first, rows.stop - first)
                arrays = {name: _plain(x[read]) for name, x in batch.arrays.items()}
                self._pieces.append((rows.start, arrays))
        return self.place(batch, total, first)

    def check_alike(self) -> None:
        """That processes have read the same values for the latest batch."""
        if self._pieces:
            check_alike(self._pieces)

    def place(
        self, batch: Batch, total: int, first: int = 0, make: Make = jax.make_array_from_callback
    ) -> Batch:
        """`batch` has the rows from `first` on, of `total`."""
        mesh, given = self._boundary.mesh, batch.arrays
        matrices = {id(x): x for x in given.values() if is_sparse(x)}  # one may have two names
        done = {key: compact(x, mesh).placed(mesh, make) for key, x in matrices.items()}
        done |= {id(given[name]): x for name, x in self._packer(given, make)[0].items()}
        arrays = {
            k: done[id(x)] if id(x) in done else self._place(k, x, total, first, make)
            for k, x in given.items()
        }
        return batch._replace(arrays=arrays)

    def _place(self, name: str, x: np.ndarray, total: int, first: int, make: Make) -> Any:
        def rows(index: Any) -> np.ndarray:
            # It must not call itself: that cycle would keep the batch until Python next collects.
            if not isinstance(index, slice):
                if not (len(index) and (np.diff(index) == 1).all()):
                    return x[index - first]
                index = slice(index[0], index[-1] + 1)
            start, stop, _ = index.indices(total)
            return x[start - first : stop - first]

        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        grids = (each for each in self._slabs if x.shape[1 : 1 + len(each.grid)] == each.grid)
        if not (slabs := next(grids, None)):
            return make((total, *x.shape[1:]), self._sharding(total), lambda i: rows(i[0]), dtype)

        def slab(index: Any) -> np.ndarray:
            own = rows(index[0])[(slice(None), *index[1:])]
            lacking = [0] * x.ndim
            lacking[1 + slabs.axis] = slabs.thickness - own.shape[1 + slabs.axis]
            return np.pad(own, [(0, n) for n in lacking]) if any(lacking) else own

        shape = total, *slabs.window.grid, *x.shape[1 + len(slabs.grid) :]
        padded = make(shape, self._sharding(total, 1 + slabs.axis), slab, dtype)
        value = self._inputs.get(name)
        fed = self._boundary.feed(value, rows, total, dtype, make) if value else None
        return _InSlabs(padded, fed, slabs)

    def _sharding(self, total: int, slabs: int | None = None) -> NamedSharding:
        even = total % self._boundary.batch(total).replicas == 0
        return self._boundary.sharding(slabs, *[REPLICA] * even)

    def _own_rows(self, total: int) -> list[slice]:
        """Of each of this process's devices."""
        if not spans_processes(self._boundary.mesh):
            return [slice(0, total)]
        indices: Any = self._sharding(total).addressable_devices_indices_map((total,)).values()
        return [slice(*index[0].indices(total)[:2]) for index in indices]


def _plain(x: Any) -> np.ndarray:
    x = x.columns if isinstance(x, Graphs) else x
    return x.values if isinstance(x, Listed) else x.indices if is_sparse(x) else x


def abstract(
    shape: tuple[int, ...], sharding: NamedSharding, _: Callable[..., Any], dtype: Any
) -> Any:
    """For `Feeder.place`, to compile a step without any data."""
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def unpack(arrays: dict[str, Any]) -> tuple[dict[str, Array], Feeds]:
    """Within a step: the ordinary arrays of a placed batch, and the inputs that were fed."""
    divided = {name: x for name, x in arrays.items() if isinstance(x, _InSlabs)}
    ordinary = arrays | {name: x.slabs.unpadded(x.padded, 1) for name, x in divided.items()}
    fed = {name: (ordinary[name], x.fed) for name, x in divided.items() if x.fed is not None}
    return ordinary, Feeds(fed)
