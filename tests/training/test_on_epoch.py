import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_close
from flax import nnx

import partition as pt

MODEL = pt.sequential((6, 1), pt.Local(4, 3, activation="tanh", name="a"), pt.Dense(2, name="b"))
X = np.random.default_rng(0).standard_normal((40, 6), np.float32)
Y = (X[:, 0] > X[:, 5]).astype(int)
STRATEGIES = [pt.Sync(2), pt.Downpour(1, overlap=False), pt.Sandblaster(2)]


def train(**options):
    return pt.train(MODEL, (X, Y), **{"epochs": 3, "batch_size": 8, "devices": 2} | options)


def lines(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
def test_it_sees_each_epoch_and_can_log_and_stop(tmp_path, strategy, capsys):
    kept = []

    def on_epoch(run):
        assert lines(tmp_path) == run.history
        assert (run.summary["epochs"], run.summary["steps"]) == (run.epoch, run.step)
        assert_close(pt.load(tmp_path).get_weights(), run.network.get_weights(), 0)
        kept.append((nnx.clone(run.network), run.network.predict(X)))
        run.log(twice=2 * run.epoch, share=jnp.float32(0.5))
        run.log(unknown=np.nan)
        if run.epoch == 2:
            run.stop()

    run = train(epochs=9, on_epoch=on_epoch, strategy=strategy, out=tmp_path)
    assert (run.epoch, run.summary["ended"]) == (2, "stopped")
    assert [(x["twice"], x["share"], x["unknown"]) for x in lines(tmp_path)] == [
        (2, 0.5, None),
        (4, 0.5, None),
    ]
    assert "twice 4  share 0.5" in capsys.readouterr().err
    np.testing.assert_array_equal(kept[0][0].predict(X), kept[0][1])  # later steps left it alone
    run.log(auc=0.9)
    assert lines(tmp_path) == run.history
    assert run.history[-1]["auc"] == 0.9


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
@pytest.mark.parametrize("trainable", [None, "b"])
def test_weights_that_it_sets_are_trained_on(strategy, trainable):
    def on_epoch(run):
        if run.epoch == 1:  # from here on, no gradient reaches any kernel
            run.network.set_weights(jax.tree.map(np.zeros_like, run.network.get_weights()))

    optimizer = None if isinstance(strategy, pt.Sandblaster) else optax.sgd(0.1)
    run = train(on_epoch=on_epoch, strategy=strategy, optimizer=optimizer, trainable=trainable)
    weights = run.network.get_weights()
    assert not (weights["a"]["kernel"].any() or weights["b"]["kernel"].any())
    assert weights["b"]["bias"].any()


def test_the_best_weights_can_be_put_back_at_the_end(tmp_path):
    first = {}

    def on_epoch(run):
        first.setdefault("weights", run.network.get_weights())
        if run.epoch == 5:
            run.network.set_weights(first["weights"])

    options = {"epochs": 5, "optimizer": optax.sgd(0.05), "test_data": (X, Y), "out": tmp_path}
    run = train(on_epoch=on_epoch, **options)
    assert_close(pt.load(tmp_path).get_weights(), first["weights"], 0)
    accuracies = [line["test_accuracy"] for line in run.history]
    assert run.summary["test_accuracy"] == accuracies[0] != accuracies[-1]


@pytest.mark.parametrize(
    ("scalars", "message"),
    [
        ({"loss": 1}, "the run keeps 'loss' itself"),
        ({"auc": np.ones(3)}, r"auc is an array of shape \(3,\)"),
        ({"note": "good"}, "note is 'good'; give one number"),
    ],
)
def test_mistakes_in_a_log(scalars, message):
    with pytest.raises(ValueError, match=message):
        train(devices=1, on_epoch=lambda run: run.log(**scalars))
