"""A graph convolutional network (Kipf and Welling 2017): a class for each site of a graph."""

from collections.abc import Sequence
from typing import Any

from scipy import sparse

import partition as pt
from partition.dsl.edges import square


def normalised(graph: Any) -> Any:
    """With a loop at each site, and each connection divided by the roots of its ends' degrees."""
    links = square("gcn: graph", graph).astype(bool)
    links += sparse.eye_array(links.shape[0], dtype=bool)
    scale = sparse.diags_array(links.sum(1) ** -0.5)
    return scale @ links @ scale


def build(
    graph: Any,
    features: int = 16,
    classes: int = 4,
    hidden: Sequence[int] = (16,),
    dropout: float = 0.5,
) -> pt.Model:
    propagate = pt.Propagate(normalised(graph))
    x = pt.Input((graph.shape[0], features))
    y: Any = x
    for n, width in enumerate([*hidden, classes], 1):
        y = pt.Dropout(dropout)(y) if dropout else y
        y = pt.Linear(width, use_bias=False, name=f"linear_{n}")(y)
        y = pt.Activation("relu")(propagate(y)) if n <= len(hidden) else propagate(y)
    return pt.Model(x, y)


model = build(sparse.diags_array([1.0] * 4, offsets=[-32, -1, 1, 32], shape=(1024, 1024)))

training = {"epochs": 200, "batch_size": 1, "optimizer": "adam", "learning_rate": 0.01}
