"""Optimisers in training, against Optax itself on `get_weights()`."""

import threading
from functools import cache

import jax
import numpy as np
import optax
import pytest
import reference
from cases import assert_close, network, random_weights, tiered
from graphs import RandomGraph

import partition as pt
from partition.training.optimizer.adapters import Adapters

MODEL = pt.sequential((7, 2), pt.Local(2, 3, activation="tanh", name="a"), pt.Dense(3, name="b"))
RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.standard_normal((6, 7, 2), np.float32), random_weights(RNG, MODEL)
ALONE = pt.Downpour(1, overlap=False)


def local_kernels(weights):
    return jax.tree.map(lambda w: w.ndim > 2, weights)


OPTIMISERS = {
    "muon": optax.contrib.muon(0.1),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "mask by axes": optax.adamw(0.01, weight_decay=9, mask=local_kernels),
    "masked state": optax.chain(optax.masked(optax.trace(0.9), local_kernels), optax.sgd(0.1)),
    "frozen by axes": optax.chain(optax.sgd(0.1), optax.masked(optax.set_to_zero(), local_kernels)),
    "norm": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1)),
    "mean": optax.chain(optax.clip_by_block_rms(0.01), optax.sgd(1)),
    "noise": optax.noisy_sgd(0.1, key=0),
    "lamb": optax.lamb(0.1),
    "adagrad": optax.adagrad(0.1),
}


def loss(net, batch):
    return (net(batch["x"]) ** 2).sum(1) / 2


def train(optimizer, devices=3, epochs=3, **options):
    usual = {"loss": loss, "weights": WEIGHTS, "batch_size": len(X)}
    run = pt.train(MODEL, X, epochs=epochs, optimizer=optimizer, devices=devices, **usual | options)
    return run.network.get_weights()


@cache
def by_optax(optimizer, steps=3):
    layers = [node.layer for node in MODEL.dataflow.layers]
    weights, state, update = WEIGHTS, optimizer.init(WEIGHTS), jax.jit(optimizer.update)
    for _ in range(steps):
        y, backward = reference.chain(layers, weights, X)
        updates, state = update(backward(y / len(X))[1], state, weights)
        weights = jax.tree.map(np.add, weights, updates)
    return weights


@pytest.mark.parametrize("devices", tiered([1, 3], [3]))
@pytest.mark.parametrize("name", OPTIMISERS)
def test_sync_gives_what_optax_does_on_the_public_weights(name, devices):
    assert_close(train(OPTIMISERS[name], devices), by_optax(OPTIMISERS[name]))


@pytest.mark.parametrize(
    ("name", "devices", "shards"),
    [("muon", 2, 1), ("norm", 3, 1), ("mask by axes", 3, 3), ("adagrad", 2, 2)],
)
def test_so_does_downpour_on_as_many_shards_as_it_can(name, devices, shards):
    def count(run):
        assert sum(thread.name.startswith("shard") for thread in threading.enumerate()) == shards

    found = train(OPTIMISERS[name], devices, strategy=ALONE, on_epoch=count)
    assert_close(found, by_optax(OPTIMISERS[name]))


@pytest.mark.parametrize(
    "optimizer",
    [
        *(make(0.1) for make in (optax.adagrad, optax.adamw, optax.lamb, optax.lion, optax.radam)),
        optax.chain(optax.adam(0.1), optax.clip_by_global_norm(1)),
        optax.apply_if_finite(optax.MultiSteps(optax.rmsprop(0.1), 2).gradient_transformation(), 1),
        optax.inject_hyperparams(optax.sgd)(optax.warmup_cosine_decay_schedule(0, 1, 2, 9), 0.9),
        OPTIMISERS["norm"],
    ],
)
def test_most_optimisers_are_left_as_they_are(optimizer):
    plan = pt.plan(MODEL.with_head("b", pt.Dense(1)), 3, 6)
    assert Adapters(optimizer, plan, ()).optimizer is optimizer


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_a_pruning_mask_is_in_the_public_order_though_the_leaf_has_its_shape(wrap):
    model, mask = pt.sequential(8, pt.Dense(8, use_bias=False, name="d")), np.tri(8, dtype="f4")
    prune = optax.stateless(wrap(lambda u, _: jax.tree.map(lambda x: x * mask, u)))
    options = {"optimizer": optax.chain(optax.sgd(1), prune), "loss": "squared_error", "epochs": 1}
    run = pt.train(model, (np.ones((1, 8)),) * 2, weights={"d": {"kernel": 0 * mask}}, **options)
    assert_close(run.network.get_weights()["d"]["kernel"], mask / 4)


def test_a_mask_by_axes_gathers_nothing():
    assert Adapters(OPTIMISERS["mask by axes"], pt.plan(MODEL, 3, 6), ()).elementwise


@pytest.mark.parametrize("seed", range(3))
def test_every_layout_leads_to_the_public_weights_and_back(seed):
    rng = np.random.default_rng(seed)
    model = RandomGraph(rng, ["local", "conv", "sparse", "dense", "dense"]).model
    weights = random_weights(rng, model)
    net = network(pt.plan(model, 7, 2), weights)
    layouts = net.program.layouts
    leaves = {k: {n: np.asarray(v[...]) for n, v in own.items()} for k, own in net.layers.items()}
    assert_close(jax.tree.map(lambda x, w: x.to_public(w), layouts, leaves), weights, 0)
    assert_close(
        jax.jit(lambda ws: jax.tree.map(lambda x, w: x.to_leaf(w), layouts, ws))(weights), leaves, 0
    )


@pytest.mark.parametrize("strategy", [pt.Sync(), ALONE], ids=["sync", "downpour"])
def test_labels_may_name_layers_that_do_not_train(strategy, tmp_path):
    each = {"slow": optax.sgd(0.001), "fast": optax.sgd(0.1, momentum=0.9)}
    options = {"trainable": "b", "strategy": strategy, "devices": 2}
    labelled = optax.partition(each, {"a": "fast", "b": "fast"})
    train(labelled, epochs=1, out=tmp_path, **options)
    expected = train(optax.partition(each, {"b": "fast"}), **options)
    assert_close(train(labelled, out=tmp_path, resume=True, **options), expected, 0)


def test_a_state_of_public_shapes_goes_on_with_other_devices(tmp_path):
    train(optimizer := OPTIMISERS["adafactor"], epochs=1, out=tmp_path)
    train(optimizer, 2, epochs=2, out=tmp_path, resume=True, strategy=ALONE)
    assert_close(train(optimizer, 4, out=tmp_path, resume=True), by_optax(optimizer))
