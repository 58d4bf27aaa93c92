"""The only way in which an ordinary JAX array lies in parts: in equal slabs along one axis."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from partition.ir.connectivity import Axis, Window
from partition.ir.parts import Parts

_FAIR_PADDING = 1.25


@dataclass(frozen=True)
class Slabs:
    grid: tuple[int, ...]
    devices: int

    @cached_property
    def axis(self) -> int:
        """The first that needs little padding, or else the one that needs least."""
        padding = [math.ceil(n / self.devices) * self.devices / n for n in self.grid]
        return int(np.argmin(np.maximum(padding, _FAIR_PADDING)))

    @property
    def length(self) -> int:
        """Of the axis, without padding."""
        return self.grid[self.axis]

    @property
    def thickness(self) -> int:
        return math.ceil(self.length / self.devices)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one slab."""
        return (*self.grid[: self.axis], self.thickness, *self.grid[self.axis + 1 :])

    @cached_property
    def window(self) -> Window:
        """By which each site of the padded grid reads itself, or nothing."""
        sizes = zip(self.grid, self.padding(len(self.grid), 0), strict=True)
        return Window(tuple(Axis(n, 1, 1, 1, padding) for n, padding in sizes))

    @cached_property
    def parts(self) -> Parts:
        """Of the padded grid."""
        grid = self.window.grid
        owners = np.indices(grid, sparse=True)[self.axis] // self.thickness
        return Parts(np.broadcast_to(owners, grid), self.devices)

    def padding(self, ndim: int, leading: int) -> list[tuple[int, int]]:
        """For `pad`, of an array with that many axes before the grid."""
        extra = self.thickness * self.devices - self.length
        return [(0, extra * (a == leading + self.axis)) for a in range(ndim)]

    def unpadded(self, array: Any, leading: int) -> Any:
        return array[(*[slice(None)] * (leading + self.axis), slice(self.length))]
