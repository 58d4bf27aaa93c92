"""Primitives that sum up what each site reads, through a window or along a graph."""

import numpy as np

from partition.ir.connectivity import Edges, Incoming, IndexSet, Window
from partition.ir.nodes import Node
from partition.ir.primitive import Primitive
from partition.primitives.deferred import Array, Buffer, Context, OnnxContext, jax, jnp, kernels


class ReduceWindow(Primitive):
    """Each feature's "sum", "mean", "max" or sum of "squares" over a window. Padding counts as
    zeros, and is never a maximum. The first of equal maxima gets the gradient."""

    halo_apart = True

    def __init__(self, x: Node, window: Window, how: str) -> None:
        super().__init__((*window.grid, x.features), [x], [window])
        self.window, self.how = window, how
        self.keeps = "nothing" if how in ("sum", "mean") else "inputs"

    def run(self, c: Context, *operands: Buffer) -> Array:
        (x,), taps = operands, c.reads["taps"]
        if self.how == "max":
            return c.clear_padding(kernels.max_pool(c.backend, taps, x))
        x = jax.tree.map(jnp.square, x) if self.how == "squares" else x
        sums = kernels.sum_pool(c.backend, taps, x)
        return sums / self.window.size if self.how == "mean" else sums

    def export(self, c: OnnxContext, *operands: str) -> str:
        patches = c.patches(operands[0], self.window, -np.inf if self.how == "max" else 0.0)
        name = "SumSquare" if self.how == "squares" else self.how.capitalize()
        return c.b(f"Reduce{name}", patches, [2], keepdims=0)


class ReduceConnections(Primitive):
    """For each target, the "sum", "mean" or "max" of a value on its connections, and 0 if it has
    none. Equal maxima share the gradient."""

    along: Edges
    packs = True

    def __init__(self, graph: Edges, e: Node, how: str) -> None:
        super().__init__((*graph.grid, e.features), [e], [Incoming(graph)])
        self.along, self.how, self.keeps = graph, how, "result" if how == "max" else "nothing"
        self.compares, self.in_chain = (True, None) if how == "max" else (False, "sum")

    def run(self, c: Context, *operands: Array) -> Array:
        if self.how == "max":
            return kernels.largest(c.backend, c.targets, *operands)
        return self.finish(c, kernels.aggregate(c.backend, c.targets, *operands))

    def finish(self, c: Context, *sums: Array) -> Array:
        (y,) = sums
        if self.how == "mean":
            degrees = c.tables["degrees"] if c.place.adds_to else jnp.diff(c.targets.starts)
            y /= jnp.maximum(degrees, 1).astype(y.dtype)[:, None, None]
        return c.to_owners(y)

    def export(self, c: OnnxContext, *operands: str) -> str:
        y = c.at_targets(operands[0], "max" if self.how == "max" else "add")
        counts = np.maximum(self.along.degrees, 1.0)[None, :, None]
        return c.b("Div", y, counts) if self.how == "mean" else y


class Softmax(Primitive):
    """Over each target's connections. It is two reductions and two gathers, in one kernel."""

    keeps = "result alone"
    along: Edges
    packs = compares = True

    def __init__(self, graph: Edges, e: Node) -> None:
        super().__init__(e.shape, [e], [Incoming(graph)])
        self.along, self.index = graph, IndexSet(graph)

    def run(self, c: Context, *operands: Array) -> Array:
        return kernels.softmax(c.backend, c.targets, *operands)

    def export(self, c: OnnxContext, *operands: str) -> str:
        b, (e,), targets = c.b, operands, self.along.rows()
        e = b("Exp", b("Sub", e, b("Gather", c.at_targets(e, "max"), targets, axis=1)))
        return b("Div", e, b("Gather", c.at_targets(e), targets, axis=1))
