"""Training on a graph for each example, against a float64 loop over the examples."""

import jax
import numpy as np
import optax
import pytest
from as_jit import assert_same
from batched_graphs import classifier, data_for, hub, ring, train_on_graphs
from scipy import sparse
from scipy.special import log_softmax
from sklearn.metrics import r2_score

import partition as pt

GRAPH = pt.GraphInput(ring(100))
MATRICES = [ring(9), ring(300), hub(120), sparse.csr_array((0, 0)), sparse.csr_array((4, 4))]
DATA = data_for(MATRICES)
X = GRAPH.sites(3)
ON_SITES = pt.Linear(2, use_bias=False, name="w")(pt.Propagate(GRAPH)(X))
MODEL = pt.Model([GRAPH, X], ON_SITES)
READ = [m @ x.astype(float) for m, x in zip(MATRICES, DATA["x"], strict=True)]
VALUES = [np.cos(x[:, :2]) for x in DATA["x"]]
CLASSES = [(x[:, 0] > 0).astype(int) for x in DATA["x"]]
START = np.random.default_rng(0).normal(size=(3, 2))


def one_step(model, data, **options):
    """The first loss, and the kernel after one step on all examples."""
    options = {"devices": 2, "batch_size": 5, "epochs": 1, "optimizer": optax.sgd(1.0)} | options
    run = pt.train(model, data, weights={"w": {"kernel": START}}, **options)
    return run, run.network.get_weights()["w"]["kernel"]


def squared(kernel):
    """The mean over the examples of each one's mean, and its gradient."""
    errors = [x @ kernel - y for x, y in zip(READ, VALUES, strict=True)]
    own = [(x, e) for x, e in zip(READ, errors, strict=True) if e.size]
    return sum((e**2).mean() for _, e in own) / 5, sum(2 * x.T @ e / e.size for x, e in own) / 5


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 4, "strategy": pt.Sync(2)},
        {"loss": lambda net, batch: ((net(batch) - batch["y"]) ** 2).mean(1), "devices": 3},
        {"loss": lambda net, b: b["graph"].mean((net(b) - b["y"]) ** 2).mean(1), "devices": 1},
    ],
)
def test_a_loss_on_sites_is_the_mean_over_each_examples_own(options):
    data = DATA | {"y": VALUES}
    options = {"loss": "squared_error", "validation_data": data, "metrics": ["r2"]} | options
    run, kernel = one_step(MODEL, data, **options)
    (loss, gradient), (line,) = squared(START), run.history
    np.testing.assert_allclose(kernel, START - gradient, atol=1e-5)
    r2 = r2_score(np.concatenate(VALUES), np.concatenate(READ) @ kernel)
    found = [line[name] for name in ("loss", "validation_loss", "validation_r2")]
    np.testing.assert_allclose(found, [loss, squared(kernel)[0], r2], rtol=1e-4)


def test_a_loss_without_a_gradient_at_zero_never_sees_the_padding():
    def loss(net, batch):
        return jax.numpy.linalg.norm(net(batch) - batch["y"], axis=1)

    assert np.isfinite(one_step(MODEL, DATA | {"y": VALUES}, loss=loss)[1]).all()


def test_classes_on_sites_with_ignored_labels_beside_a_value_for_each_graph():
    outputs = {"kind": ON_SITES, "size": pt.GlobalPool("sum")(X)}
    labels = [np.where(np.arange(len(y)) % 3, y, -1) for y in CLASSES]
    data = DATA | {"kind": labels, "size": np.ones((5, 3))}
    options = {"loss": {"kind": "cross_entropy", "size": "squared_error"}, "ignore_label": -1}
    options |= {"metrics": {"kind": ["accuracy"]}, "test_data": data}
    run, kernel = one_step(pt.Model([GRAPH, X], outputs), data, **options)
    every = np.concatenate(labels)
    each = [
        -log_softmax(x @ START, 1)[np.arange(len(y)), y][y >= 0].sum() / max(len(y), 1)
        for x, y in zip(READ, labels, strict=True)
    ]
    sizes = np.mean([(x.sum(0) - 1) ** 2 for x in DATA["x"]])
    np.testing.assert_allclose(
        run.history[0]["loss"] - sizes, np.mean(each) / (every >= 0).mean(), rtol=1e-3
    )
    right = (np.concatenate(READ) @ kernel).argmax(1) == every
    assert run.history[0]["test_kind_accuracy"] == pytest.approx(right[every >= 0].mean())


class OnDisk:
    def __init__(self, folder):
        self.folder = folder
        for i, matrix in enumerate(MATRICES):
            sparse.save_npz(folder / f"{i}.npz", matrix.tocoo())

    def __len__(self):
        return len(MATRICES)

    def __getitem__(self, indices):
        values = {"x": [DATA["x"][i] for i in indices], "y": [VALUES[i] for i in indices]}
        return values | {"graph": [sparse.load_npz(self.folder / f"{i}.npz") for i in indices]}


@pytest.mark.parametrize("strategy", [pt.Sync(), pt.Downpour(1)])
def test_graphs_from_a_disk(strategy, tmp_path):
    kernel = one_step(MODEL, OnDisk(tmp_path), loss="squared_error", strategy=strategy)[1]
    np.testing.assert_allclose(kernel, START - squared(START)[1], atol=1e-5)


def test_sandblaster_finds_the_least_squares():
    options = {"strategy": pt.Sandblaster(2), "batch_size": 2, "epochs": 25, "optimizer": None}
    kernel = one_step(MODEL, DATA | {"y": VALUES}, loss="squared_error", **options)[1]
    assert np.abs(squared(kernel)[1]).max() < 1e-3


def test_it_resumes_on_other_devices_with_batch_statistics(tmp_path):
    """The last batch is smaller than the others."""
    whole = train_on_graphs(1, pt.Sync(), norm=True, batch_size=6)
    train_on_graphs(3, pt.Sync(), norm=True, batch_size=6, epochs=1, out=tmp_path)
    resumed = train_on_graphs(2, pt.Sync(2), norm=True, batch_size=3, out=tmp_path, resume=True)
    assert_same(resumed.network.get_weights(), whole.network.get_weights(), 1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"y": [*VALUES[:2], VALUES[2][1:], *VALUES[3:]]},
            r"'y' has shape \(119, 2\) in example 2",
        ),
        (
            {"x": [x * (np.nan if i == 2 else 1) for i, x in enumerate(DATA["x"])]},
            "nan in example 2",
        ),
        ({"graph": [*MATRICES[:4], "g.npz"]}, "'graph' of example 4 is 'g.npz'"),
        ({"y": np.arange(5.0)}, "one number for each example.*GlobalPool"),
        ({"notes": [np.ones(i) for i in range(5)]}, "'notes' has arrays of unequal shapes"),
    ],
)
def test_bad_data_is_refused_before_the_first_step(change, message):
    with pytest.raises(ValueError, match=message):
        one_step(MODEL, DATA | {"y": VALUES} | change, loss="squared_error")


def test_labels_for_whole_graphs_may_be_lists_and_graphs_of_one_size_a_stack():
    data = data_for([ring(3, seed) for seed in range(4)])
    data |= {"x": np.stack(data["x"]), "y": [np.eye(2)[i % 2] for i in range(4)]}
    run = pt.train(classifier(GRAPH), data, batch_size=4, epochs=1, test_data=data)
    right = run.network.predict(data).argmax(1) == np.arange(4) % 2
    assert run.history[0]["test_accuracy"] == right.mean()


def test_a_run_resumes_with_another_typical_graph(tmp_path):
    data, options = DATA | {"y": np.arange(5) % 2}, {"devices": 2, "batch_size": 5}
    pt.train(classifier(pt.GraphInput(ring(7))), data, epochs=1, out=tmp_path, **options)
    resumed = pt.train(classifier(GRAPH), data, epochs=2, out=tmp_path, resume=True, **options)
    whole = pt.train(classifier(GRAPH), data, epochs=2, **options)
    assert_same(resumed.network.get_weights(), whole.network.get_weights())


def test_the_arrays_of_ones_own_loss_lie_where_the_outputs_do():
    """Each graph has three sites and three connections, and is given as a dense matrix."""
    e, cycle = GRAPH.connections(1), np.roll(np.eye(3), 1, 0)
    outputs = {"links": pt.Linear(1)(e), "dipole": pt.Dense(3)(pt.GlobalPool()(X))}
    data = {"graph": [cycle] * 2, "x": np.ones((2, 3, 3)), "e": np.ones((2, 3))}
    data |= {"dipole": np.ones((2, 3)), "weights": np.ones((2, 3))}

    def loss(net, batch):
        y = net(batch)
        on_links = batch["graph"].mean(batch["weights"] * y["links"][:, 0] ** 2)
        return on_links + ((y["dipole"] - batch["dipole"]) ** 2).mean(1)

    run = pt.train(pt.Model([GRAPH, X, e], outputs), data, loss=loss, epochs=2, batch_size=2)
    assert run.history[1]["loss"] < run.history[0]["loss"]


def test_an_example_without_rows_may_be_given_as_empty_lists():
    data = {name: [DATA[name][i] for i in (3, 0)] for name in ("graph", "x")}
    data |= {"x": [[], data["x"][1]], "y": [[], VALUES[0]]}
    kernel = one_step(MODEL, data, loss="squared_error", batch_size=1)[1]
    np.testing.assert_allclose(kernel, START - READ[0].T @ (READ[0] @ START - VALUES[0]) / 9, 1e-4)
