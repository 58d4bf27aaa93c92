"""Validation, metrics, patience, class weights and ignored labels, beside scikit-learn."""

import json

import numpy as np
import optax
import pytest
from cases import assert_close
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import expit, softmax
from sklearn import metrics as sk
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import LogisticRegression
from sklearn.utils import compute_sample_weight

import partition as pt
from partition.training.scoring.metrics import METRICS

RNG = np.random.default_rng(0)
X, V = RNG.standard_normal((2, 45, 6), np.float32)
Y, W = (np.digitize(x[:, 0] + RNG.standard_normal(45), [0.3, 1.2]) for x in (X, V))
STRATEGIES = [pt.Sync(2), pt.Downpour(1, overlap=False), pt.Sandblaster(2)]


def linear(outputs):
    return pt.sequential(6, pt.Dense(outputs, name="out"))


def still(model, data, **options):
    """Its first line is of the weights that it ends with."""
    run = pt.train(model, data, epochs=1, optimizer=optax.sgd(0.0), batch_size=8, **options)
    return run.history[0], run.network


def metric(name, outputs, y, counted, cuts):
    found = METRICS[name]()
    for pieces in zip(*(np.split(x, cuts) for x in (outputs, y, counted)), strict=True):
        found.add(*pieces)
    return found.result()


@given(st.integers(0, 999), st.integers(1, 4))
def test_metrics_are_scikit_learns_with_ties_masks_and_any_batches(seed, width):
    rng = np.random.default_rng(seed)
    z, cuts = rng.integers(-3, 4, (40, width)) / 2, np.sort(rng.integers(40, size=3))
    bits, counted = rng.random(z.shape) < 0.4, rng.random(z.shape) < 0.8
    bits[:2], counted[:2] = [[True], [False]], True
    columns = [(a[c], b[c]) for a, b, c in zip(bits.T, z.T, counted.T, strict=True)]
    expected = np.mean([sk.roc_auc_score(*pair) for pair in columns])
    assert metric("auc", z, bits, counted, cuts) == pytest.approx(expected)
    expected = np.mean([sk.r2_score(a + 1e7, b + 1e7) for a, b in columns])
    assert metric("r2", z + 1e7, bits + 1e7, counted, cuts) == pytest.approx(expected)

    z, y = rng.standard_normal((40, width + 2)), np.arange(40) % (width + 2)
    kept = (np.arange(40) < 6) | counted[:, 0]
    expected = sk.roc_auc_score(y[kept], softmax(z, 1)[kept], multi_class="ovr")
    assert metric("auc", z, y, kept, cuts) == pytest.approx(expected)
    expected = sk.accuracy_score(y[kept], z.argmax(1)[kept])
    assert metric("accuracy", z, y, kept, cuts) == pytest.approx(expected)


@pytest.mark.parametrize("class_weight", [None, "balanced", [1, 2, 5], {2: 4}], ids=str)
def test_losses_and_metrics_of_classes(class_weight):
    options = {"validation_data": (V, W), "test_data": (X, Y), "metrics": ["auc", "accuracy"]}
    line, net = still(linear(3), (X, Y), class_weight=class_weight, **options)
    table = dict(enumerate(class_weight)) if isinstance(class_weight, list) else class_weight
    by_class = dict(zip(Y, compute_sample_weight(table, Y), strict=True))
    for loss, half, x, y in [("loss", "test", X, Y), ("validation_loss", "validation", V, W)]:
        p = softmax(net.predict(x).astype(float), 1)
        weights = [*map(by_class.get, y)]
        assert line[loss] == pytest.approx(sk.log_loss(y, p, sample_weight=weights), 1e-5)
        assert line[f"{half}_auc"] == pytest.approx(sk.roc_auc_score(y, p, multi_class="ovr"))
        assert line[f"{half}_accuracy"] == sk.accuracy_score(y, p.argmax(1))


def own_loss(net, batch):
    return optax.sigmoid_binary_cross_entropy(net(batch)[:, 0], batch["y"])


@pytest.mark.parametrize(
    ("strategy", "loss"),
    [*zip(STRATEGIES, ["binary_cross_entropy", own_loss, own_loss], strict=True)],
    ids=["sync", "downpour", "sandblaster"],
)
def test_every_strategy_reaches_scikit_learns_weighted_optimum(strategy, loss):
    y = np.where(np.arange(45) % 5, Y > 0, -1)
    optimizer = None if isinstance(strategy, pt.Sandblaster) else optax.sgd(1.0, 0.75)
    options = {"class_weight": "balanced", "ignore_label": -1, "loss": loss, "verbose": False}
    options |= {"strategy": strategy, "optimizer": optimizer, "batch_size": 45 if optimizer else 8}
    found = pt.train(linear(1), (X, y), epochs=120, **options).network.get_weights()["out"]
    # Such weights drown the penalty, whose argument's name differs between versions.
    peer = LogisticRegression(class_weight="balanced", tol=1e-9)
    peer.fit(X[y >= 0], y[y >= 0], sample_weight=1e12)
    assert_close([found["kernel"].T, found["bias"]], [peer.coef_, peer.intercept_], 2e-3)


@pytest.mark.parametrize("form", ["numbers", "one-hot", "own loss"])
def test_unlabelled_sites_count_nowhere(form):
    model = pt.sequential((6, 1), pt.Local(3, 3), pt.Dropout(0.5 * (form == "numbers")))
    y = np.where(V > 0.3, np.digitize(X, [0, 1]), 255)
    y[0] = 255
    labels = np.where(y[..., None] == 255, 255, np.eye(3)[y % 3]) if form == "one-hot" else y

    def loss(net, batch):
        return optax.softmax_cross_entropy_with_integer_labels(net(batch), batch["y"])

    options = {"ignore_label": 255, "class_weight": "balanced", "devices": 2, "metrics": "accuracy"}
    options["loss"] = loss if form == "own loss" else "cross_entropy"
    line, net = still(model, (X, labels), validation_data=(X, labels), **options)
    p, known = softmax(net.predict(X).astype(float), -1)[y < 255], y[y < 255]
    expected = sk.log_loss(known, p, sample_weight=compute_sample_weight("balanced", known))
    assert line["validation_loss"] == pytest.approx(expected, 1e-5)
    assert (line["loss"] == pytest.approx(expected, 1e-5)) == (form != "numbers")  # by dropout
    assert line["validation_accuracy"] == sk.accuracy_score(known, p.argmax(1))


def test_missing_values_of_a_regression():
    y = np.where(V[:, :2] > 0.5, np.nan, X[:, :2])
    data = {"x_train": X, "y_train": y, "x_val": X, "y_val": y, "x_test": V, "y_test": V[:, :2]}
    line, net = still(linear(2), data, loss="squared_error", ignore_label=np.nan, metrics=["r2"])
    expected = np.nanmean((net.predict(X) - y) ** 2)
    assert [line["loss"], line["validation_loss"]] == pytest.approx([expected] * 2, 1e-5)
    assert line["test_r2"] == pytest.approx(sk.r2_score(V[:, :2], net.predict(V)), 1e-5)


def test_a_sparse_input_is_validated():
    x = pt.Input((6,), sparse=True)
    data = sparse.csr_array(X * (X > 0)), Y > 0
    options = {"loss": "binary_cross_entropy", "validation_data": data, "class_weight": [1, 3]}
    line, net = still(pt.Model(x, pt.Dense(1)(x)), data, devices=2, **options)
    expected = sk.log_loss(Y > 0, expit(net.predict(data[0])), sample_weight=1 + 2 * (Y > 0))
    assert [line["loss"], line["validation_loss"]] == pytest.approx([expected] * 2, 1e-5)


def test_an_own_loss_with_binary_labels_is_told_how_to_be_tested(caplog):
    options = {"loss": own_loss, "test_data": (V, W > 0)}
    assert still(linear(1), (X, Y > 0), **options)[0]["test_accuracy"] is None
    assert "labels of 0 and 1, give metrics=['accuracy']" in caplog.text
    line, net = still(linear(1), (X, Y > 0), metrics=["accuracy"], **options)
    assert line["test_accuracy"] == sk.accuracy_score(W > 0, net.predict(V) > 0)


@pytest.mark.parametrize("strategy", STRATEGIES, ids=["sync", "downpour", "sandblaster"])
def test_patience_keeps_the_best_weights_across_resumes(strategy, tmp_path):
    model = pt.sequential((6, 1), pt.Local(8, 3, activation="tanh"), pt.Dense(3))
    options = {"validation_data": (V, W), "patience": 3, "batch_size": 8, "strategy": strategy}
    options |= {"optimizer": None if isinstance(strategy, pt.Sandblaster) else optax.adam(0.02)}
    seen = []

    def keep(run):
        seen.append(run.network.get_weights())

    def resumed(epochs, **more):
        more = options | {"out": tmp_path, "resume": True, "on_epoch": keep} | more
        return pt.train(model, (X, Y), epochs=epochs, **more)

    whole = pt.train(model, (X, Y), epochs=50, **options)
    losses = [line["validation_loss"] for line in whole.history]
    best = int(np.argmin(losses)) + 1
    assert (whole.epoch, whole.summary["ended"]) == (best + 3, "patience")
    assert (whole.summary["best_epoch"], whole.summary["validation_loss"]) == (best, min(losses))

    assert resumed(best + 1).summary["ended"] == "epochs"
    assert_close(pt.load(tmp_path).get_weights(), seen[best - 1], 0)
    for run in (resumed(50), resumed(50)):  # the second has nothing to do
        assert_close([line["validation_loss"] for line in run.history], losses, 1e-4)
        assert_close(run.network.get_weights(), seen[best - 1], 0)
    assert_close(pt.load(tmp_path).get_weights(), whole.network.get_weights(), 1e-4)
    assert json.loads((tmp_path / "summary.json").read_text())["best_epoch"] == best

    longer = resumed(best + 4, patience=None)
    assert "best_epoch" not in longer.summary
    assert_close(longer.network.get_weights(), seen[best + 3], 0)
    assert_close(pt.load(tmp_path / "best_network").get_weights(), seen[best - 1], 0)
    assert resumed(best + 4).summary["best_epoch"] == best
    assert_close(pt.load(tmp_path).get_weights(), seen[best - 1], 0)


def test_patience_ends_a_run_whose_validation_loss_is_never_finite(caplog):
    options = {"loss": "squared_error", "validation_data": (V * 1e30, W), "patience": 2}
    summary = pt.train(linear(1), (X, Y), epochs=9, **options).summary
    assert (summary["epochs"], summary["ended"], "best_epoch" in summary) == (2, "patience", False)
    assert "No epoch had a finite validation loss" in caplog.text


def test_the_best_weights_are_as_a_callback_left_them():
    def prune(run):
        run.network.set_weights({"out": {"kernel": np.zeros((6, 3))}})

    run = pt.train(linear(3), (X, Y), epochs=9, validation_data=(V, W), patience=1, on_epoch=prune)
    assert not run.network.get_weights()["out"]["kernel"].any()


def test_a_resumed_run_says_which_options_were_dropped(tmp_path, capsys):
    options = {"validation_data": (V, W), "out": tmp_path, "resume": True}
    pt.train(linear(3), (X, Y), epochs=1, patience=4, class_weight="balanced", **options)
    pt.train(linear(3), (X, Y), epochs=2, **options)
    said = capsys.readouterr().err
    assert "patience is now None, and was 4" in said and "and was balanced" in said


def test_libsvm_may_mark_unlabelled_examples_with_0(tmp_path):
    y = np.array([-1, 1, 0])[Y]
    dump_svmlight_file(X, y, str(tmp_path / "a.svm"))
    line, net = still(linear(1), tmp_path / "a.svm", loss="binary_cross_entropy", ignore_label=0)
    expected = sk.log_loss(y[y != 0], expit(net.predict(X))[y != 0])
    assert line["loss"] == pytest.approx(expected, 1e-5)


def test_a_late_fault_in_the_datas_own_validation_arrays_is_raised(tmp_path):
    spoilt = np.where(np.arange(45)[:, None] == 30, np.nan, V)
    for name, array in {"x_train": X, "y_train": Y, "x_val": spoilt, "y_val": W}.items():
        np.save(tmp_path / name, array)
    (tmp_path / "values.svm").write_text("1 1:1")
    with pytest.raises(ValueError, match="nan in example 30"):
        still(linear(3), tmp_path)


def test_an_input_may_be_named_x_val():
    x = pt.Input(6, name="x_val")
    line, _ = still(pt.Model(x, pt.Dense(3)(x)), {"x_val": X, "y": Y})
    assert "validation_loss" not in line


@pytest.mark.parametrize(
    "extra", [{"x_val": V}, {"x_val": V, "y_val": W[:3]}, {"x_val": V, "y_val": W + 7}]
)
def test_faults_in_the_datas_own_validation_arrays_are_refused(extra):
    with pytest.raises(ValueError, match=r"validation data|\(val\)"):
        still(linear(3), {"x_train": X, "y_train": Y} | extra)


def test_an_array_that_only_the_training_data_has_is_missed_before_the_first_step(tmp_path):
    data = {"x_train": X, "trust_train": Y, "x_val": V}
    with pytest.raises(ValueError, match="the loss reads 'trust', but the validation data has"):
        still(linear(1), data, loss=lambda net, b: net(b)[:, 0] * b["trust"], out=tmp_path)
    assert not [*tmp_path.iterdir()]


def test_a_program_may_still_log_its_own_validation_loss_and_be_quiet(capsys):
    data = {"x_train": X, "y_train": Y, "x_val": V, "y_val": W}
    line, _ = still(linear(3), data, on_epoch=lambda run: run.log(validation_loss=7), verbose=False)
    assert line["validation_loss"] == 7
    assert capsys.readouterr() == ("", "")


def test_an_object_is_counted_like_arrays():
    class Own:
        def __len__(self):
            return 45

        def __getitem__(self, indices):
            return {"x": X[indices], "y": Y[indices]}

    found, expected = (still(linear(3), d, class_weight="balanced")[0] for d in (Own(), (X, Y)))
    assert found["loss"] == expected["loss"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 2}, "patience needs examples to validate on"),
        ({"patience": 0}, "patience is 0"),
        ({"metrics": ["AUC"]}, "metrics: 'AUC' is unknown"),
        ({"metrics": ["auc"]}, "nothing to measure on"),
        ({"metrics": ["r2"]}, "'r2' needs values"),
        ({"metrics": ["auc"], "loss": "squared_error"}, "the metric 'auc' needs classes"),
        ({"class_weight": [1, 2]}, "for each of the 3 classes"),
        ({"class_weight": [1, -2, 1]}, "0 or more"),
        ({"class_weight": "even"}, "give 'balanced'"),
        ({"class_weight": [0, 0, 0]}, "give one of those a weight above 0"),
        ({"ignore_label": "none"}, "give one number"),
        ({"ignore_label": 9, "validation_data": (V, W * 0 + 9)}, "has no label but the one"),
        ({"validation_data": (V, W - 1)}, "validation data: 'y' has the value -1.*ignore_label"),
        ({"class_weight": "balanced", "loss": lambda net, b: net(b)}, "one value for each label"),
        ({"validation_data": "digits"}, "but none for validation"),
        ({"verbose": "no"}, "give True or False"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        pt.train(linear(3), (X, Y), epochs=1, **options)
