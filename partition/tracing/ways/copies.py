"""Operations that only move values. Each tells its connectivity by its effect on row numbers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from partition.ir.slots import Slots
from partition.tracing.lowering.builder import FEW_ROWS, Builder
from partition.tracing.lowering.operations import Held, Local, replaced
from partition.tracing.reading.code import Equation, Var
from partition.tracing.reading.folding import Folder
from partition.tracing.ways.rows import alike, with_entry
from partition.tracing.ways.way import Link, Sign, Way

COPIES = {"slice", "rev", "pad", "concatenate"}


def copy_ways(e: Equation) -> Iterator[Way]:
    (y,), p = e.outputs, e.params
    for a, length in enumerate(y.shape):
        old = e.inputs[0].shape[a]
        if e.name == "slice":
            same = old == length
        elif e.name == "pad":
            same = not any(p["padding_config"][a])
        else:
            same = a not in p.get("dimensions", [p.get("dimension")])
        if same:
            yield alike(e, a, **({"limit_indices": a} if e.name == "slice" else {}))
            continue
        longest = max(x.shape[a] for x in e.values if x.shape)
        axes = [
            a if x.shape and (x.shape[a] > FEW_ROWS or 2 * x.shape[a] > longest) else None
            for x in e.values
        ]
        shifts = e.name in ("slice", "pad") and 4 * min(old, length) >= 3 * longest > 3 * FEW_ROWS
        yield _Copy(e, axes, a, sign=Sign.SHIFT if shifts else Sign.NONE)


@dataclass
class _Copy(Way):
    """A slice or a reversal gives new numbers to rows that stay where they are."""

    axis: int

    def _targets(self) -> Iterator[tuple[Var, np.ndarray]]:
        """For each row of each operand, its row in the result, or -1."""
        e, a, offset = self.e, self.axis, 0
        for x in e.inputs[: 1 if e.name == "pad" else None]:
            rows = np.arange(x.shape[a])
            if e.name == "slice":
                stride = e.params["strides"][a] if e.params["strides"] else 1
                rows, between = divmod(rows - e.params["start_indices"][a], stride)
                rows[between > 0] = -1
            elif e.name == "pad":
                low, _, interior = e.params["padding_config"][a]
                rows = low + rows * (interior + 1)
            else:
                rows = rows[::-1] if e.name == "rev" else rows + offset
            offset += len(rows)
            yield x, np.where((rows >= 0) & (rows < e.outputs[0].shape[a]), rows, -1)

    def links(self, fold: Folder) -> Iterator[Link]:
        for x, rows in self._targets():
            lengths = self.e.outputs[0].shape[self.axis], x.shape[self.axis]
            yield Link(*lengths, rows[rows >= 0], np.flatnonzero(rows >= 0))

    def lower(self, b: Builder) -> None:
        e, a = self.e, self.axis
        if e.name in ("pad", "concatenate"):
            return self._assemble(b)
        ((x, rows),), (y,) = self._targets(), e.outputs
        if b.held[x].axis != a:
            return Way(e, [None, None]).lower(b)
        local, _, slots = b.held[x]
        assert slots is not None
        if e.name == "rev":
            changed: dict[str, Any] = {
                "dimensions": tuple(x for x in e.params["dimensions"] if x != a)
            }
        else:
            strides = {"strides": 1} if e.params["strides"] else {}
            changed = with_entry(e, a, start_indices=0, limit_indices=slots.size, **strides)
        b.bind([local], [b.define(y, a, slots.mapped(rows, y.shape[a]))], **changed)

    def _assemble(self, b: Builder) -> None:
        e, a, (y,) = self.e, self.axis, self.e.outputs
        slots, pieces = b.slots(y.shape[a]), list[Local]()
        positions = np.full(slots.table.shape, -1)
        for x, rows in self._targets():
            sources = np.full(slots.length, -1)
            sources[rows[rows >= 0]] = np.flatnonzero(rows >= 0)
            wanted = slots.mapped(sources, x.shape[a])
            found, own = b.buffer(x, a, wanted)
            positions = np.where(wanted.real, found + sum(x.shape[a] for x in pieces), positions)
            pieces += own
        joined = b.take(a, positions, pieces, any(b.changes(x, slots) for x in e.inputs))
        if e.name == "concatenate":
            b.held[y] = Held(joined, a, slots)
            return
        fill = b.whole(e.inputs[1])
        inputs = [b.mask(joined, a, wanted, fill), fill]
        b.bind(inputs, [b.define(y, a)], **with_entry(e, a, padding_config=(0, 0, 0)))


def reshape_ways(e: Equation) -> Iterator[Way]:
    """An axis can stay divided if it is a factor of an axis on the other side."""
    old, new = (_spans(x.shape) for x in e.values)
    for i, before in old.items():
        for j, after in new.items():
            if before == after:
                yield Way(e, [i, j], lengths={"new_sizes": j})
            for merges, (inner, outer) in enumerate([(after, before), (before, after)]):
                if inner != outer and inner[0] % outer[0] == 0 and outer[1] % inner[1] == 0:
                    around = outer[1] // inner[1], inner[0] // outer[0]
                    yield _Reshape(e, [i, j], bool(merges), around)


def _spans(shape: tuple[int, ...]) -> dict[int, tuple[int, int]]:
    """Each axis' stride, and that of the axis before it."""
    return {
        a: (math.prod(shape[a + 1 :]), math.prod(shape[a:])) for a, n in enumerate(shape) if n > 1
    }


@dataclass
class _Reshape(Way):
    merges: bool
    around: tuple[int, int]

    @property
    def _length(self) -> int:
        """Of the axis that is a factor of the other."""
        side = int(not self.merges)
        axis: Any = self.axes[side]
        return self.e.values[side].shape[axis]

    def links(self, fold: Folder) -> Iterator[Link]:
        rows = np.arange(self._length * math.prod(self.around), dtype=np.int32)
        columns = rows // self.around[1] % self._length
        yield Link(len(rows), self._length, rows, columns, nested=self.around)

    def lower(self, b: Builder) -> None:
        (x, y), (i, j), short = self.e.values, self.axes, b.slots(self._length)
        if (key := (short, self.around)) not in b.known:
            b.known[key] = short.nested(*self.around)
        long: Slots = b.known[key]
        before, after = (short, long) if self.merges else (long, short)
        assert j is not None
        sizes = replaced(y.shape, j, after.size)
        b.bind([b.get(x, i, before)], [b.define(y, j, after)], new_sizes=sizes)
