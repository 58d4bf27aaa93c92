"""Layers that pass values along a graph's connections. They have no weights.

`matrix` is as for `Sparse`: targets by sources. A value on its connections has the shape
`(connections, features)`, in order of row and then column.
"""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

from partition.dsl import edges
from partition.dsl.connectivity import Edges, Incoming, IndexSet, SameSite
from partition.dsl.nodes import Layer, Node, Wiring
from partition.errors import UsageError, check_name


def _incoming(graph: Edges, x: Node, what: str = "input") -> Incoming:
    if x.sites != (count := len(graph.columns)):
        fix = "give it a row for each nonzero of the matrix"
        if x.sites in (graph.inputs, graph.grid[0]):
            fix = "pt.Gather(matrix) brings a value from the sites to the connections"
        raise UsageError(
            f"its {what} {x.name!r} has shape {x.shape}, but a value on the connections of its "
            f"matrix has the shape ({count}, features); {fix}"
        )
    return Incoming(graph)


@dataclass(frozen=True)
class Propagate(Layer):
    """`Propagate(matrix)(x)` is `matrix @ x`, with the matrix's own values.

    `Propagate(matrix)(x, w)` uses `w`, a value on the connections, in their place. If `w` has H
    features, each scales one of H equal, consecutive groups of the features of `x`.
    """

    matrix: Any

    _takes: ClassVar = 1, 2, "a value, or on that and one on the connections"

    def __post_init__(self) -> None:
        self._check(matrix=edges.with_values)

    def _wire(self, x: Node, w: Node | None = None) -> Wiring:
        graph, values = self.matrix.edges, self.matrix.values
        edges.check_fit(graph, x.shape, x.sites, "matrix")
        wiring = Wiring((*graph.grid, x.features), (graph,), graph=graph, halo_apart=True)
        if w is None:
            return replace(wiring, data=values, keeps="nothing")
        reads = graph, _incoming(graph, w, "second input")
        if x.features % w.features:
            raise UsageError(
                f"{w.name!r} has {w.features} features, which do not divide the {x.features} of "
                f"{x.name!r}; give it one, or one for each equal group of those"
            )
        return replace(wiring, reads=reads)


@dataclass(frozen=True)
class Gather(Layer):
    """For each connection, the row of its source, or with `end="target"` of its target."""

    matrix: Any
    _: KW_ONLY
    end: str = "source"

    def __post_init__(self) -> None:
        self._check(matrix=edges.from_matrix)
        check_name(f"{self._place}: end", self.end, ("source", "target"))

    def _wire(self, x: Node) -> Wiring:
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
        return Wiring(
            (len(graph.columns), x.features),
            (graph if self.end == "source" else SameSite(),),
            graph=graph,
            index=IndexSet(graph),
            halo_apart=self.end == "source",
            keeps="nothing",
        )


@dataclass(frozen=True)
class Aggregate(Layer):
    """For each target, the "sum", "mean" or "max" of its connections, and 0 if it has none.

    Equal maxima share the gradient.
    """

    matrix: Any
    _: KW_ONLY
    reduce: str = "sum"

    def __post_init__(self) -> None:
        self._check(matrix=edges.from_matrix)
        check_name(f"{self._place}: reduce", self.reduce, ("sum", "mean", "max"))

    def _wire(self, x: Node) -> Wiring:
        return Wiring(
            (*self.matrix.grid, x.features),
            (_incoming(self.matrix, x),),
            graph=self.matrix,
            keeps="result" if self.reduce == "max" else "nothing",
        )


@dataclass(frozen=True)
class EdgeSoftmax(Layer):
    """A softmax over each target's connections, for each feature."""

    matrix: Any

    def __post_init__(self) -> None:
        self._check(matrix=edges.from_matrix)

    def _wire(self, x: Node) -> Wiring:
        reads, index = (_incoming(self.matrix, x),), IndexSet(self.matrix)
        return Wiring(x.shape, reads, graph=self.matrix, index=index, keeps="result alone")
