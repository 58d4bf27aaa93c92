"""Whether an output is a logit, a probability or its logarithm, by what its last layer does."""

from enum import Enum
from typing import Any

import jax
import numpy as np
from scipy.special import log_expit

from partition.dsl import Dropout, Flatten, Map, Model
from partition.dsl.layers import Reshape


class Reading(Enum):
    """Each with the output that stands for even odds."""

    LOGIT = 0.0
    PROBABILITY = 0.5
    LOG_PROBABILITY = float(np.log(0.5))


_BY_NAME = {
    "sigmoid": Reading.PROBABILITY,
    "hard_sigmoid": Reading.PROBABILITY,
    "log_sigmoid": Reading.LOG_PROBABILITY,
}


def last_layer(model: Model, output: str | None) -> Any:
    """The last that changes the output's values in inference."""
    flow: Any = model.dataflow
    node = flow.nodes[flow.outputs if output is None else flow.outputs[output]]
    while (
        isinstance(node.layer, Dropout | Flatten | Reshape) and flow.sources(node)[0] in flow.layers
    ):
        node = flow.sources(node)[0]
    return node


def reading_of(model: Model, output: str | None) -> Reading:
    node = last_layer(model, output)
    function, sources = getattr(node.layer, "activation", None), model.dataflow.sources(node)
    if isinstance(node.layer, Map) and [x.features for x in sources] == [node.features]:
        function = node.layer.function
    if not callable(function):
        return _BY_NAME.get(str(function), Reading.LOGIT)
    z = np.random.default_rng(0).normal(0, 5, (32, node.features)).astype(np.float32)
    y = np.asarray(jax.jit(jax.vmap(function))(z))
    if 0 <= y.min() < 0.5 < y.max() <= 1:
        return Reading.PROBABILITY
    return Reading.LOG_PROBABILITY if np.allclose(y, log_expit(z), atol=1e-4) else Reading.LOGIT
