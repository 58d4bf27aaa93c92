"""Convolutions and pools, and their gradients. Each device works on a slab and its halo."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from partition.ir.slots import Slots, slabs
from partition.tracing.lowering.builder import Builder
from partition.tracing.lowering.operations import Held, Local
from partition.tracing.reading.code import Equation
from partition.tracing.ways.rows import alike, with_entry
from partition.tracing.ways.way import Sign, Total, Way, flops, identity

POOLS = {"reduce_window_sum", "reduce_window_max", "reduce_window_min", "reduce_window"}
POOLS |= {"select_and_gather_add", "select_and_scatter_add"}


class _Slide(NamedTuple):
    """Row r of `rows` reads `extent` positions from `r * step - low` on. The rows of the source,
    which has `length`, stand `gap` positions apart."""

    rows: int
    step: int
    extent: int
    low: int
    gap: int
    length: int

    def divide(self, devices: int) -> tuple[Slots, Slots, tuple[int, int]]:
        """Each device's rows, the source's rows that they read, and the padding around those."""
        own = slabs(self.rows, devices)
        ends = np.cumsum(own.real.sum(1))
        starts = ends - own.real.sum(1)
        aligned = starts - starts % self.gap  # so that all devices have the same padding
        rows = aligned[:, None] + np.arange((ends - aligned).max())
        work = Slots(
            np.where((rows >= starts[:, None]) & (rows < ends[:, None]), rows, -1), self.rows
        )
        span, before = (work.size - 1) * self.step + self.extent, self.low % self.gap
        first = (aligned * self.step - self.low + before) // self.gap
        read = first[:, None] + np.arange(max((span - 1 - before) // self.gap + 1, 1))
        reach = (ends - 1) * self.step - self.low + self.extent
        needed = (read >= 0) & (read < self.length) & (read * self.gap < reach[:, None])
        wanted = Slots(np.where(needed & (ends > starts)[:, None], read, -1), self.length)
        return work, wanted, (before, span - before - (wanted.size - 1) * self.gap - 1)


def convolution_ways(e: Equation) -> Iterator[Way]:
    p, (x, w, y) = e.params, e.values
    (batch, features, *xs), (outputs, inputs, *ws), (examples, made, *ys) = p["dimension_numbers"]
    for i, axes in enumerate(zip(xs, ws, ys, strict=True)):
        sizes, steps = (
            (y.shape[axes[2]], w.shape[axes[1]]),
            (p["window_strides"][i], p["rhs_dilation"][i]),
        )
        # In a kernel's gradient the kernel is the long one, and the result is a sum over it.
        sums = sizes[1] > sizes[0]
        extent = (sizes[not sums] - 1) * steps[not sums] + 1
        source = p["padding"][i][0], p["lhs_dilation"][i], x.shape[axes[0]]
        slide = _Slide(sizes[sums], steps[sums], extent, *source)
        divided = [axes[0], axes[1], None] if sums else [axes[0], None, axes[2]]
        yield _Convolution(e, divided, i, slide, sign=Sign.WINDOW)
    if p["batch_group_count"] == 1:
        yield Way(e, [batch, None, examples], sign=Sign.WINDOW)
        if p["feature_group_count"] == 1:
            yield Way(e, [None, outputs, made])
    if p["feature_group_count"] == 1:
        yield Total(e, [features, inputs, None])


@dataclass
class _Convolution(Way):
    position: int  # among the window's axes
    slide: _Slide

    windowed = True

    def lower(self, b: Builder) -> None:
        (x, w, y), (work, wanted, padding) = self.e.values, self.slide.divide(b.devices)
        inputs = [b.get(x, self.axes[0], wanted, 0), b.get(w, self.axes[1], work, 0)]
        own = b.define(y, self.axes[2], work)
        changed = with_entry(self.e, self.position, padding=padding)
        b.bind(inputs, [own], flops(self.e, inputs, own), **changed)
        if self.sums:
            b.held[y] = Held(b.total(own))


def pool_ways(e: Equation) -> Iterator[Way]:
    p, scatters = e.params, e.name == "select_and_scatter_add"
    x, pooled = (e.inputs[1], e.inputs[0]) if scatters else (e.inputs[0], e.outputs[0])
    ones = (1,) * len(x.shape)
    for a, length in enumerate(x.shape):
        extent = (p["window_dimensions"][a] - 1) * p.get("window_dilation", ones)[a] + 1
        source = p["padding"][a][0], p.get("base_dilation", ones)[a], length
        slide, same = _Slide(pooled.shape[a], p["window_strides"][a], extent, *source), alike(e, a)
        if slide == (length, 1, 1, 0, 1, length):
            yield same
        elif slide.rows > 1:
            yield (_Unpool if scatters else _Pool)(e, same.axes, a, slide, sign=Sign.WINDOW)


@dataclass
class _Pool(Way):
    axis: int
    slide: _Slide

    windowed = True

    def _fills(self, b: Builder) -> list[Any]:
        """What stands in the padding of each array that is pooled."""
        e, dtype = self.e, self.e.inputs[-1].dtype
        if e.name == "reduce_window":
            return [*map(b.whole, e.inputs[len(e.outputs) :])]
        if select := e.params.get("select_prim"):
            return [0, identity("max" if select.name == "ge" else "min", dtype)]
        return [identity(e.name[-3:], dtype)]

    def lower(self, b: Builder) -> None:
        e, a, (work, wanted, padding) = self.e, self.axis, self.slide.divide(b.devices)
        fills = self._fills(b)
        inputs = [b.get(x, a, wanted, fill) for x, fill in zip(e.inputs, fills, strict=False)]
        inputs += map(b.whole, e.inputs[len(inputs) :])
        b.bind(
            inputs, [b.define(y, a, work) for y in e.outputs], **with_entry(e, a, padding=padding)
        )


class _Unpool(_Pool):
    """A maximum's gradient. What falls on a device's halo is added to its owner's rows."""

    def lower(self, b: Builder) -> None:
        e, a, (work, wanted, padding) = self.e, self.axis, self.slide.divide(b.devices)
        (source, x), (y,), slots = e.inputs, e.outputs, b.slots(self.slide.length)
        inputs = [b.get(source, a, work, 0), b.get(x, a, wanted, self._fills(b)[1])]
        sums = Local(inputs[1].shape, y.dtype)
        b.bind(inputs, [sums], **with_entry(e, a, padding=padding))
        halo = b.halo_of(slots, wanted)
        places = np.full((b.devices, slots.size + halo.send.shape[1]), -1)
        devices, rows = np.nonzero(wanted.real)
        places[devices, halo.positions[wanted.real]] = rows

        def picked(places: np.ndarray) -> Local:
            return b.mask(b.take(a, places, [sums]), a, Slots(places, wanted.size), 0)

        own = picked(places[:, : slots.size])
        if halo.messages:
            own = b.send_back("add", halo, a, own, picked(places[:, slots.size :]))
        b.held[y] = Held(own, a, slots)
