"""The values of a step, and how each is spread over the devices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from partition.ir.connectivity import SPARE
from partition.ir.nodes import Node
from partition.ir.parts import Parts

FLOAT_BYTES = 4
DTYPE_BYTES = {"float32": 4, "bfloat16": 2}


class Cover:
    """The sites of which each device is given a copy. Unlike parts, they may overlap."""

    def __init__(self, sites: Sequence[np.ndarray]) -> None:
        self._sites = [own.astype(np.int32) for own in sites]
        self.devices, self.size = len(sites), max(1, *map(len, sites))

    def sites(self, device: int) -> np.ndarray:
        return self._sites[device]


class Layout(NamedTuple):
    """By default, every device has all of the value, as `[site, feature, batch]`."""

    parts: Parts | None = None  # each site lies with its owner
    cover: Cover | None = None
    batch_parts: int = 1  # the devices among which the examples are divided
    batch_first: bool = False  # as users have it

    @property
    def by_batch(self) -> bool:
        return self.batch_parts > 1

    def examples(self, batch: int) -> int:
        """On one device, with padding."""
        return math.ceil(batch / self.batch_parts)


WHOLE = Layout(batch_first=True)


@dataclass(frozen=True, eq=False)
class Value:
    """One array on each device. Two values are equal only if they are the same object."""

    node: Node
    layout: Layout
    learned: bool  # whether it depends on weights, and so has a gradient
    rows: int  # the sites that one device has room for
    pieces: tuple[
        "Value", ...
    ] = ()  # the part and the halo, if those are not joined into one array

    @classmethod
    def of(cls, node: Node, layout: Layout, learned: bool) -> "Value":
        own = layout.parts or layout.cover
        return cls(node, layout, learned, own.size if own else node.sites)

    def examples(self, batch: int) -> int:
        return self.layout.examples(batch) if self.node.batched else 1

    def size(self, batch: int) -> int:
        rows = self.rows * self.examples(batch)
        return (int(SPARE * rows) if self.node.on else rows) * self.node.features
