"""A graph attention network (Veličković et al. 2018): a class for each site of a graph.

One thing differs from the paper: a head's scores read the features of all heads.
"""

from typing import Any

from scipy import sparse

import partition as pt
from partition.dsl.edges import square


def attend(links: Any, x: Any, heads: int, width: int, dropout: float, name: str) -> Any:
    drop = pt.Dropout(dropout) if dropout else lambda same: same
    h = pt.Linear(heads * width, use_bias=False, name=name)(drop(x))
    ends = [
        pt.Gather(links, end=end)(pt.Linear(heads, use_bias=False, name=f"{name}_{end}")(h))
        for end in ("source", "target")
    ]
    scores = pt.Activation("leaky_relu")(pt.Add()(*ends))
    return pt.Propagate(links)(drop(h), drop(pt.EdgeSoftmax(links)(scores)))


def build(
    graph: Any,
    features: int = 16,
    classes: int = 4,
    heads: int = 8,
    width: int = 8,
    dropout: float = 0.6,
) -> pt.Model:
    links = square("gat: graph", graph).astype(bool)
    links += sparse.eye_array(links.shape[0], dtype=bool)
    x = pt.Input((graph.shape[0], features))
    y = pt.Activation("elu")(attend(links, x, heads, width, dropout, "hidden"))
    return pt.Model(x, attend(links, y, 1, classes, dropout, "logits"))


model = build(sparse.diags_array([1.0] * 4, offsets=[-32, -1, 1, 32], shape=(1024, 1024)))

training = {"epochs": 300, "batch_size": 1, "optimizer": "adam", "learning_rate": 0.005}
