"""Layers that pass values along a graph's connections. They have no weights.

`matrix` is as for `Sparse`: targets by sources. A value on its connections has the shape
`(connections, features)`, in order of row and then column.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar, Literal

from partition.dsl import edges
from partition.dsl.calls import Layer
from partition.errors import UsageError
from partition.ir.connectivity import Edges
from partition.ir.nodes import Node
from partition.ir.primitive import Primitive
from partition.primitives import GatherEnds, Propagation, ReduceConnections, Softmax


def _on_connections(graph: Edges, x: Node, what: str = "input") -> Node:
    if x.sites != (count := len(graph.columns)):
        fix = "give it a row for each nonzero of the matrix"
        if x.sites in (graph.inputs, graph.grid[0]):
            fix = "pt.Gather(matrix) brings a value from the sites to the connections"
        raise UsageError(
            f"its {what} {x.name!r} has shape {x.shape}, but a value on the connections of its "
            f"matrix has the shape ({count}, features); {fix}"
        )
    return x


@dataclass(frozen=True)
class Propagate(Layer):
    """`Propagate(matrix)(x)` is `matrix @ x`, with the matrix's own values.

    `Propagate(matrix)(x, w)` uses `w`, a value on the connections, in their place. If `w` has H
    features, each scales one of H equal, consecutive groups of the features of `x`.
    """

    matrix: Annotated[Any, edges.with_values]

    _takes: ClassVar = 1, 2, "a value, or on that and one on the connections"

    def _expand(self, x: Node, w: Node | None = None) -> Primitive:
        graph, values = self.matrix.edges, self.matrix.values
        edges.check_fit(graph, x.shape, x.sites, "matrix")
        if w and x.features % _on_connections(graph, w, "second input").features:
            raise UsageError(
                f"{w.name!r} has {w.features} features, which do not divide the {x.features} of "
                f"{x.name!r}; give it one, or one for each equal group of those"
            )
        return Propagation(graph, x, w or values)


@dataclass(frozen=True)
class Gather(Layer):
    """For each connection, the row of its source, or with `end="target"` of its target."""

    matrix: Annotated[Any, edges.from_matrix]
    _: KW_ONLY
    end: Literal["source", "target"] = "source"

    def _expand(self, x: Node) -> Primitive:
        graph: Edges = self.matrix
        if not len(graph.columns):
            raise UsageError("its matrix has no connections; give it at least one nonzero")
        if self.end == "source":
            edges.check_fit(graph, x.shape, x.sites, "matrix")
        elif x.sites != graph.grid[0]:
            raise UsageError(
                f"its matrix has {graph.grid[0]} targets (rows), but its input {x.shape} has "
                f"{x.sites} sites; give it a value on the targets, or use end='source'"
            )
        return GatherEnds(graph, x, self.end == "source")


@dataclass(frozen=True)
class Aggregate(Layer):
    """For each target, the "sum", "mean" or "max" of its connections, and 0 if it has none.

    Equal maxima share the gradient.
    """

    matrix: Annotated[Any, edges.from_matrix]
    _: KW_ONLY
    reduce: Literal["sum", "mean", "max"] = "sum"

    def _expand(self, x: Node) -> Primitive:
        return ReduceConnections(self.matrix, _on_connections(self.matrix, x), self.reduce)


@dataclass(frozen=True)
class EdgeSoftmax(Layer):
    """A softmax over each target's connections, for each feature."""

    matrix: Annotated[Any, edges.from_matrix]

    def _expand(self, x: Node) -> Primitive:
        return Softmax(self.matrix, _on_connections(self.matrix, x))
