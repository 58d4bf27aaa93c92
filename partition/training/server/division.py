"""The way between a network's leaves and the pieces that the parameter shards keep."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import jax
import numpy as np

from partition.dsl.inputs import Weights
from partition.ir.parts import even_bounds
from partition.runtime.execution.program import ByLayer, Program
from partition.runtime.mesh.devices import (
    every_part,
    from_parts,
    on_every_device,
    own_parts,
    sum_of_parts,
    to_parts,
)

_LEAST_SPREAD = 1 << 10  # values


class Division:
    """Which shard keeps what. Each has one part's rows, which are equal in size, and a slice of
    every large shared weight. The other shared weights go, from the largest down, to the shard that
    has least, and the rest hold an empty array in their place. A `single` shard has every leaf.

    A process deals only with the `shards` of the parts that it holds.
    """

    def __init__(self, program: Program, single: bool = False) -> None:
        self._mesh, self._count, self.single = program.mesh, program.plan.devices, single
        self._parts, count = own_parts(program.mesh), 1 if single else self._count
        self.shards = [0] if single else self._parts
        self._shapes = {
            (layer, name): layout.shape
            for layer, layouts in program.layouts.items()
            for name, layout in layouts.items()
            if layout.axis is None
        }
        self._slices: dict[tuple[str, str], dict[int, Any]] = {}  # by the shards that have some
        loads, large = np.zeros(count, int), program.plan.model.num_parameters / count / 16
        for weight, shape in sorted(self._shapes.items(), key=lambda item: -math.prod(item[1])):
            size = math.prod(shape)
            if size >= max(large, _LEAST_SPREAD) and max(shape) >= count > 1:
                axis = int(np.argmin([math.ceil(n / count) / n for n in shape]))
                ends = enumerate(pairwise(even_bounds(shape[axis], count)))
                self._slices[weight] = {i: (*[slice(None)] * axis, slice(*x)) for i, x in ends}
            else:
                self._slices[weight] = {(home := int(loads.argmin())): ...}
                loads[home] += size

    def pieces(self, layer: str, name: str, leaf: jax.Array) -> list[np.ndarray]:
        """One for each shard."""
        if (slices := self._slices.get((layer, name))) is None:
            return [np.concatenate([*every_part(leaf)])] if self.single else to_parts(leaf)
        whole, none = to_parts(leaf)[0], np.empty((0, *leaf.shape[1:]), leaf.dtype)
        return [whole[slices[i]] if i in slices else none for i in self.shards]

    def leaf(self, layer: str, name: str, pieces: Sequence[np.ndarray]) -> jax.Array:
        """Puts each piece on its devices, as one array."""
        mesh, held = self._mesh, dict(zip(self.shards, pieces, strict=True))
        if (slices := self._slices.get((layer, name))) is None:
            held = dict(enumerate(np.split(pieces[0], self._count))) if self.single else held
            return from_parts(mesh, held[self._parts[0]].shape, held.__getitem__)

        def joined(parts: Iterable[int]) -> np.ndarray:
            whole = np.zeros(self._shapes[layer, name], pieces[0].dtype)
            for part in slices.keys() & parts:
                whole[slices[part]] = held[part]
            return whole

        if len(self._parts) == self._count:
            return on_every_device(mesh, joined(held) if len(slices) > 1 else held[min(slices)])
        # Each piece comes from the process that talks to its shard.
        shape = 1, *self._shapes[layer, name]
        return sum_of_parts(mesh, from_parts(mesh, shape, lambda part: joined([part])[None]))

    def divide(self, weights: ByLayer) -> list[Weights]:
        shards: list[Weights] = [{layer: {} for layer in weights} for _ in self.shards]
        for layer, own in weights.items():
            for name, leaf in own.items():
                for shard, piece in zip(shards, self.pieces(layer, name, leaf), strict=True):
                    shard[layer][name] = piece
        return shards

    def join(self, shards: Sequence[Weights]) -> ByLayer:
        return {
            layer: {k: self.leaf(layer, k, [shard[layer][k] for shard in shards]) for k in own}
            for layer, own in shards[0].items()
        }
