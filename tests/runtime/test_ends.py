"""Inputs, outputs, labels and viewed weights lie in parts, and users still see ordinary arrays."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_close, network, output_and_gradients, random_weights, tiered
from flax import nnx
from moved import COLLECTIVE
from partition.models import le_autoencoder
from scipy import sparse

import partition as pt
from partition.runtime.execution import boundary as ends
from partition.verification.compiled import compile_step


def field(grid):
    return pt.sequential((*grid, 2), pt.Rescale(0.5), pt.Local(3, 3), pt.Local(2, 3, name="y"))


def ring(sites):
    mask = sparse.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(sites, sites))
    order = np.random.default_rng(0).permutation(sites)
    return pt.sequential((sites, 2), pt.Sparse(2, sparse.csr_array(mask)[order][:, order]))


def largest_array(text):
    shapes = re.findall(r"f32\[([\d,]+)\]", text)
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


MODELS = [field((13, 11)), ring(61), field((50,)), field((3, 9, 10))]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("number", tiered(range(4), range(2)))
def test_a_device_is_given_only_the_sites_that_it_reads(number, large, monkeypatch):
    if large:
        monkeypatch.setattr(ends, "MOST_COPIED", 0)
    rng, model, batch = np.random.default_rng(number), MODELS[number], 3 + large
    plan, weights = pt.plan(model, 4, batch), random_weights(rng, model)
    (given,) = plan.step.inputs.values()
    assert given.rows < 0.6 * given.node.sites
    x = rng.standard_normal((batch, *given.node.shape), np.float32)
    dy = rng.standard_normal((batch, *model.output_shape), np.float32)
    expected = output_and_gradients(network(pt.plan(model, 1, batch), weights), x, dy)
    assert_close(output_and_gradients(network(plan, weights), x, dy), expected)
    assert_close(network(plan, weights)(x), expected[0])


def test_an_output_is_an_ordinary_array_in_slabs():
    y = network(pt.plan(field((16, 12)), 4, 2))(np.ones((2, 16, 12, 2)))
    assert [shard.data.shape for shard in y.addressable_shards] == [(2, 4, 12, 2)] * 4


@pytest.mark.parametrize("own_loss", [False, True])
@pytest.mark.parametrize("strategy", [pt.Sync(2), pt.Downpour(1, overlap=False)])
def test_training_on_parts_gives_the_one_device_result(strategy, own_loss):
    rng, model = np.random.default_rng(0), field((13, 11))
    data = tuple(rng.standard_normal((2, 11, 13, 11, 2), np.float32))

    def loss(net, batch):  # the input is used as it was fed, changed, and as a target
        errors = net(batch["x"]) - batch["y"], net(2 * batch["x"]) - batch["x"]
        return sum((e**2).mean((1, 2, 3)) for e in errors)

    def trained(devices):
        options = {"strategy": strategy, "batch_size": 3, "epochs": 2}
        options |= {"optimizer": optax.sgd(0.1), "loss": loss if own_loss else "squared_error"}
        run = pt.train(model, data, devices=devices, **options)
        return run.network.get_weights(), run.network(data[0])

    assert_close(trained(3), trained(1))


def test_a_spectral_loss():
    data = tuple(np.random.default_rng(0).standard_normal((2, 4, 12, 8, 2), np.float32))

    def loss(net, batch):
        found, wanted = (jnp.fft.fft2(y[..., 0]) for y in (net(batch["x"]), batch["y"]))
        return jnp.abs(found - wanted).mean((1, 2))

    options = {"loss": loss, "epochs": 1, "batch_size": 4, "optimizer": optax.sgd(0.1)}
    runs = (pt.train(field((12, 8)), data, devices=n, **options) for n in (2, 1))
    assert_close(*(run.network.get_weights() for run in runs))


def test_a_penalty_on_weights_gathers_nothing():
    net = network(pt.plan(pt.sequential((24, 24, 3), pt.Local(2, 3, name="y")), 4, 1))
    structure, weights, tables = nnx.split(net, nnx.Param, ...)

    def penalty(weights, tables):
        kernel = nnx.merge(structure, weights, tables, copy=True).weights("y")["kernel"]
        return ((kernel[1:] - kernel[:-1]) ** 2).sum()

    step = jax.jit(jax.value_and_grad(penalty)).lower(weights, tables).compile()
    kernel = net.get_weights()["y"]["kernel"]
    assert_close(step(weights, tables)[0], (np.diff(kernel, axis=0) ** 2).sum())
    assert "all-gather" not in {kind for _, kind, _ in COLLECTIVE.findall(step.as_text())}
    assert largest_array(step.as_text()) < 0.5 * kernel.size


def test_memory_and_traffic_of_a_dense_prediction_shrink_with_the_devices():
    model = pt.sequential((1024, 1024, 32), pt.Conv(32, 3), pt.Conv(32, 3))
    one, many = (pt.plan(model, devices, 1).summary() for devices in (1, 64))
    assert 32 * many["memory_bytes"][0] <= one["memory_bytes"][0]
    assert many["needed_bytes"] <= 2.5 * 4 * math.prod(model.output_shape)


@pytest.mark.slow
def test_no_input_or_output_of_the_autoencoder_is_ever_whole():
    model = le_autoencoder.model
    graph = model.dataflow
    names = [*(x.name for x in graph.inputs), *graph.output_names]
    wholes = {math.prod(graph.nodes[name].shape) for name in names}

    def sizes(devices):
        text = compile_step(pt.plan(model, devices, 13), None, "auto").as_text()
        shapes = {math.prod(map(int, x.split(","))) for x in re.findall(r"f32\[([\d,]+)\]", text)}
        return {size // 13 for size in shapes if size % 13 == 0}  # no other axis has that length

    assert wholes <= sizes(1)
    assert not wholes & sizes(8)
