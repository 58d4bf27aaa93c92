"""Gathers and scatters. Indices that the host can read become positions in a device's buffer."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from partition.ir.slots import Slots, of_lists
from partition.kernels.varying import vary_alike
from partition.tracing.lowering.builder import Builder
from partition.tracing.lowering.operations import Held, Local
from partition.tracing.reading.code import Equation, Var
from partition.tracing.reading.folding import Folder
from partition.tracing.reading.rewrites import COMBINE
from partition.tracing.ways.way import Link, Sign, Stages, Way, identity, over_devices

# An axis this short, such as that of the chemical elements, is a table that every device keeps.
LONGEST_TABLE = 128
# Each device looks this many indices up among its own rows, so they need not be known before.
_FEW_INDICES = 64
_SUMS = {"scatter-add": "sum", "scatter-max": "max", "scatter-min": "min"}
_DROP = lax.GatherScatterMode.FILL_OR_DROP
_NO_PROMISES = {"indices_are_sorted": False, "unique_indices": False}


class _Access(NamedTuple):
    """The axes of a gather or a scatter. Its "rows" are the gather's result, or the updates."""

    sizes: tuple[int, ...]  # of one window of the operand
    indexed: tuple[int, ...]  # the operand's axis for each component of an index
    windows: dict[int, int]  # the rows' axis for each axis of the operand that they keep
    batch: list[int]  # the rows' axis for each axis of the indices
    paired: dict[int, int]  # the operand's axis for each batching axis of the indices
    clips: bool


def _access(e: Equation) -> _Access:
    x, _, rows = e.values[:3]
    kept, dropped, indexed, batching, of_indices = e.params["dimension_numbers"]
    axes = range(len(x.shape))
    windows = dict(zip((a for a in axes if a not in (*dropped, *batching)), kept, strict=True))
    sizes = tuple(rows.shape[windows[a]] if a in windows else 1 for a in axes)
    batch = [a for a in range(len(rows.shape)) if a not in kept]
    mode = e.params["mode"].name
    clips = mode == "CLIP" or (mode == "PROMISE_IN_BOUNDS" and e.name == "gather")
    return _Access(
        sizes, indexed, windows, batch, dict(zip(of_indices, batching, strict=True)), clips
    )


def _name(e: Equation) -> str:
    return e.name.replace("_", "-")


def is_indexing(e: Equation) -> bool:
    return e.name == "gather" or _name(e) in COMBINE


def index_ways(e: Equation) -> Iterator[Way]:
    access, (x, indices), gathers = _access(e), e.inputs[:2], e.name == "gather"

    def axes(operand: int | None, index: int | None, rows: int | None) -> list[int | None]:
        return [operand, index, rows] if gathers else [operand, index, rows, operand]

    for a, b in access.windows.items():
        if access.sizes[a] == x.shape[a] and (a not in access.indexed or access.clips):
            yield Way(e, axes(a, None, b), lengths={"slice_sizes": a} if gathers else {})
    yield from (Way(e, axes(a, i, access.batch[i])) for i, a in access.paired.items())
    free = [i for i in range(len(access.batch)) if i not in access.paired]
    free.sort(key=lambda i: -indices.shape[i])
    picked = [a for a in access.indexed if access.sizes[a] == 1 < x.shape[a]]
    count = indices.size // indices.shape[-1]
    few = [a for a in picked if count <= min(_FEW_INDICES, x.shape[a] // 4)]
    yield from (_Lookup(e, axes(a, None, None), access) for a in few)
    along = [
        (_Gather if gathers else _Scatter)(e, axes(a, None, access.batch[i]), access, i, folded=1)
        for a in picked
        for i in free
        if indices.origin is not None and a not in few
    ]
    for way in along:
        way.sign = Sign.GRAPH if way.length > LONGEST_TABLE else Sign.NONE
    yield from (way for way in along if way.sign is Sign.GRAPH)
    for i in free if gathers or _name(e) in _SUMS else ():
        sign = Sign.INDICES if indices.shape[i] > _FEW_INDICES else Sign.NONE
        yield (Way if gathers else _Spread)(e, axes(None, i, access.batch[i]), sign=sign)
    yield from (way for way in along if way.sign is Sign.NONE)


def reads_unknown_sites(e: Equation) -> bool:
    """Whether it would be a graph, if the host could read its indices."""
    if not is_indexing(e) or e.inputs[1].origin is not None:
        return False
    x, indices = e.inputs[:2]
    lengths = [x.shape[a] for a in _access(e).indexed]
    many = indices.size > _FEW_INDICES * indices.shape[-1]
    return many and any(n > LONGEST_TABLE or n in indices.shape[:-1] for n in lengths)


@dataclass
class _Gather(Way):
    access: _Access
    along: int  # the divided axis of the indices

    @property
    def axis(self) -> int:
        return self.axes[0] or 0

    @property
    def length(self) -> int:
        return self.e.inputs[0].shape[self.axis]

    @property
    def _changes(self) -> bool:
        return bool(self.e.inputs[1].origin)

    def _indices(self, fold: Folder) -> tuple[np.ndarray, int]:
        """With the divided axis first, and -1 where out of range; and the sites' component."""
        if (key := self.key) not in fold.derived:
            x, indices = self.e.inputs[:2]
            most = np.subtract(x.shape, self.access.sizes)[[*self.access.indexed]]
            given = np.moveaxis(fold(indices), self.along, 0).astype(np.int64)
            inside = np.clip(given, 0, most)
            inside = inside if self.access.clips else np.where(inside == given, inside, -1)
            fold.derived[key] = inside.astype(np.int32)
        return fold.derived[key], self.access.indexed.index(self.axis)

    def links(self, fold: Folder) -> Iterator[Link]:
        indices, component = self._indices(fold)
        sites = indices[..., component].reshape(len(indices), -1)
        rows = np.arange(len(sites), dtype=np.int32).repeat(sites.shape[1])
        read, columns = sites.ravel() >= 0, sites.ravel()
        kind: Any = {"graph": True, "writes": self.e.name != "gather", "changes": self._changes}
        yield Link(len(sites), self.length, rows[read], columns[read], **kind)

    @property
    def key(self) -> Any:
        """Equal for ways that have the same indices."""
        x, indices = self.e.inputs[:2]
        most = tuple(x.shape[a] - self.access.sizes[a] for a in self.access.indexed)
        return indices, self.along, self.access.indexed.index(self.axis), most, self.access.clips

    def _wanted(self, b: Builder, work: Slots) -> Slots:
        if (key := ("wanted", work, self.key)) not in b.known:
            indices, component = self._indices(b.fold)
            sites = indices[..., component].reshape(len(indices), -1)[work.table]
            sites[~work.real] = -1
            changes = self._changes or work.changes
            b.known[key] = Slots(sites.reshape(b.devices, -1), self.length, changes)
        return b.known[key]

    def _table(self, b: Builder, work: Slots, positions: np.ndarray) -> Local:
        if (key := (id(positions), work, self.key)) not in b.known:
            (indices, component), several = self._indices(b.fold), len(self.access.indexed) > 1
            shape = *work.table.shape, *indices.shape[1:]
            table = indices[work.table] if several else np.empty(shape, np.int32)
            table[..., component] = positions.reshape(shape[:-1])
            b.known[key] = b.table(np.moveaxis(table, 1, 1 + self.along)), positions
        return b.known[key][0]

    @property
    def rows(self) -> int:
        return self.e.inputs[1].shape[self.along]

    @property
    def by_rows(self) -> list[tuple[Var, int]]:
        return [(x, self.axes[2] or 0) for x in self.e.inputs[2:]]

    def lower(self, b: Builder) -> None:
        self.stages(b).at_once()

    def stages(self, b: Builder) -> Stages:
        x, indices, y = self.e.values
        work = b.slots(indices.shape[self.along])
        positions, pieces = b.buffer(x, self.axis, self._wanted(b, work))
        buffer = b.joined(self.axis, pieces)
        mode: dict[str, Any] = {"mode": lax.GatherScatterMode.CLIP} if self.access.clips else {}

        def step(_: Any, table: Local) -> None:
            b.bind([buffer, table], [b.define(y, self.axes[2])], **_NO_PROMISES, **mode)

        return Stages(None, self._table(b, work, positions), self.along, step)


class _Scatter(_Gather):
    """Sums are made where the updates lie, so that one row travels for each site of a halo.
    Other updates go to the owners of their sites, in their order."""

    adds_up = True

    @property
    def rows(self) -> int:
        return super().rows if _name(self.e) in _SUMS else 0

    def stages(self, b: Builder) -> Stages:
        (x, indices, updates, y), a = self.e.values, self.axis
        work, slots, how = (
            b.slots(indices.shape[self.along]),
            b.slots(self.length),
            _SUMS.get(_name(self.e)),
        )
        if not how:
            (link,) = self.links(b.fold)
            owners = slots.owners[link.columns]
            work = of_lists(
                [np.unique(link.rows[owners == d]) for d in range(b.devices)], work.length
            )
            work = b.room.slots(self.e, work) if self._changes or slots.changes else work
        wanted, own = self._wanted(b, work), b.get(x, a)
        if not how:
            here = slots.owners[wanted.table] == np.arange(b.devices)[:, None]
            wanted = Slots(np.where(here, wanted.table, -1), self.length, wanted.changes)
        halo = b.halo_of(slots, wanted)
        extra = halo.send.shape[1]
        if extra:
            widths = [(0, extra * (i == a), 0) for i in range(len(x.shape))]
            fill = np.array(identity(how or "", x.dtype), x.dtype)
            run = partial(lax.pad, padding_value=fill, padding_config=widths)
            own = b.emit("pad", run, [own], own.resized(a, slots.size + extra))

        def step(before: Local, table: Local) -> Local:
            inputs = [before, table, b.get(updates, self.axes[2], None if how else work)]
            b.bind(inputs, [sums := Local(own.shape, y.dtype)], mode=_DROP, **_NO_PROMISES)
            return sums

        def finish(sums: Local) -> None:
            if extra:
                spans = (0, 0, slots.size), (0, slots.size, slots.size + extra)
                pieces = [b.joined(a, [sums], [span]) for span in spans]
                sums = b.send_back(self.e.name[-3:], halo, a, *pieces)
            b.held[y] = Held(sums, a, slots)

        return Stages(own, self._table(b, work, halo.positions), self.along, step, finish)


class _Spread(Way):
    """Each device scatters its own updates into a whole array, and those are then combined."""

    @property
    def rows(self) -> int:
        return self.e.inputs[1].shape[self.axes[1] or 0]

    def lower(self, b: Builder) -> None:
        self.stages(b).at_once()

    def stages(self, b: Builder) -> Stages:
        (x, indices, updates, y), how = self.e.values, _SUMS[_name(self.e)]
        fill = identity(how, x.dtype)

        def step(before: Local, _: Any) -> Local:
            rows = b.get(indices, self.axes[1], fill=0), b.get(updates, self.axes[2], fill=fill)
            b.bind([before, *rows], [own := Local(y.shape, y.dtype)], **_NO_PROMISES)
            return own

        def finish(own: Local) -> None:
            inputs = [b.whole(x), over_devices(b, how, own)]
            b.emit("add", COMBINE[_name(self.e)], inputs, b.define(y))

        return Stages(b.full(x, fill), None, 0, step, finish)


@dataclass
class _Lookup(Way):
    """For a few indices, such as those of a wave's sources and receivers."""

    access: _Access

    def lower(self, b: Builder) -> None:
        e, access, a = self.e, self.access, self.axes[0] or 0
        x, y, component = e.inputs[0], e.outputs[0], access.indexed.index(a)
        most = np.subtract(x.shape, access.sizes)[[*access.indexed]].astype(np.int32)

        def run(rows: Any, own: Any, indices: Any, *updates: Any) -> Any:
            wide = indices.astype(jnp.promote_types(indices.dtype, jnp.int32))
            inside = jnp.clip(wide, 0, jnp.broadcast_to(most, wide.shape))
            valid = (inside == wide).all(-1) | access.clips
            equal = inside[..., component, None] == jnp.broadcast_to(
                rows, (*valid.shape, len(rows))
            )
            local = inside.at[..., component].set(equal.argmax(-1).astype(inside.dtype))
            local = jnp.where((equal.any(-1) & valid)[..., None], local, -1)
            if updates:
                return e.bind(*vary_alike(own, local, *updates), mode=_DROP, **_NO_PROMISES)
            # One device gives what stands for an index that is out of range, and the others zeros.
            (found,) = e.bind(*vary_alike(own, local), mode=_DROP, fill_value=0, **_NO_PROMISES)
            if access.clips:
                return found
            outside = lax.broadcast_in_dim(~valid & (rows == 0).any(), found.shape, access.batch)
            return jnp.where(outside, np.array(e.params["fill_value"], found.dtype), found)

        inputs = [b.table(b.slots(x.shape[a]).table), *self.operands(b)]
        own = b.emit(e.name, run, inputs, b.define(y, self.axes[-1]))
        if e.name == "gather":
            b.held[y] = Held(b.total(own))
