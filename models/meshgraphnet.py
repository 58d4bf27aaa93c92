"""MeshGraphNet (Pfaff et al. 2021): from a field on a mesh's sites to another.

A block's first matrix is applied at the sites before their rows are gathered. That gives the same
sums as on the joined rows of a connection, with less arithmetic and memory.
"""

from typing import Any

import numpy as np
from scipy import sparse

import partition as pt
from partition.dsl.edges import square


def finish(y: Any, width: int, name: str) -> Any:
    """A perceptron with two hidden layers, from the first of those on."""
    y = pt.Linear(width, activation="relu", name=f"{name}_2")(y)
    return pt.LayerNorm(over="features", name=f"{name}_norm")(pt.Linear(width, name=f"{name}_3")(y))


def perceptron(x: Any, width: int, name: str) -> Any:
    return finish(pt.Linear(width, activation="relu", name=f"{name}_1")(x), width, name)


def block(graph: Any, x: Any, e: Any, width: int, name: str) -> tuple[Any, Any]:
    ends = [
        pt.Gather(graph, end=end)(pt.Linear(width, use_bias=False, name=f"{name}_{end}")(x))
        for end in ("source", "target")
    ]
    sums = pt.Add()(pt.Linear(width, name=f"{name}_edge_1")(e), *ends)
    messages = finish(pt.Activation("relu")(sums), width, f"{name}_edge")
    change = perceptron(pt.Concat()(x, pt.Aggregate(graph)(messages)), width, f"{name}_site")
    return pt.Add()(x, change), pt.Add()(e, messages)


def steps(graph: Any, places: Any) -> np.ndarray:
    """For each connection: the step from its target to its source, and that step's length."""
    graph, places = square("meshgraphnet: graph", graph), np.asarray(places, float)
    if places.shape[:-1] != graph.shape[:1]:
        wanted = f"({graph.shape[0]}, dimensions)"
        raise ValueError(f"meshgraphnet: places has shape {places.shape}; give {wanted}")
    step = places[graph.indices] - places[graph.tocoo().row]
    lengths = np.linalg.norm(step, axis=1)
    return np.column_stack([step, lengths]) / lengths.mean()


def build(
    graph: Any,
    features: int = 1,
    outputs: int = 1,
    places: Any = None,
    blocks: int = 15,
    width: int = 128,
) -> pt.Model:
    """A connection starts as the `steps` between its ends' `places`, or else as the graph's value.

    With a `pt.GraphInput`, `places` are the typical mesh's, and "steps" is an input.
    """
    inputs: list[Any]
    if isinstance(graph, pt.GraphInput):
        inputs = [graph, x := graph.sites(features)]
        if places is not None:
            inputs.append(graph.connections(np.shape(places)[-1] + 1, name="steps"))
        start = pt.Constant(graph) if places is None else inputs[-1]
    else:
        graph = square("meshgraphnet: graph", graph)
        inputs = [x := pt.Input((graph.shape[0], features))]
        start = pt.Constant(graph if places is None else steps(graph, places))
    y, e = perceptron(x, width, "sites"), perceptron(start, width, "edges")
    for n in range(1, blocks + 1):
        y, e = block(graph, y, e, width, f"block_{n}")
    for n in (1, 2):
        y = pt.Linear(width, activation="relu", name=f"decoder_{n}")(y)
    return pt.Model(inputs, pt.Linear(outputs, name="decoder_3")(y))


model = build(sparse.diags_array([1.0] * 4, offsets=[-32, -1, 1, 32], shape=(1024, 1024)))

training = {"epochs": 10, "batch_size": 2, "loss": "squared_error", "optimizer": "adam"}
