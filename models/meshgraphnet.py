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


def build(
    graph: Any,
    features: int = 1,
    outputs: int = 1,
    places: Any = None,
    blocks: int = 15,
    width: int = 128,
) -> pt.Model:
    """A connection starts as the step between its ends' `places`, or else as the graph's value."""
    graph = square("meshgraphnet: graph", graph)
    start = graph
    if places is not None:
        if (places := np.asarray(places, float)).shape[:-1] != graph.shape[:1]:
            wanted = f"({graph.shape[0]}, dimensions)"
            raise ValueError(f"meshgraphnet: places has shape {places.shape}; give {wanted}")
        steps = places[graph.indices] - places[graph.tocoo().row]
        start = np.column_stack([steps, np.linalg.norm(steps, axis=1)])
        start /= start[:, -1].mean()
    x = pt.Input((graph.shape[0], features))
    y, e = perceptron(x, width, "sites"), perceptron(pt.Constant(start), width, "edges")
    for n in range(1, blocks + 1):
        y, e = block(graph, y, e, width, f"block_{n}")
    for n in (1, 2):
        y = pt.Linear(width, activation="relu", name=f"decoder_{n}")(y)
    return pt.Model(x, pt.Linear(outputs, name="decoder_3")(y))


model = build(sparse.diags_array([1.0] * 4, offsets=[-32, -1, 1, 32], shape=(1024, 1024)))

training = {"epochs": 10, "batch_size": 2, "loss": "squared_error", "optimizer": "adam"}
