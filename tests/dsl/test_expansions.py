"""What a layer may expand to, and what its activation may be."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import network

import partition as pt
from partition.dsl.calls import Layer
from partition.ir.nodes import Param
from partition.primitives import Rows, Total


@dataclass(frozen=True)
class Own(Layer):
    expand: Any

    def _expand(self, x):
        return self.expand(x)


def scaled(x):
    return Rows(lambda x, w: x * w, x, params={"w": Param((x.features,))})


@pytest.mark.parametrize("shape", [(8, 4), (4, 4)])
@pytest.mark.parametrize(
    ("expand", "message"),
    [
        (lambda x: x, "made no primitive"),
        (lambda x: scaled(scaled(x)), "its own name"),
        (lambda x: Rows(jnp.exp, Total(x)), "Rows reads a Total"),
        (lambda x: Rows(jnp.add, x, Total(x)), "Rows reads a Total"),
        (lambda x: Total(Rows(jnp.square, x)), "Total reads a Rows"),
    ],
)
def test_primitives_that_cannot_share_a_layer_are_refused(expand, message, shape):
    with pytest.raises(ValueError, match=f"layer 'own_0': .*{message}"):
        pt.sequential(shape, Own(expand))


@pytest.mark.parametrize(
    "function",
    [
        lambda v: jax.nn.softmax(v),
        partial(jax.nn.log_softmax, axis=1),
        lambda v: v - v.mean(0, keepdims=True),
        lambda v: v / jnp.maximum(jnp.linalg.norm(v), 100),
    ],
)
@pytest.mark.parametrize("layer", [partial(pt.Dense, 4), pt.Activation])
def test_an_activation_that_mixes_values_is_refused(layer, function):
    with pytest.raises(ValueError, match=r"not elementwise.*pt\.Map"):
        pt.sequential(6, layer(activation=function))


def test_an_activation_with_a_slope_for_each_feature_is_refused():
    """The last axis that it sees is the batch's, which is as long here."""
    model = pt.sequential(6, pt.Dense(4, activation=lambda v: v * jnp.arange(4.0)[None, None]))
    with pytest.raises(ValueError, match="give an elementwise function"):
        network(pt.plan(model, 1, 4))(np.ones((4, 6)))
