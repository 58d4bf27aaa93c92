import gc
import json
import re
import signal
import weakref

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import partition as pt

MODEL = pt.sequential((6, 1), pt.Local(4, 3, activation="relu"), pt.Dense(2))
X = np.random.default_rng(0).standard_normal((90, 6), np.float32)
Y = (X[:, 0] > X[:, 5]).astype(int)


def train(model=MODEL, data=(X, Y), **options):
    return pt.train(model, data, **{"epochs": 1, **options})


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def test_a_run_is_kept_in_its_folder_and_never_overwritten(tmp_path):
    run = train(epochs=3, batch_size=16, devices=2, test_data=(X[:35], Y[:35]), out=tmp_path)

    files = contents(tmp_path)
    assert json.loads(files["summary.json"]) == run.summary
    assert [json.loads(line) for line in files["metrics.jsonl"].splitlines()] == run.history
    assert [line["step"] for line in run.history] == [6, 12, 18]
    assert run.history[-1]["loss"] < run.history[0]["loss"]
    assert (run.summary["steps"], run.summary["version"]) == (18, 1)
    assert run.summary["kernel"].startswith("native")
    assert pt.Plan.load(tmp_path / "plan.json") == pt.plan(MODEL, 2, 16)
    hits = pt.load(tmp_path, devices=3).predict(X[:35]).argmax(1) == Y[:35]
    assert run.summary["test_accuracy"] == hits.mean()

    for overwrite in (
        lambda: train(out=tmp_path),
        lambda: run.network.save(tmp_path),
        lambda: pt.plan(MODEL, 5, 1).save(tmp_path / "plan.json"),
    ):
        with pytest.raises(FileExistsError, match="holds a finished run"):
            overwrite()
    assert contents(tmp_path) == files


@pytest.mark.parametrize("name", ["network.npz", "metrics.jsonl", "plan.json"])
def test_other_work_in_the_folder_is_kept(tmp_path, name):
    pt.plan(MODEL, 5, 1).save(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=name):
        train(out=tmp_path)
    assert contents(tmp_path) == before


def test_a_run_that_diverges_says_so_and_frees_its_folder(tmp_path):
    with pytest.raises(
        RuntimeError, match=r"the loss is (nan|inf) at step \d+; lower the learning"
    ):
        train(optimizer=optax.sgd(1e30), batch_size=8, out=tmp_path)
    assert not contents(tmp_path)


def test_a_last_update_that_is_not_finite_is_not_saved(tmp_path):
    with pytest.raises(RuntimeError, match=r"weights of layer '\w+' are not finite at step 2"):
        train(
            optimizer=optax.sgd(lambda step: jnp.where(step < 1, 0.1, jnp.inf)),
            epochs=2,
            out=tmp_path,
        )
    assert np.isfinite(pt.load(tmp_path).predict(X)).all()


def test_large_integers_are_converted_by_value_as_in_serving():
    x = (X * 1e10).astype(np.int64)
    run = train(pt.sequential((6,), pt.Rescale(1e-10), pt.Dense(2)), (x, Y), optimizer=optax.sgd(0))
    served = optax.softmax_cross_entropy_with_integer_labels(run.network(x), Y).mean()
    assert run.summary["loss"] == pytest.approx(float(served), rel=1e-5)


def test_an_own_loss_may_leave_examples_unlabelled(caplog):
    def loss(net, batch):
        return net(batch["x"])[:, 0] ** 2

    run = train(loss=loss, test_data=(X, np.where(np.arange(90) < 30, Y, -1)))
    assert run.summary["test_accuracy"] == (run.network.predict(X).argmax(1) == Y)[:30].mean()
    assert train(loss=loss, test_data=(X, Y / 2)).summary["test_accuracy"] is None
    assert caplog.text.count("The test data is not used") == 1


def test_faults_in_mapped_test_files_lose_no_work(tmp_path):
    def write(x_test, y_test):
        for name, array in {"x_train": X, "y_train": Y, "x_test": x_test, "y_test": y_test}.items():
            np.save(tmp_path / name, array)

    write(X, np.append(Y[1:], [7]))
    with pytest.raises(ValueError, match="value 7 in example 89"):
        train(data=tmp_path, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    write(np.where(X.max() == X, np.nan, X), Y)
    with pytest.raises(ValueError, match="value nan"):
        train(data=tmp_path, out=tmp_path / "run")
    assert pt.load(tmp_path / "run").plan.model == MODEL


def test_ctrl_c_is_not_lost_in_a_place_where_python_drops_exceptions():
    class Dropped:
        def __del__(self):
            raise KeyboardInterrupt

    def loss(net, batch):
        Dropped()
        return net(batch["x"])[:, 0] ** 2

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(loss=loss, epochs=2000)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_loss_of_logits_and_labels_is_told_what_it_gets():
    with pytest.raises(TypeError, match=r"called as loss\(net, batch\)"):
        train(loss=optax.softmax_cross_entropy_with_integer_labels)


@pytest.mark.parametrize(
    "strategy",
    [
        pt.Sync(2, all_reduce="ring"),
        pt.Downpour(2),
        pt.Downpour(2, n_fetch=2, n_push=2, local_learning_rate=0.05, warmup_steps=9),
        pt.Downpour(3, max_staleness=1),
        pt.Sandblaster(2),
    ],
    ids=str,
)
def test_every_strategy_fits_a_plane(strategy):
    x = np.random.default_rng(0).random((100, 2), np.float32)
    run = train(
        pt.sequential((2,), pt.Dense(1, name="plane")),
        {"x": x, "height": x @ [0.1, 0.2] + 0.3},
        loss=lambda net, batch: (net(batch["x"])[:, 0] - batch["height"]) ** 2,
        optimizer=None if isinstance(strategy, pt.Sandblaster) else optax.sgd(0.05),
        strategy=strategy,
        batch_size=16,
        epochs=300,
    )
    weights = run.network.get_weights()["plane"]
    np.testing.assert_allclose([*weights["kernel"][:, 0], *weights["bias"]], [0.1, 0.2, 0.3], 1e-2)
    assert run.summary["test_accuracy"] is None


def test_the_bar_shows_loss_speed_and_time_left(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    train(epochs=2, batch_size=4)
    assert re.search(
        r"loss \d\.\d+ +[\d,]+ examples/s.*\d:\d\d:\d\d.* left", capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"loss": "crossentropy"}, "did you mean 'cross_entropy'"),
        ({"loss": lambda net, batch: net(batch["x"]).sum()}, "one value for each example"),
        ({"optimizer": "adam"}, "give one from Optax"),
        ({"strategy": "downpour"}, r"give pt\.Sync"),
        ({"strategy": pt.Sandblaster(1), "optimizer": optax.sgd(1)}, "takes no optimizer"),
        ({"on_epoch": "print"}, "give a function that takes the run"),
        ({"resume": "runs/a"}, "give True or False"),
        ({"checkpoint_every": 0}, "checkpoint_every is 0"),
        ({"backend": "mpi"}, "backend: 'mpi' is unknown"),
        ({"strategy": pt.Downpour(6), "devices": 3}, "6 replicas of 3 need 18 devices"),
        (
            {"model": pt.plan(MODEL, 2, 8), "devices": 3},
            "devices is 3, but the plan was made for 2",
        ),
        ({"model": pt.sequential((6, 1), pt.Dense(1))}, "2 or more classes"),
        ({"model": pt.sequential((6,), pt.Rescale(2))}, "no weights to train"),
        ({"test_data": (X[:, 1:], Y)}, r"the test data: 'x' has shape \(90, 5\)"),
    ],
)
def test_mistakes_leave_nothing_behind(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(out=tmp_path, **options)
    assert not contents(tmp_path)


@pytest.mark.parametrize("devices", [1, 2])
def test_batches_are_freed_without_the_garbage_collector(devices):
    alive, seen = [], []

    class Data:
        def __len__(self):
            return 80

        def __getitem__(self, indices):
            x = np.ones((len(indices), 64, 1), np.float32)
            seen.append(weakref.ref(x))
            alive.append(sum(each() is not None for each in seen))
            return {"x": x, "y": indices % 2}

    gc.disable()
    try:
        model = pt.sequential((64, 1), pt.Local(1, 3), pt.Dense(2))
        pt.train(model, Data(), epochs=1, batch_size=2, devices=devices)
    finally:
        gc.enable()
    assert max(alive) < 10
