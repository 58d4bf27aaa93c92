"""A fine grid that feeds a coarse mesh and reads it again, as in GraphCast."""

import numpy as np
import pytest
from cases import assert_close, network, output_and_gradients, random_weights
from moved import moved_bytes
from scipy import sparse

import partition as pt

FINE, COARSE = 1800, 60


def model(reduce="sum"):
    """The coarse sites are numbered at random, and most of them lie over few of the fine ones."""
    names = np.random.default_rng(0).permutation(COARSE)
    fine = np.arange(FINE).repeat(2)
    coarse = names[((fine / FINE) ** 3 * (COARSE - 1)).astype(int) + np.arange(2 * FINE) % 2]
    up = sparse.csr_array((np.ones(2 * FINE), (coarse, fine)))
    ring = sparse.csr_array((np.ones(COARSE), (names, np.roll(names, 1))))
    x = pt.Input((FINE, 3))
    h, start = pt.Linear(8, activation="tanh")(x), pt.Parameter(np.ones((COARSE, 2)))
    ends = pt.Gather(up, name="sources")(h), pt.Gather(up, end="target")(start)
    e = pt.Linear(8, activation="tanh", name="messages")(pt.Concat()(*ends, pt.Constant(up)))
    mesh = pt.Propagate(ring)(pt.Aggregate(up, reduce=reduce, name="pooled")(e))
    return pt.Model(x, pt.Linear(8, name="y")(pt.Add()(h, pt.Propagate(up.T)(mesh))))


def test_only_rows_of_the_mesh_travel():
    plan = pt.plan(model(), 4, 1)
    layers = {x["name"]: x for x in plan.summary()["layers"]}
    assert layers["messages"]["split"] == layers["pooled"]["split"] == "connections"
    assert layers["sources"]["sent_bytes"] == 0 and layers["messages"]["imbalance"] == 1
    np.testing.assert_array_equal(plan.owners("y")[:, 0], np.arange(FINE) * 4 // FINE)
    assert plan.summary()["sent_bytes"] < 0.2 * FINE * 8 * 4  # a fifth of the output
    assert "connections" in str(plan)


def test_wide_messages_from_narrow_sources_stay_with_their_target():
    up = sparse.random_array((COARSE, FINE), density=0.02, rng=0, format="csr")
    layers = pt.Linear(3), pt.Gather(up), pt.Linear(256), pt.Aggregate(up), pt.Linear(1)
    plan = pt.plan(pt.sequential((FINE, 3), *layers), 4, 1)
    assert "connections" not in {x["split"] for x in plan.summary()["layers"]}


def test_a_maximum_keeps_its_connections_with_their_target():
    plan = pt.plan(model("max"), 4, 1)
    assert "connections" not in {x["split"] for x in plan.summary()["layers"]}


@pytest.mark.parametrize(
    ("devices", "reduce"), [(4, "mean"), pytest.param(7, "sum", marks=pytest.mark.slow)]
)
def test_it_gives_the_result_of_one_device(devices, reduce, tmp_path):
    rng, own = np.random.default_rng(devices), model(reduce)
    plan, weights = pt.plan(own, devices, 1), random_weights(rng, own)
    x, dy = (rng.standard_normal((1, FINE, n), np.float32) for n in (3, 8))
    nets = (network(each, weights) for each in (plan, pt.plan(own, 1, 1)))
    assert_close(*(output_and_gradients(net, x, dy) for net in nets))
    assert moved_bytes(plan) == plan.summary()["sent_bytes"]
    plan.save(tmp_path / "plan.json")
    assert pt.Plan.load(tmp_path / "plan.json") == plan
    plan.save_html(tmp_path / "plan.html")
