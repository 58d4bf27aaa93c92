"""Every kind of layer, among others and with random owners, against its formula in float64."""

import graph_reference
import numpy as np
import pytest
from cases import KERNELS, assert_close, network, output_and_gradients, pick, random_weights, tiered
from graphs import random_graph, some_kinds

import partition as pt


@pytest.mark.parametrize("devices", tiered(range(1, 9), [1, 3], [8]))
@pytest.mark.parametrize("share", range(5))
def test_outputs_and_gradients(share, devices):
    rng = np.random.default_rng([devices, share])
    graph = random_graph(rng, some_kinds(devices, share, 5))
    batch, training = pick(rng, 3, 8, 19), rng.random() < 0.7
    weights = random_weights(rng, graph.model)
    x, dy = graph.arrays(graph.inputs, batch), graph.arrays(graph.model.output_shape, batch)
    expected = graph_reference.output_and_gradients(
        graph.steps, graph.shapes, weights, x, dy, training
    )
    kernel = KERNELS[(devices + share) % len(KERNELS)]
    net = network(graph.plan(devices, batch), weights, kernel=kernel)
    net.train() if training else net.eval()
    graph_reference.assert_agrees(output_and_gradients(net, x, dy), expected)


def test_an_activation_from_numpy_is_explained():
    model = pt.sequential(2, pt.Dense(2, activation=np.tanh, name="a"))
    with pytest.raises(ValueError, match=r"layer 'a': JAX cannot trace.*jax\.numpy"):
        network(pt.plan(model, 1, 1))(np.ones((1, 2)))


@pytest.mark.parametrize("shapes", [[(4, 6), (2, 3, 4), (24,)], [(3, 2, 4), (24, 1), (1, 24)]])
@pytest.mark.parametrize("pinned", [False, True])
def test_reshaping_parts_moves_values_and_gradients_as_numpy_does(shapes, pinned):
    rng = np.random.default_rng(0)
    layers = [pt.Reshape(shape, name=f"r{i}") for i, shape in enumerate(shapes)]
    model = pt.sequential(
        24, pt.Reshape((8, 3)), pt.Local(3, 1, use_bias=False, name="same"), *layers
    )
    owners = {x.name: rng.integers(3, size=x.shape[:-1] or x.shape) for x in layers if pinned}
    x, dy = rng.standard_normal((2, 5, 24), np.float32)
    identity = {"same": {"kernel": np.broadcast_to(np.eye(3), (8, 1, 3, 3))}}
    net = network(pt.plan(model, 3, 5, owners=owners), identity)
    y, dx, _ = output_and_gradients(net, x, dy.reshape(5, *shapes[-1]))
    assert_close((y, dx), (x.reshape(5, *shapes[-1]), dy), 0)


def test_a_norms_gradient_has_no_part_along_a_large_mean():
    """Adding the same to all examples changes nothing, however the mean is rounded."""
    rng = np.random.default_rng(0)
    noise, dy = rng.standard_normal((2, 24, 6, 1), np.float32)
    model = pt.sequential((6, 1), pt.BatchNorm(per_site=True, epsilon=1e-8))
    _, dx, _ = output_and_gradients(network(pt.plan(model, 1, 24)), 1000 + noise / 100, dy)
    assert np.abs(dx.sum(0)).max() < 1e-5 * np.abs(dx).max()
