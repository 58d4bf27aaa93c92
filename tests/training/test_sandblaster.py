import threading
import time
from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from cases import assert_close, network
from scipy import optimize, special

import partition as pt
from partition.data import Examples, open_data
from partition.training.job import Job
from partition.training.scoring.losses import cross_entropy
from partition.training.strategies.line_search import Point, line_search
from partition.training.strategies.sandblaster import ShardedVectors
from partition.workers.threads import Threads


def problem(kind, seed, spread):
    """Inputs whose scales span `spread`, their labels, and the float64 loss with its gradient."""
    rng = np.random.default_rng(seed)
    mixing = np.linalg.qr(rng.standard_normal((20, 20)))[0] * np.geomspace(1, 1 / spread, 20)
    x = (rng.standard_normal((500, 20)) @ mixing.T).astype(np.float32)
    z = x @ rng.standard_normal(20) + rng.standard_normal(500)
    y, wide = z if kind == "squared_error" else z > 0, np.c_[x.astype(float), np.ones(500)]

    def loss(w):
        z = wide @ w
        if kind == "squared_error":
            return np.mean((z - y) ** 2), 2 * wide.T @ (z - y) / 500
        return np.mean(np.logaddexp(0, z) - y * z), wide.T @ (special.expit(z) - y) / 500

    return (x, y), loss


def flat(net):
    own = net.get_weights()["dense_0"]
    return np.r_[own["kernel"][:, 0], own["bias"]].astype(float)


@pytest.mark.parametrize(
    ("seed", "spread"), [(0, 1), (1, 10), pytest.param(2, 30, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("kind", ["squared_error", "binary_cross_entropy"])
def test_it_reaches_scipys_optimum_in_about_as_many_iterations(kind, seed, spread, caplog):
    (data, loss), plan = problem(kind, seed, spread), pt.plan(pt.sequential(20, pt.Dense(1)), 3, 64)
    best = optimize.minimize(loss, flat(network(plan)), jac=True, method="L-BFGS-B")
    run = pt.train(plan, data, epochs=1000, loss=kind, strategy=pt.Sandblaster(2))
    assert (run.summary["ended"], "no minimum" in caplog.text) == ("converged", False)
    assert run.epoch <= 1.5 * best.nit
    assert loss(flat(run.network))[0] <= best.fun + 1e-6
    assert run.summary["loss"] == pytest.approx(best.fun, abs=2e-6)


LAYERS = [pt.Local(3, 3, activation="tanh", name="a"), pt.Dense(4, name="d")]
MODEL = pt.sequential((5, 5, 1), *LAYERS)
X = np.random.default_rng(0).standard_normal((211, 5, 5, 1), np.float32)
Y = np.random.default_rng(1).integers(4, size=211)


class Troubled:
    """Replica 1 fails at its third read, and replica 2 is slow."""

    def __init__(self):
        self.reads = []

    def __len__(self):
        return len(X)

    def __getitem__(self, indices):
        name = threading.current_thread().name
        self.reads.append((name, indices))
        if name == "replica 1" and sum(reader == name for reader, _ in self.reads) == 3:
            raise OSError("gone")
        time.sleep({"replica 2": 0.5, "replica 1": 0}.get(name, 0.005))
        return {"x": X[indices], "y": Y[indices]}


@pytest.mark.parametrize(("portion", "devices"), [(1, 1), (10, 2), (50, 3)])
def test_the_gradient_is_that_of_all_examples_with_copies_and_failures(portion, devices):
    data, plan = Troubled(), pt.plan(MODEL, devices, portion)
    examples = Examples(open_data(data, "data")["train"], MODEL.dataflow, "data", None)
    start = network(plan).get_weights()
    moved, loss = reference.descend(LAYERS, start, [(X, Y)], 1.0)
    with closing(Threads(4, devices)) as threads:
        vectors, rounds = ShardedVectors(Job(plan, examples, cross_entropy, None, 0), threads, 4), 0
        while rounds < 3 or not vectors.scheduler.failures:
            assert vectors.evaluate() == pytest.approx(loss, 1e-6)
            rounds += 1
            assert rounds < 1000
        vectors.combine("weights", {"weights": 1, "gradient": -1})
        vectors.server.publish()
    assert_close(vectors.server.network.get_weights(), moved, 1e-6)
    assert sum(len(indices) for _, indices in data.reads) > 1 + rounds * len(X)


def test_any_plan_takes_the_same_steps():
    model = pt.sequential((5, 5, 1), pt.Conv(2, 2, activation="tanh"), *LAYERS)
    one, many = (
        pt.train(model, (X, Y), epochs=5, strategy=pt.Sandblaster(r, history=2), **options)
        for r, options in ((1, {"batch_size": 211}), (2, {"devices": 4, "batch_size": 16}))
    )
    assert_close(many.network.get_weights(), one.network.get_weights())
    losses = [line["loss"] for line in many.history]
    assert (many.step, losses) == (5, sorted(losses, reverse=True))


def test_a_search_that_fails_restores_the_weights(caplog):
    def misleading(net, batch):
        z = net(batch["x"])[:, 0]
        return jax.lax.stop_gradient(2 * z**2) - z**2  # z², with the gradient of its negative

    plan = pt.plan(MODEL, 2, 211)
    run = pt.train(plan, X, epochs=9, loss=misleading, strategy=pt.Sandblaster(1))
    assert (run.epoch, run.summary["ended"]) == (1, "stalled")
    assert "this may be no minimum" in caplog.text
    jax.tree.map(
        np.testing.assert_array_equal, run.network.get_weights(), network(plan).get_weights()
    )


@pytest.mark.slow
def test_inputs_of_very_different_scales_do_not_pass_for_converged_far_from_the_optimum():
    x = np.random.default_rng(0).standard_normal((64, 2)) * [1e-2, 1e5]
    options = {"loss": "squared_error", "strategy": pt.Sandblaster(1), "epochs": 200}
    summary = pt.train(pt.sequential(2, pt.Dense(1)), (x, 100 * x[:, 0]), **options).summary
    assert summary["ended"] != "converged" or summary["loss"] < 1e-6  # the optimum is 0


def test_it_backs_off_from_where_the_loss_is_not_finite():
    def barrier(net, batch):
        z = net(batch["x"])[:, 0]
        return 100 * z - jnp.log(z + 0.02)

    model = pt.sequential(1, pt.Dense(1))
    run = pt.train(model, np.zeros((4, 1)), epochs=50, loss=barrier, strategy=pt.Sandblaster(1))
    assert run.network.get_weights()["dense_0"]["bias"] == pytest.approx(-0.01, 1e-3)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda z: jnp.log(z), "not finite at the first weights"),
        (lambda z: jnp.where(z == 0, z, jnp.nan), "not finite after even the shortest step"),
    ],
)
def test_a_loss_that_is_nowhere_finite_does_not_pass_for_converged(loss, message):
    options = {"loss": lambda net, batch: loss(net(batch["x"])[:, 0]), "epochs": 5}
    with pytest.raises(RuntimeError, match=message):
        pt.train(
            pt.sequential(1, pt.Dense(1)), np.zeros((4, 1)), strategy=pt.Sandblaster(1), **options
        )


@pytest.mark.parametrize("first", [1e-6, 1e-2, 1.0, 1e2, 1e6])
@pytest.mark.parametrize(
    ("loss", "slope"),
    [
        (lambda t: (t - 2) ** 2, lambda t: 2 * (t - 2)),
        (lambda t: (t - 0.3) ** 4, lambda t: 4 * (t - 0.3) ** 3),
        (lambda t: np.hypot(t - 5, 0.01), lambda t: (t - 5) / np.hypot(t - 5, 0.01)),
    ],
)
def test_the_line_search_meets_the_wolfe_conditions(loss, slope, first):
    def at(step):
        return Point(step, loss(step), slope(step))

    found = line_search(at, at(0), first)
    assert found.loss < loss(0)
    assert abs(found.slope) <= 0.9 * abs(slope(0)) or found.loss < 0.5 * loss(0)


@pytest.mark.parametrize(
    ("layer", "message"),
    [(pt.Dropout(0.1, name="x1"), "'x1' draws new masks"), (pt.BatchNorm(name="x1"), "'x1' uses")],
)
def test_dropout_and_batch_statistics_are_refused(layer, message):
    model = pt.sequential((5, 5, 1), layer, pt.Dense(4))
    with pytest.raises(ValueError, match=message):
        pt.train(model, (X, Y), epochs=1, strategy=pt.Sandblaster(1))


def test_a_frozen_batch_norm_is_allowed():
    model = pt.sequential((5, 5, 1), pt.BatchNorm(), pt.Dense(4, name="d"))
    run = pt.train(model, (X, Y), epochs=2, strategy=pt.Sandblaster(1), trainable="d")
    assert run.history[1]["loss"] < run.history[0]["loss"]
