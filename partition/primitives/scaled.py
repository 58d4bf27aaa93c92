"""Products that scale whole rows by one number for each connection, and have no weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from partition.ir.arrays import Data
from partition.ir.connectivity import Axis, Edges, Incoming, Window
from partition.ir.nodes import Node
from partition.ir.primitive import Primitive
from partition.primitives.deferred import (
    Array,
    Buffer,
    Context,
    OnnxContext,
    jax,
    jnp,
    kernels,
    lax,
)


class Propagation(Primitive):
    """y[t] = Σ over the connections e = (s → t) of w[e] x[s]

    `w` is fixed numbers, or a value on the connections. Each of its features scales an equal group
    of those of x.
    """

    halo_apart = True
    along: Edges
    packs = True

    def __init__(self, graph: Edges, x: Node, w: Node | Data) -> None:
        operands = [x, w] if isinstance(w, Node) else [x]
        super().__init__(
            (*graph.grid, x.features), operands, (graph, Incoming(graph))[: len(operands)]
        )
        self.along = graph
        if isinstance(w, Data):
            self.data, self.keeps = w, "nothing"

    def repeats(self, position: int) -> bool:
        return self.batched and position == 0

    def run(self, c: Context, *operands: Any) -> Array:
        graph, copy = kernels.Ragged(**c.reads["graph"]), None
        w = c.tables["data"][:, None, None] if self.data else operands[1]
        if self.loop and not self.data and not self.operands[1].loop:
            # JAX makes what is kept, and the same at all steps, once before the loop.
            copy = c.keep(kernels.take(lax.stop_gradient(w), graph.by_source))
        return c.to_owners(kernels.propagate(c.backend, graph, operands[0], w, copy))

    def export(self, c: OnnxContext, *operands: str) -> str:
        b, count = c.b, len(self.along.columns)
        read = b("Gather", operands[0], self.along.columns, axis=1)
        if self.data:
            return c.at_targets(b("Mul", read, self.data.rows(np.arange(count))[None, :, None]))
        heads = self.operands[1].features
        read = b.reshape(read, count, heads, self.features // heads)
        scaled = b("Mul", read, b("Unsqueeze", operands[1], [3]))
        return c.at_targets(b.reshape(scaled, count, self.features))


# Given an axis, the weights [output, tap] for some of its outputs.
Profile = Callable[[Axis, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class _Shares:
    """Each tap's share of a weighted mean."""

    window: Window
    profile: Profile
    dtype = np.float32

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (self.window.size,)

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        shares = np.ones((len(numbers), 1))
        places = np.unravel_index(numbers, self.window.grid)
        for axis, outputs in zip(self.window.axes, places, strict=True):
            own = self.profile(axis, outputs) * (Window((axis,)).taps(outputs) >= 0)
            shares = np.einsum("sa,sb->sab", shares, own / own.sum(1, keepdims=True))
            shares = shares.reshape(len(numbers), math.prod(shares.shape[1:]))
        return shares


class Blend(Primitive):
    """Each feature's weighted mean over those taps of a window that are on the grid. A tap's weight
    is the product of its `profile` along each axis."""

    halo_apart, keeps = True, "nothing"
    data: _Shares

    def __init__(self, x: Node, window: Window, profile: Profile) -> None:
        super().__init__((*window.grid, x.features), [x], [window])
        self.data = _Shares(window, profile)

    def run(self, c: Context, *operands: Buffer) -> Array:
        # Each feature counts as an example, for which the weights are the same.
        shares, examples = c.tables["data"][:, :, None, None], c.batch.share
        x = jax.tree.map(lambda x: x.reshape(len(x), 1, self.features * examples), operands[0])
        y = kernels.local_product(
            c.backend, c.reads["taps"], x, shares, jnp.zeros((len(shares), 1))
        )
        return y.reshape(len(y), self.features, examples)

    def export(self, c: OnnxContext, *operands: str) -> str:
        shares = self.data.rows(np.arange(self.sites))[:, None]
        y = c.b("MatMul", shares, c.patches(operands[0], self.data.window))
        return c.b.reshape(y, self.sites, self.features)
