"""A graph that each example brings with it, and the rules for the values that lie on it."""

from typing import Any

from partition.dsl import arguments, edges
from partition.dsl.calls import Input
from partition.errors import UsageError, whole_number
from partition.ir.connectivity import Changing, Everything, Incoming, IndexSet, On
from partition.ir.nodes import Node
from partition.ir.primitive import Primitive


class GraphInput(edges.Weighted):
    """Stands for the square matrix of `Propagate`, `Gather`, `Aggregate`, `EdgeSoftmax` and
    `Constant`, where each example has its own. A plan predicts with the matrix `typical`.

    >>> import numpy as np
    >>> from partition import GlobalPool, Model, Propagate
    >>> graph = GraphInput(np.eye(20))
    >>> atoms = graph.sites(7, name="atoms")
    >>> Model([graph, atoms], GlobalPool("sum")(Propagate(graph)(atoms))).output_shape
    (7,)
    """

    edges: Changing

    def __init__(self, typical: Any, name: str = "graph") -> None:
        if arguments.name("GraphInput: name", name) is None:
            raise UsageError("GraphInput: name is None; give a string, or leave it out")
        matrix = edges.square(f"GraphInput {name!r}: typical", typical)
        if not matrix.nnz:
            raise UsageError(
                f"GraphInput {name!r}: typical has no connections; give a matrix of the usual size"
            )
        graph = Changing(matrix.indptr, matrix.indices, matrix.shape[1], name)
        super().__init__(graph, edges.with_values("", typical).values)

    @property
    def name(self) -> str:
        return self.edges.name

    def sites(self, features: int, *, name: str = "x") -> Input:
        """An input with a row for each site of an example's graph."""
        return self._input(On(self.edges, connections=False), features, name)

    def connections(self, features: int, *, name: str = "e") -> Input:
        """An input with a row for each of its connections, in order of row and then column."""
        return self._input(On(self.edges, connections=True), features, name)

    def _input(self, on: On, features: int, name: str) -> Input:
        features = whole_number(f"GraphInput {self.name!r}: the features of {name!r}", features)
        return Input((on.rows, features), name, _on=on)

    def __repr__(self) -> str:
        return f"GraphInput({self.name!r})"


def place_on_graph(node: Primitive) -> None:
    """Sets where its rows lie, if on a `GraphInput`, and refuses what needs a fixed graph."""
    graph = node.edges or node.index.edges
    graph = graph if isinstance(graph, Changing) else None
    given = next((x.on for x in node.operands if x.on), None)
    if not (on := On(graph, bool(node.index.edges)) if graph else given):
        return
    reshaped = not node.is_vector and node.grid != (on.rows,)
    if reshaped or not node.packs or any(x.per != "layer" for x in node.params.values()):
        raise UsageError(
            f"it needs the same sites in every example, but each has its own {on.graph.name!r}; "
            "use layers with shared weights, such as Linear, and GlobalPool to make a vector"
        )
    for x, reads in zip(node.operands, node.reads, strict=True):
        wanted = On(graph, isinstance(reads, Incoming)) if graph else on
        if node.edges and not graph:
            raise UsageError(f"its matrix is fixed, but {_lying(x)}; give it that GraphInput")
        if x.on != wanted and not isinstance(reads, Everything):
            raise UsageError(
                f"it needs a value on {wanted}, but {_lying(x)}; make inputs with graph.sites and "
                "graph.connections (pt.Gather and pt.Aggregate lead between those)"
            )
    if not node.is_vector:
        node.on, node.batched = on, True
        node.index = IndexSet(on.graph if on.connections else None)


def _lying(x: Node) -> str:
    return f"{x.scope!r} lies on {x.on or 'fixed sites'}"
