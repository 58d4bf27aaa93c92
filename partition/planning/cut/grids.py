"""Geometric cuts: a grid is cut into slabs along its first axis, and each slab along the next.

Slabs may hold different numbers of devices and a cut may have one step in it, so any device count
balances any grid to within one site. Every layer takes the same cuts, as fractions of its own grid,
which keeps a device's parts above one another.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from partition.ir.connectivity import Window
from partition.ir.parts import even_bounds

# Receiving a site costs as much as this many copies of one that is on the device already.
COPIES_FOR_A_MESSAGE = 100

# For each slab, its own cuts along the remaining axes. A device is a slab with none.
Cuts = tuple["Cuts", ...]


def choose_cuts(windows: Sequence[tuple[Window, float]], devices: int) -> Cuts:
    """The cuts with the least halo, for windows of one rank, each with a halo site's cost."""
    rank = len(windows[0][0].axes)
    # What one cut across the whole grid moves, and what wrapped borders add once an axis is cut.
    across, wrapped = [0.0] * rank, [0.0] * rank
    for window, cost in windows:
        inputs = np.prod([float(axis.inputs) for axis in window.axes])
        for a, axis in enumerate(window.axes):
            # At least half a site, since successive layers' cuts seldom meet exactly.
            depth = min(max(axis.extent - axis.stride, 0.5), axis.inputs)
            across[a] += cost * depth * inputs / axis.inputs
            wrapped[a] += cost * depth * inputs / axis.inputs * axis.wraps
    longest = np.max([window.grid for window, _ in windows], axis=0)

    def halo(a: int, count: int, slabs: int) -> float:
        """Of `count` devices on the axes from `a` on. A slab's own cuts are as wide as it is."""
        total = (slabs - 1) * across[a] + (slabs > 1) * wrapped[a]
        if a < rank - 1:
            size, larger = divmod(count, slabs)
            for many, each in ((larger, size + 1), (slabs - larger, size)):
                total += many * each / count * best(a + 1, each)[0]
        return total

    @cache
    def best(a: int, count: int) -> tuple[float, int]:
        options = [count] if a == rank - 1 else range(1, min(count, longest[a]) + 1)
        return min((halo(a, count, slabs), slabs) for slabs in options)

    def build(a: int, count: int) -> Cuts:
        if a == rank:
            return ()
        slabs = best(a, count)[1]
        return tuple(build(a + 1, (count + i) // slabs) for i in range(slabs))

    return build(0, devices)


def cut_grid(grid: tuple[int, ...], cuts: Cuts) -> np.ndarray:
    """The owner of each site, row-major."""
    owners = np.empty(np.prod(grid), np.int32)
    bounds = even_bounds(len(owners), _devices(cuts))

    def assign(sites: np.ndarray, a: int, slabs: Cuts, first: int) -> None:
        if not slabs:
            owners[sites] = first
            return
        ordered = sites[np.argsort(np.unravel_index(sites, grid)[a], kind="stable")]
        start = bounds[first]
        for slab in slabs:
            after = first + _devices(slab)
            assign(ordered[bounds[first] - start : bounds[after] - start], a + 1, slab, first)
            first = after

    assign(np.arange(len(owners), dtype=np.int32), 0, cuts, 0)
    return owners


def _devices(cuts: Cuts) -> int:
    return sum(map(_devices, cuts)) or 1
