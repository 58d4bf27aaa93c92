"""Whole networks with kernel="cuda": on a card, or on its stand-in."""

import derivatives
import graph_reference
import jax
import numpy as np
import pytest
import scipy.sparse
from cases import assert_close, network, output_and_gradients, random_weights, tiered
from flax import linen, nnx
from graphs import RandomGraph, with_random_splits

import partition as pt

pytestmark = pytest.mark.usefixtures("with_card")
MOST = min(jax.device_count(), 3)
COUNTS = sorted({1, MOST})
KINDS = ["local", "sparse", "transposed", "conv", "tied"]


def check(graph, plan):
    weights = random_weights(graph.rng, graph.model)
    x, dy = graph.arrays(graph.inputs, 5), graph.arrays(graph.model.output_shape, 5)
    expected = graph_reference.output_and_gradients(graph.steps, graph.shapes, weights, x, dy, True)
    net = network(plan, weights, kernel="cuda")
    graph_reference.assert_agrees(output_and_gradients(net, x, dy), expected)


def calls(net, x):
    """Of the CUDA kernels and of convolutions, forward and backward."""

    def loss(net, x):
        return (net(x) ** 2).sum()

    text = nnx.jit(nnx.grad(loss, argnums=(0, 1))).lower(net, x).as_text()
    return text.count("custom_call @partition_cuda"), text.count("stablehlo.convolution")


@pytest.mark.parametrize("seed", tiered(range(3), [0]))
@pytest.mark.parametrize("split", tiered(["sites", "features"], ["sites"]))
def test_the_layers_with_kernels(split, seed):
    graph = RandomGraph(np.random.default_rng(seed), KINDS)
    any_splits = split == "features"
    check(
        graph,
        with_random_splits(graph.rng, graph.model, MOST, 5) if any_splits else graph.plan(MOST, 5),
    )


@pytest.mark.slow
@pytest.mark.parametrize("devices", COUNTS)
def test_derivatives_of_any_order(devices):
    graph = RandomGraph(np.random.default_rng(devices), KINDS)
    derivatives.check(graph, graph.plan(devices, 3), "cuda", training=False)


@pytest.mark.parametrize("devices", COUNTS)
def test_each_of_the_three_products_is_a_kernel(devices):
    mask = scipy.sparse.csr_array(np.random.default_rng(0).random((6, 24)) < 0.4)
    layers = (
        pt.Local(2, 3, activation="relu"),
        pt.LocalTranspose(3, 2, strides=2),
        pt.Sparse(2, mask),
    )
    net = network(pt.plan(pt.sequential((12, 2), *layers), devices, 4), kernel="cuda")
    assert calls(net, np.ones((4, 12, 2), np.float32)) == (9, 0)


@pytest.mark.parametrize(
    ("grid", "options"),
    [
        ((9,), {"strides": 2}),
        ((7, 6), {"padding": "VALID", "kernel_dilation": 2}),
        ((4, 5, 3), {"padding": ((0, 3), (2, 1), (1, 1)), "strides": (1, 2, 1)}),
        ((5, 6), {"padding": "CIRCULAR"}),
        ((12_000,), {"strides": 3}),  # which is read where it lies
    ],
)
def test_a_whole_convolution_is_left_to_xla(grid, options):
    model, rng = (
        pt.sequential((*grid, 3), pt.Conv(2, 3, name="a", **options)),
        np.random.default_rng(0),
    )
    weights, x = random_weights(rng, model), rng.standard_normal((4, *grid, 3), np.float32)
    y, backward = jax.vjp(
        linen.Conv(2, (3,) * len(grid), **options).apply, {"params": weights["a"]}, x
    )
    dy, net = (
        rng.standard_normal(y.shape, np.float32),
        network(pt.plan(model, 1, 4), weights, kernel="cuda"),
    )
    dw, dx = backward(dy)
    assert_close(output_and_gradients(net, x, dy), (y, dx, {"a": dw["params"]}))
    assert calls(net, x) == (0, 3)
