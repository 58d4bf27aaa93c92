"""Half-width values and messages, with float32 weights and sums."""

import jax
import numpy as np
import optax
import pytest
import reference
from cases import assert_close, network, output_and_gradients, random_weights, tiered
from flax import nnx
from graphs import random_graph, some_kinds
from moved import moved_bytes

import partition as pt
from partition.planning.making import changed
from partition.training.server import shards
from partition.verification import checks

LAYERS = [
    pt.Local(4, 3, activation="tanh", name="a"),
    pt.AvgPool(2, strides=1, name="p"),
    pt.Local(5, 3, strides=2, activation="sigmoid", name="b"),
    pt.Dense(4, name="d"),
]
MODEL = pt.sequential((9, 8, 2), *LAYERS)
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((16, 9, 8, 2), np.float32), RNG.integers(4, size=16)


def halved(plan):
    return changed(plan, plan.devices, plan.batch_size, plan.hardware, "bfloat16")


@pytest.mark.parametrize("kernel", ["auto", "xla"])
@pytest.mark.parametrize("devices", [1, 3])
def test_results_are_float32_and_within_the_rounding(devices, kernel):
    rng = np.random.default_rng(devices)
    weights = random_weights(rng, MODEL)
    y, backward = reference.chain(LAYERS, weights, X)
    dy = rng.standard_normal(y.shape, np.float32)
    net = network(pt.plan(MODEL, devices, 16, dtype="bfloat16"), weights, kernel=kernel)
    found = output_and_gradients(net, X, dy)
    assert_close(found, (y, *backward(dy)), 2e-2)
    assert np.abs(found[0] - y).max() > 1e-4  # so something was rounded
    leaves = jax.tree.leaves((found, nnx.state(net, nnx.Param)))
    assert {leaf.dtype for leaf in leaves} == {np.dtype(np.float32)}


@pytest.mark.optimised
@pytest.mark.parametrize(
    "layer", [pt.Local(1, 4096, padding="VALID", name="a"), pt.Dense(1, name="a")]
)
def test_a_long_sum_is_not_rounded_on_its_way(layer):
    """A sum of ones in bfloat16 stops at 256."""
    net = network(pt.plan(pt.sequential((4096, 1), layer), 2, 1, dtype="bfloat16"))
    net.set_weights({"a": {"kernel": np.ones_like(net.get_weights()["a"]["kernel"])}})
    assert net.predict(np.ones((1, 4096, 1), np.float32)).item() == 4096


@pytest.mark.optimised
def test_the_sums_of_a_transposed_layer_are_not_rounded_between_devices():
    model = pt.sequential((2, 1), pt.LocalTranspose(1, 3, use_bias=False, name="a"))
    net = network(pt.plan(model, 2, 1, dtype="bfloat16"))
    net.set_weights({"a": {"kernel": np.ones_like(net.get_weights()["a"]["kernel"])}})
    assert net.predict(np.float32([[[1001], [-1000]]])).ravel().tolist() == [1, 1]


@pytest.mark.parametrize("devices", [1, 2])
def test_contrast_survives_a_large_mean(devices):
    plan = pt.plan(pt.sequential((9, 8, 2), pt.LocalContrastNorm(3)), devices, 16)
    assert_close(network(halved(plan)).predict(X + 200), network(plan).predict(X + 200), 1e-2)


def test_second_derivatives_pass_through_messages():
    model = pt.sequential(6, pt.Dense(8, activation="tanh"), pt.Dense(40, activation="tanh"))

    def curvature(plan):
        net = network(plan, random_weights(np.random.default_rng(0), model), kernel="xla")
        slope = jax.grad(lambda x: (net(x) ** 2).sum())
        return jax.grad(lambda x: (slope(x) ** 2).sum())(X[:4, 0, :6, 0])

    assert_close(
        curvature(pt.plan(model, 2, 4, dtype="bfloat16")), curvature(pt.plan(model, 1, 4)), 3e-2
    )


def test_halos_are_half_as_large():
    model = pt.sequential((32, 32, 8), *[pt.Local(8, 5, activation="relu")] * 3, pt.Dense(1))
    full = pt.plan(model, 4, 32)
    sums = full.summary()["layers"][-1]["sent_bytes"]
    half = halved(full).summary()["sent_bytes"]
    assert moved_bytes(halved(full)) == half == (moved_bytes(full) - sums) // 2 + sums


@pytest.mark.parametrize("share", tiered(range(5), range(2)))
def test_every_kind_of_layer_agrees_with_one_device_and_with_its_plan(share):
    rng = np.random.default_rng([11, share])
    plan = halved(random_graph(rng, some_kinds(3, share, 5)).plan(3, batch=4, pinned=0.4))
    assert [check for check in checks(plan) if not check.passed] == []


@pytest.mark.parametrize("strategy", [pt.Sync(2), pt.Downpour(1, overlap=False)], ids=str)
def test_updates_too_small_for_bfloat16_reach_the_weights(strategy, monkeypatch):
    pushed, take = set(), shards.OptimizingShard._take

    def watch(shard, push):
        pushed.update(str(leaf.dtype) for leaf in jax.tree.leaves(push.gradient))
        take(shard, push)

    monkeypatch.setattr(shards.OptimizingShard, "_take", watch)
    start = random_weights(np.random.default_rng(0), MODEL)
    plan = pt.plan(MODEL, 2, 16 // strategy.replicas, dtype="bfloat16")
    options = {"optimizer": optax.sgd(1e-3), "strategy": strategy, "weights": start}
    run = pt.train(plan, (X, Y), epochs=3, **options)
    end, _ = reference.descend(LAYERS, start, [(X, Y)] * 3, 1e-3)
    changes = (jax.tree.map(np.subtract, w, start) for w in (run.network.get_weights(), end))
    assert_close(*changes, 3e-2)
    assert pushed == ({"bfloat16"} if isinstance(strategy, pt.Downpour) else set())


def test_a_saved_plan_keeps_its_dtype(tmp_path):
    pt.plan(MODEL, 2, 4, dtype="bfloat16").save(tmp_path / "plan.json")
    assert pt.Plan.load(tmp_path / "plan.json").dtype == "bfloat16"


def test_refusals():
    with pytest.raises(ValueError, match=r"dtype: 'float16' is unknown.*bfloat16"):
        pt.plan(MODEL, 1, 4, dtype="float16")
    with pytest.raises(ValueError, match="too coarse for Sandblaster"):
        plan = pt.plan(MODEL, 1, 4, dtype="bfloat16")
        pt.train(plan, (X, Y), epochs=1, strategy=pt.Sandblaster(1))
