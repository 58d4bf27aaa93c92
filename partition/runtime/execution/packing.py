"""The host's work on a batch of graphs: owners, room and tables, and each value in its rows."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from partition.dsl.listed import Graphs, Listed
from partition.ir.connectivity import SPARE, On, ranges
from partition.ir.dataflow import Dataflow
from partition.ir.halos import Rounds, find_halo, messages_for
from partition.ir.parts import stable_order
from partition.ir.slots import of_lists
from partition.runtime.execution.boundary import Boundary, Make
from partition.runtime.execution.packed import KINDS, Packed, Sizes
from partition.runtime.mesh.devices import PART

# A batch takes earlier sizes, up to this many times what it needs and this many rows more.
_MOST_WASTE, _FREE_ROWS = 1.4, 256


class _Cut:
    """One replica's examples as one graph, divided among its parts."""

    def __init__(self, graphs: Graphs, devices: int) -> None:
        from partition.planning.cut.batches import cut_batch  # imports SciPy and Mt-KaHyPar

        self.graphs, degrees = graphs, graphs.degrees.values
        order, ends = cut_batch(graphs, devices)
        sites, firsts = np.split(order, ends[1:-1]), np.cumsum(degrees) - degrees
        self.rows = sites, [ranges(firsts[own], degrees[own]) for own in sites]
        sources = graphs.columns.values + graphs.degrees.starts[:-1].repeat(graphs.columns.counts)
        self.held = of_lists(sites, len(degrees))
        self.wanted = of_lists([sources[own] for own in self.rows[1]], len(degrees))
        self.messages = messages_for(self.held, self.wanted)

    def write(self, sizes: Sizes, tables: dict[str, np.ndarray]) -> None:
        """Into `[device, ...]` arrays, which hold -1."""
        held, graphs = self.held.widened(sizes.sites), self.graphs
        halo = find_halo(held, self.wanted, self.messages, sizes.rounds)
        tables["send"][:], buffer = halo.send, tables["source_starts"].shape[1] - 1

        def put(name: str, device: int, rows: np.ndarray) -> None:
            tables[name][device, : len(rows)] = rows

        def starts(name: str, device: int, keys: np.ndarray) -> None:
            counts = np.bincount(keys + 1, minlength=tables[name].shape[1])
            np.cumsum(counts, out=tables[name][device])

        for kind, rows, listed in zip(
            KINDS, self.rows, (graphs.degrees, graphs.columns), strict=True
        ):
            of_rows = np.arange(len(listed), dtype=np.int32).repeat(listed.counts)
            for device, own in enumerate(rows):
                put(f"{kind} examples", device, examples := of_rows[own])
                put(f"{kind} numbers", device, own - listed.starts[examples])
                starts(f"{kind} starts", device, examples)
        for device, own in enumerate(self.rows[0]):
            targets = np.arange(len(own), dtype=np.int32).repeat(graphs.degrees.values[own])
            sources = halo.positions[device, : len(targets)]
            order = stable_order(sources, buffer)
            lists = {"sources": sources, "targets": targets, "by_source": order}
            for name, each in (lists | {"readers": targets[order]}).items():
                put(name, device, each)
            starts("starts", device, targets)
            starts("source_starts", device, sources)


class Placed(NamedTuple):
    """For one kind of row: which of the batch's is in each slot of all devices, or -1."""

    rows: np.ndarray
    counts: np.ndarray  # of each example

    def pack(self, x: Any) -> Any:
        xp = x.__array_namespace__()
        return xp.concatenate([x, xp.zeros((1, *x.shape[1:]), x.dtype)])[self.rows]

    def unpack(self, y: Any, on: On) -> list[Any]:
        slots = np.flatnonzero(self.rows >= 0)[::-1]  # an example's first copy is the real one
        places = np.empty(self.counts.sum(), np.int32)
        places[self.rows[slots]] = slots
        return Listed(y[places], self.counts, on).each()


class Packer:
    """It remembers the sizes that it has given out, so that few programs are compiled. They depend
    only on the batches so far, and so are the same in all processes."""

    def __init__(self, flow: Dataflow, boundary: Boundary) -> None:
        self._graphs, self._boundary = flow.graphs, boundary
        self._valued = {x.on.graph.name for x in flow.primitives if x.on and x.data}
        self._known: dict[str, list[Sizes]] = defaultdict(list)

    def __call__(
        self, arrays: Mapping[str, Any], make: Make | None = None
    ) -> tuple[dict[str, Any], dict[On, Placed]]:
        """The graphs and the values on them. With `make`, they are put on their devices."""
        packed, placed = dict[str, Any](), dict[On, Placed]()
        for name, graph in self._graphs.items():
            packed[name], *kinds = self._pack(name, arrays[name])
            placed |= {On(graph, bool(kind)): own for kind, own in enumerate(kinds)}
        packed |= {
            k: placed[x.on].pack(x.values) for k, x in arrays.items() if isinstance(x, Listed)
        }

        if not make or self._boundary.mesh.size == 1:  # then `jit` puts them there sooner
            return packed, placed

        def put(x: np.ndarray, spec: PartitionSpec) -> Any:
            sharding = NamedSharding(self._boundary.mesh, spec)
            dtype = jax.dtypes.canonicalize_dtype(x.dtype)
            return make(x.shape, sharding, x.__getitem__, dtype)

        return {
            k: jax.tree.map(put, x, self._boundary.packed_specs(x)) for k, x in packed.items()
        }, placed

    def _pack(self, name: str, graphs: Graphs) -> tuple[Packed, Placed, Placed]:
        batch, devices = self._boundary.batch(len(graphs)), self._boundary.mesh.shape[PART]
        orders = batch.order.reshape(batch.replicas, batch.size)
        cuts = [_Cut(graphs[x] if batch.replicas > 1 else graphs, devices) for x in orders]
        sizes = self._sizes(name, cuts, batch.size)
        lengths = sizes.lengths(batch.size)
        tables = np.full((batch.replicas, devices, sum(lengths.values())), -1, np.int32)
        for cut, own in zip(cuts, tables, strict=True):
            pieces = np.split(own, np.cumsum([*lengths.values()])[:-1], 1)
            cut.write(sizes, dict(zip(lengths, pieces, strict=True)))
        placed, counts = [], []
        for kind, listed in enumerate([graphs.degrees, graphs.columns]):
            rows = np.full((batch.replicas, devices, sizes[:2][kind]), -1, np.int32)
            for cut, order, slots in zip(cuts, orders, rows, strict=True):
                numbers = ranges(listed.starts[order], listed.counts[order])
                for own, some in zip(slots, cut.rows[kind], strict=True):
                    own[: len(some)] = numbers[some]
            placed.append(Placed(rows.ravel(), listed.counts))
            counts.append(listed.counts[orders].astype(np.int32))
        tables, values = tables.reshape(-1, tables.shape[2]), None
        if name in self._valued:
            values = (
                placed[1].pack(graphs.values.values.astype(np.float32)).reshape(len(tables), -1)
            )
        return Packed(tables, values, np.stack(counts, 1), sizes, batch.total), placed[0], placed[1]

    def _sizes(self, name: str, cuts: list[_Cut], examples: int) -> Sizes:
        """The smallest known ones that serve, or else new ones with spare room."""
        known, messages = self._known[name], [x.messages for x in cuts]
        sites = max(examples + 1, *(x.held.size for x in cuts))
        needed = np.array([sites, max(examples + 1, *(x.wanted.size for x in cuts))])
        near = [
            x
            for x in sorted(known, key=lambda x: x[:2])
            if (needed <= x[:2]).all() and sum(x[:2]) <= _MOST_WASTE * needed.sum() + _FREE_ROWS
        ]
        if found := next((x for x in near if all(map(x.rounds.hold, messages))), None):
            return found
        # Each kind of row has its own remainder, so that a loss's length tells where it lies.
        kinds, first = 2 * len(self._graphs), 2 * [*self._graphs].index(name)
        rows = (needed * SPARE).astype(int) + 16
        rows = near[0][:2] if near else rows + (first + np.arange(2) - rows) % kinds
        rounds, held = known[-1].rounds if known else Rounds(), cuts[0].held.widened(rows[0])
        rounds = rounds.grown(messages, held, generous=True, may_join=False)
        known.append(new := Sizes(int(rows[0]), int(rows[1]), rounds))
        return new
