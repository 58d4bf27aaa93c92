"""Forward mode, second derivatives and per-example gradients, against float64 formulas."""

import graph_reference
import jax
import numpy as np
import optax
import pytest
from cases import KERNELS, assert_close, network, random_weights, tiered
from derivatives import check
from flax import nnx
from graphs import RandomGraph, every_kind, with_random_splits

import partition as pt

SHARES = 7


@pytest.mark.parametrize("turn", tiered(range(2), [0], []))
@pytest.mark.parametrize("share", tiered(range(SHARES), [1, 3]))
def test_every_kind_of_layer(share, turn):
    graph = every_kind(share, SHARES)
    kernel = KERNELS[(share + turn) % len(KERNELS)]
    check(graph, graph.plan([3, 1][turn], 3), kernel, training=bool(turn))


@pytest.mark.parametrize("kernel", tiered(["auto", "xla"], ["auto"]))
def test_layers_that_are_split_by_features(kernel):
    graph = RandomGraph(rng := np.random.default_rng(1), ["local", "conv", "sparse", "dense"])
    check(graph, with_random_splits(rng, graph.model, 3, 3), kernel, training=False)


@pytest.mark.parametrize(("shape", "dtype"), [((9, 2), "bfloat16"), ((11_001, 3), "float32")])
def test_a_rectified_layer_is_linear_where_it_is_on(shape, dtype):
    """The long one reads its input in place, and the other's halos travel as integers."""
    layers = pt.Local(2, 5, strides=2, activation="relu"), pt.Local(2, 3, use_bias=False)
    model, rng = pt.sequential(shape, *layers), np.random.default_rng(0)
    weights = random_weights(rng, model)
    weights["local_0"]["bias"] *= 0
    net = network(pt.plan(model, 2, 4, dtype=dtype), weights)
    x = rng.standard_normal((3, 4, *shape), np.float32)
    y, tangent = jax.jit(jax.vmap(lambda x: jax.jvp(net, (x,), (2 * x,))))(x)
    assert_close(y, net(x.reshape(12, *shape)).reshape(y.shape), 1e-6)
    assert_close(tangent, 2 * y, 1e-6)


def test_a_map_over_examples_is_one_call_with_a_larger_batch():
    net = network(pt.plan(pt.sequential((9, 2), pt.Local(2, 3)), 1, 4))
    text = jax.jit(jax.vmap(net)).lower(np.ones((5, 4, 9, 2), "f4")).as_text()
    (call,) = [line for line in text.splitlines() if "@partition_forward" in line]
    assert "tensor<9x2x20xf32>" in call


def test_a_gradient_penalty_trains_as_on_one_device():
    model = pt.sequential((80, 8), *[pt.Local(8, 7, activation="tanh")] * 2, pt.Dense(1))
    x = np.random.default_rng(0).standard_normal((8, 80, 8), np.float32)
    weights = random_weights(np.random.default_rng(1), model)

    def penalty(net, batch):
        return (nnx.grad(lambda net, x: net(x).sum(), argnums=1)(net, batch["x"]) ** 2).sum((1, 2))

    net = network(pt.plan(model, 1, 8), weights, kernel="xla")
    gradient = net.as_weights(nnx.jit(nnx.grad(lambda net: penalty(net, {"x": x}).mean()))(net))
    options = {"loss": penalty, "optimizer": optax.sgd(1), "weights": weights, "epochs": 1}
    run = pt.train(model, x, devices=2, batch_size=4, strategy=pt.Sync(2), **options)
    steps = jax.tree.map(np.subtract, weights, run.network.get_weights())
    graph_reference.assert_agrees(steps, jax.device_get(gradient))


def test_as_weights_names_what_does_not_fit():
    one, two = (network(pt.plan(pt.sequential((7, 1), pt.Local(1, 1)), n, 1)) for n in (1, 2))
    with pytest.raises(ValueError, match="made for the same plan"):
        one.as_weights(nnx.state(two, nnx.Param))
    with pytest.raises(ValueError, match=r"give a tree like nnx\.state"):
        one.as_weights(one.get_weights())
