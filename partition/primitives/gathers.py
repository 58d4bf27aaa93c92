"""Primitives that only copy rows or values."""

import itertools
import math
import operator
from functools import reduce

from partition.ir.connectivity import Edges, Flat, IndexSet, SameSite
from partition.ir.nodes import Node, Shape
from partition.ir.placement import Split
from partition.ir.primitive import Primitive
from partition.ir.tables import Tables
from partition.primitives.deferred import Array, Buffer, Context, OnnxContext, jnp, kernels, lax


class GatherEnds(Primitive):
    """For each connection of a graph, the row of its source or of its target."""

    keeps, in_chain = "nothing", "gather"
    along: Edges
    packs = True

    def __init__(self, graph: Edges, x: Node, sources: bool) -> None:
        super().__init__((len(graph.columns), x.features), [x], [graph if sources else SameSite()])
        self.along, self.index = graph, IndexSet(graph)
        self.sources = self.halo_apart = sources

    def end(self, tables: Tables) -> Array:
        graph = tables["links"].get("0", {}).get("graph")
        return graph["sources"] if graph else super().end(tables)

    def run(self, c: Context, *operands: Buffer) -> Array:
        end = c.targets
        if isinstance(c.place.reads[0], Edges):
            graph = kernels.Ragged(**c.reads["graph"])
            end = kernels.End(graph.sources, graph.source_starts, graph.by_source)
        return kernels.gather(c.backend, end, *operands)

    def export(self, c: OnnxContext, *operands: str) -> str:
        ends = self.along.columns if self.sources else self.along.rows()
        return c.b("Gather", *operands, ends, axis=1)


class GatherFlat(Primitive):
    """All values of its operands, row-major and end to end, in another shape."""

    pointwise, keeps = True, "nothing"
    reads: tuple[Flat, ...]

    def __init__(self, shape: Shape, *operands: Node) -> None:
        ends = [*itertools.accumulate(math.prod(x.shape) for x in operands)]
        spans, size = zip([0, *ends], ends, operands, strict=False), Node("", shape).features
        super().__init__(
            shape, operands, [Flat(start, end, x.features, size) for start, end, x in spans]
        )

    def run(self, c: Context, *operands: Array) -> Array:
        if c.place.split is Split.NONE:
            y = jnp.concatenate([lax.collapse(x, 1) for x in operands], -1)
            return y.reshape(len(y), *self.shape)
        values = (
            c.tables["sites"][:, None] * self.features + lax.iota(jnp.int32, self.features)[None]
        )
        pieces = []
        for i, (span, x) in enumerate(zip(self.reads, operands, strict=True)):
            sites = c.tables["links"][str(i)]["taps"]
            rows = sites * span.features + (values - span.start) % span.features
            pieces.append(kernels.take(lax.collapse(x, 0, 2), jnp.where(sites >= 0, rows, -1)))
        return reduce(operator.add, pieces)

    def export(self, c: OnnxContext, *operands: str) -> str:
        joined = c.b("Concat", *(c.b("Flatten", x) for x in operands), axis=1)
        return c.b.reshape(joined, self.sites, self.features)
