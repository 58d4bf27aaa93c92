"""On whatever devices JAX has: CPUs as a rule, and others by scripts/checks/accelerator.py."""

import json

import graph_reference
import jax
import numpy as np
import optax
import pytest
import reference
import stand_in
from cases import assert_close, network, output_and_gradients, random_weights, tiered
from graphs import every_kind

import partition as pt

KERNELS = tiered(["xla"] if jax.default_backend() == "tpu" else ["xla", "cuda"], ["xla"])
pytestmark = [
    pytest.mark.optimised,
    pytest.mark.usefixtures("with_card"),
]

MOST = min(jax.device_count(), 4)
COUNTS = tiered(sorted({1, MOST}), [MOST], [])
LAYERS = [
    pt.Local(4, 3, activation="tanh", name="a"),
    pt.AvgPool(2, name="p"),
    pt.Local(5, 3, activation="sigmoid", name="b"),
    pt.Dense(4, name="d"),
]
MODEL = pt.sequential((10, 8, 2), *LAYERS)
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((16, 10, 8, 2), np.float32), RNG.integers(4, size=16)
WEIGHTS = random_weights(RNG, MODEL)


@pytest.mark.slow
@pytest.mark.parametrize("devices", COUNTS)
@pytest.mark.parametrize("share", range(4))
@pytest.mark.parametrize("kernel", KERNELS)
def test_every_kind_of_layer(share, devices, kernel):
    graph = every_kind(share, 4)
    weights = random_weights(graph.rng, graph.model)
    x, dy = graph.arrays(graph.inputs, 5), graph.arrays(graph.model.output_shape, 5)
    expected = graph_reference.output_and_gradients(graph.steps, graph.shapes, weights, x, dy, True)
    net = network(graph.plan(devices, 5), weights, kernel=kernel)
    graph_reference.assert_agrees(output_and_gradients(net, x, dy), expected)


@pytest.mark.parametrize("devices", COUNTS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_bfloat16(devices, kernel):
    y, backward = reference.chain(LAYERS, WEIGHTS, X)
    net = network(pt.plan(MODEL, devices, 16, dtype="bfloat16"), WEIGHTS, kernel=kernel)
    assert_close(
        output_and_gradients(net, X, np.ones_like(y, "f4")), (y, *backward(y * 0 + 1)), 3e-2
    )


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS if stand_in.REAL else ["xla"])  # a stand-in is too slow
def test_a_layer_of_several_blocks_on_any_chip(kernel):
    layers = [pt.Local(2, 9, name="a")]
    model, rng = pt.sequential((44, 44, 4), *layers), np.random.default_rng(0)
    weights, x = random_weights(rng, model), rng.standard_normal((128, 44, 44, 4), np.float32)
    y, backward = reference.chain(layers, weights, x)  # its patches take 321 MB
    dy = rng.standard_normal(y.shape, np.float32)
    net = network(pt.plan(model, 1, 128), weights, kernel=kernel)
    assert_close(output_and_gradients(net, x, dy), (y, *backward(dy)))


@pytest.mark.parametrize("strategy", [pt.Sync(), pt.Downpour(1, overlap=False)], ids=str)
@pytest.mark.parametrize("kernel", KERNELS)
def test_training_resuming_and_loading(strategy, kernel, tmp_path):
    options = {"optimizer": optax.sgd(0.1), "strategy": strategy, "out": tmp_path / "run"}
    plan, options["kernel"] = pt.plan(MODEL, MOST, 16), kernel
    pt.train(plan, (X, Y), epochs=2, weights=WEIGHTS, **options)
    pt.train(plan, (X, Y), epochs=3, resume=True, **options)
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["kernel"] == kernel
    end, _ = reference.descend(LAYERS, WEIGHTS, [(X, Y)] * 3, 0.1)
    net = pt.load(tmp_path / "run", kernel=kernel)
    assert_close(net.get_weights(), end)
    assert_close(net.predict(X), reference.chain(LAYERS, end, X)[0])
