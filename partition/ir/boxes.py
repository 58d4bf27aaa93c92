"""Parts of a grid as boxes, on which a library can convolve."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from partition.ir.connectivity import Window
from partition.ir.links import Link
from partition.ir.tables import Recipe, Tables, slots_in_buffer
from partition.kernels.protocol import Geometry


@dataclass(frozen=True)
class Boxes:
    """For a link through a window: one size of box that holds any device's readers. A device copies
    all that its box reads into a padded box, convolves that, and picks its own sites out."""

    link: Link

    @property
    def _window(self) -> Window:
        assert isinstance(self.link.connectivity, Window)
        return self.link.connectivity

    @cached_property
    def _bounds(self) -> tuple[np.ndarray, tuple[int, ...]]:
        return self.link.readers.boxes(self._window.grid)

    @property
    def spare(self) -> float:
        """The box's sites over those of the largest part."""
        return math.prod(self._bounds[1]) / self.link.readers.size

    @property
    def _whole(self) -> bool:
        """If so, the buffer is the grid itself, and the library pads it."""
        return self.link.devices == 1 and not any(axis.wraps for axis in self._window.axes)

    @property
    def geometry(self) -> Geometry:
        axes, outputs = self._window.axes, self._bounds[1]
        spans = [(n - 1) * axis.stride + axis.extent for axis, n in zip(axes, outputs, strict=True)]
        return Geometry(
            inputs=tuple([axis.inputs for axis in axes] if self._whole else spans),
            outputs=outputs,
            window=self._window.shape,
            strides=tuple(axis.stride for axis in axes),
            dilation=tuple(axis.dilation for axis in axes),
            padding=tuple(axis.pads if self._whole else (0, 0) for axis in axes),
        )

    def tables(self) -> Tables:
        """Each is left out if it would move nothing."""
        readers, geometry, tables = self.link.readers, self.geometry, {}
        if not self._whole:
            tables["into_box"] = Recipe((math.prod(geometry.inputs), 1), Boxes._into, (self,))
        if readers.counts.min() < math.prod(geometry.outputs):
            tables["out_of_box"] = Recipe((readers.size, 1), Boxes._out_of, (self,))
        return tables

    def _into(self, device: int) -> np.ndarray:
        """The slot in the buffer, for each site of the padded box."""
        axes, corner = self._window.axes, self._bounds[0][device]
        offsets = np.indices(self.geometry.inputs, sparse=True)
        along = zip(axes, corner, offsets, strict=True)
        sites = self._window.number([axis.locate(low * axis.stride + n) for axis, low, n in along])
        return slots_in_buffer(self.link, sites.reshape(-1, 1), device)

    def _out_of(self, device: int) -> np.ndarray:
        """The place in the box, for each of the device's own sites."""
        corners, shape = self._bounds
        places = np.array(np.unravel_index(self.link.readers.sites(device), self._window.grid))
        return np.ravel_multi_index(tuple(places - corners[device][:, None]), shape)[:, None]
