"""Metrics for every loss and last activation, and for several outputs, beside scikit-learn."""

import itertools

import jax
import numpy as np
import optax
import pytest
from cases import tiered
from scipy.special import expit, softmax
from sklearn import metrics as sk
from sklearn.utils import compute_sample_weight

import partition as pt
from partition.dsl.arguments import ACTIVATIONS

RNG = np.random.default_rng(0)
X = RNG.standard_normal((60, 3), np.float32)
NOISY = X + RNG.standard_normal(X.shape) / 2
CLASSES, BITS = NOISY.argmax(1), (NOISY > 0.2).astype(int)


def still(model, data, **options):
    """Its first line is of the weights that it ends with."""
    options |= {"optimizer": optax.sgd(0.0), "validation_data": data, "batch_size": 32}
    run = pt.train(model, data, epochs=1, **options)
    return run.history[0], run.network


def own(net, batch):
    outputs = net(batch)
    return outputs.reshape(len(outputs), -1).sum(1)


ENDS = {name: [pt.Activation(name)] for name in ACTIVATIONS} | {
    "own sigmoid": [pt.Activation(lambda z: 1 / (1 + jax.numpy.exp(-z)))],
    "dropped sigmoid": [pt.Activation("sigmoid"), pt.Dropout(0.5)],
    "softmax": [pt.Map(jax.nn.softmax)],
}
PROBABILITIES = "sigmoid", "hard_sigmoid", "own sigmoid", "dropped sigmoid", "softmax"
LOSSES = {
    "cross_entropy": ("cross_entropy", CLASSES),
    "binary": ("binary_cross_entropy", BITS),
    "binary on classes": ("binary_cross_entropy", CLASSES),
    "squared_error": ("squared_error", NOISY),
    "own on classes": (own, CLASSES),
    "own on bits": (own, BITS),
    "own on values": (own, NOISY),
}
CASES = [f"{end}, {loss}" for end, loss in itertools.product(ENDS, LOSSES)]
QUICK = "dropped sigmoid, own on bits", "softmax, own on classes", "own sigmoid, binary"
SLOW = [x for x in CASES if x.startswith(("sigmoid", "log_sigmoid", "tanh"))]


@pytest.mark.parametrize("case", tiered(CASES, QUICK, SLOW))
def test_each_metric_with_each_loss_and_last_activation(case):
    end, name = case.split(", ")
    (loss, y), model = LOSSES[name], pt.sequential((1, 3), pt.Linear(3, name="d"), *ENDS[end])
    options = {"loss": loss, "metrics": "r2" if y is NOISY else ["accuracy", "auc"]}
    options["weights"] = {"d": {"kernel": np.eye(3), "bias": [0, 0.3, -0.3]}}
    if loss == "binary_cross_entropy" and end in PROBABILITIES:
        with pytest.raises(ValueError, match="takes logits"):
            still(model, (X[:, None], y[:, None]), **options)
        return
    line, net = still(model, (X[:, None], y[:, None]), **options)
    z = net.predict(X[:, None])[:, 0].astype(float)
    if y is NOISY:
        assert line["validation_r2"] == pytest.approx(sk.r2_score(y, z), 1e-5)
        return
    p = softmax(z, 1) if y is CLASSES else expit(z)
    if loss is own:
        p = z if end in PROBABILITIES else np.exp(z) if end == "log_sigmoid" else p
    guess, rows = (p.argmax(1), np.eye(3)[y]) if y is CLASSES else (p > 0.5, y)
    assert line["validation_accuracy"] == sk.accuracy_score(y.ravel(), guess.ravel())
    assert line["validation_auc"] == pytest.approx(sk.roc_auc_score(rows, p), abs=1e-6)
    assert line["validation_auc"] > 0.6


def test_tiny_probabilities_keep_their_order():
    model = pt.sequential(3, pt.Dense(1, activation="sigmoid", name="d"))
    options = {"weights": {"d": {"kernel": np.eye(3, 1), "bias": [-19]}}, "loss": own}
    line, _ = still(model, (X, BITS[:, 0]), metrics=["auc", "accuracy"], **options)
    assert line["validation_auc"] == pytest.approx(sk.roc_auc_score(BITS[:, 0], X[:, 0]))


x = pt.Input(3)
SEVERAL = pt.Model(x, {"kind": pt.Dense(3)(x), "ill": pt.Dense(1)(x), "size": pt.Dense(1)(x)})
ILL = np.where(np.arange(60) % 7, BITS[:, 0], -1)
DATA = {"x": X, "kind": CLASSES, "ill": ILL, "size": NOISY[:, 1]}
NAMED = {"kind": "cross_entropy", "ill": "binary_cross_entropy", "size": "squared_error"}


def by_output(net, batch):
    y = net(batch)
    return {
        "kind": optax.softmax_cross_entropy_with_integer_labels(y["kind"], batch["kind"]),
        "ill": optax.sigmoid_binary_cross_entropy(y["ill"][:, 0], batch["ill"]),
        "size": (y["size"][:, 0] - batch["size"]) ** 2,
    }


@pytest.mark.parametrize("loss", [NAMED, by_output], ids=["named", "own"])
def test_options_by_output(loss):
    metrics = {"kind": "accuracy", "ill": ["auc"], "size": "r2"}
    options = {"class_weight": {"kind": "balanced", "ill": {1: 4}}, "ignore_label": -1}
    line, net = still(SEVERAL, DATA, loss=loss, metrics=metrics, test_data=DATA, **options)
    z = {name: y.astype(float) for name, y in net.predict(X).items()}
    ill, odds = ILL[ILL >= 0], z["ill"][ILL >= 0, 0]
    balanced = compute_sample_weight("balanced", CLASSES)
    total = sk.log_loss(CLASSES, softmax(z["kind"], 1), sample_weight=balanced)
    total += sk.log_loss(ill, expit(odds), sample_weight=1 + 3 * ill)
    expected = dict.fromkeys(
        ["loss", "validation_loss"], total + np.mean((z["size"].T - DATA["size"]) ** 2)
    )
    expected |= {
        "validation_kind_accuracy": sk.accuracy_score(CLASSES, z["kind"].argmax(1)),
        "validation_ill_auc": sk.roc_auc_score(ill, odds),
        "test_ill_accuracy": sk.accuracy_score(ill, odds > 0),
        "test_size_r2": sk.r2_score(DATA["size"], z["size"]),
    }
    assert {name: line[name] for name in expected} == pytest.approx(expected, 1e-5)


def total(net, batch):
    return sum(y.sum(1) for y in net(batch).values())


def test_metrics_need_no_loss_by_output():
    line, net = still(SEVERAL, DATA, loss=total, metrics={"size": "r2"})
    expected = sk.r2_score(DATA["size"], net.predict(X)["size"])
    assert line["validation_size_r2"] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": {"kinds": "auc"}}, "metrics: the model's outputs: 'kinds' is unknown"),
        ({"metrics": "auc"}, "the metric 'auc' of 'size' needs classes"),
        ({"ignore_label": None}, "'ill' has the value -1 in example 0"),
        ({"loss": {"kind": own}}, "give a name for each output"),
        ({"loss": {"size": "squared_error"}, "class_weight": {"ill": [1, 2]}}, "but loss does not"),
        ({"loss": total, "class_weight": {"ill": [1, 2]}}, "it must give a dict by output"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        still(SEVERAL, DATA, **{"loss": NAMED, "ignore_label": -1} | options)
