"""Where a layer's weights lie, and the way between that and the shapes that users see."""

import math
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from partition.dsl.connectivity import Window
from partition.planning.parts import Parts
from partition.planning.placement import Placement, Split
from partition.runtime.devices import from_parts, to_parts


@dataclass(frozen=True)
class Layout:
    """A weight as one row for each site of `parts`. A device holds its rows, padded with zeros."""

    shape: tuple[int, ...]  # as users see it
    parts: Parts
    row: tuple[int, ...]
    transposed: bool = False  # whether the sites are the last axis of the users' matrix

    @property
    def part_shape(self) -> tuple[int, ...]:
        return (self.parts.size, *self.row)

    def scatter(self, mesh: Mesh | AbstractMesh, weight: np.ndarray) -> jax.Array:
        rows = weight.T if self.transposed else weight.reshape(-1, *self.row)

        def part(device: int) -> np.ndarray:
            sites = self.parts.sites(device)
            padded = np.zeros(self.part_shape, np.float32)
            padded[: len(sites)] = rows[sites]
            return padded

        return from_parts(mesh, self.part_shape, part)

    def gather(self, leaf: jax.Array) -> np.ndarray:
        weight = np.empty(self.shape, np.float32)
        rows = weight.T if self.transposed else weight.reshape(-1, *self.row)
        for device, part in enumerate(to_parts(leaf)):
            sites = self.parts.sites(device)
            rows[sites] = part[: len(sites)]
        return weight


def layouts(place: Placement) -> dict[str, Layout]:
    node, channels = place.node, place.source.features
    if not node.weights:
        return {}
    shape = node.weights["kernel"]
    if isinstance(node.connectivity, Window):
        kernel = Layout(shape, place.parts, (node.connectivity.size, channels, node.features))
    elif place.split is Split.INPUTS:
        kernel = Layout(shape, place.work, (channels, node.sites))
    else:
        kernel = Layout(shape, place.parts, (math.prod(place.source.shape),), transposed=True)
    if "bias" not in node.weights:
        return {"kernel": kernel}
    return {"kernel": kernel, "bias": Layout(node.weights["bias"], place.parts, (node.features,))}
