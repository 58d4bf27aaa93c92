"""Sparse inputs, against the same models on dense ones, LIBLINEAR and a float64 loop."""

import pickle
from collections import Counter

import jax
import numpy as np
import onnxruntime
import optax
import pytest
from cases import assert_close, tiered
from flax import nnx
from jax.sharding import Mesh
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import partition as pt
from partition.data import open_data
from partition.runtime.execution.compacted import room_for
from partition.runtime.weights.hashed import Hashed, locate
from partition.verification.compiled import compile_step, memory_bytes, sent_bytes
from partition.workers.threads import Threaded

WIDTH, RNG = 301, np.random.default_rng(0)
COUNTS = RNG.integers(40, size=75) * (np.arange(75) % 7 > 0)  # with empty examples
IDS = RNG.zipf(1.3, COUNTS.sum()) % (WIDTH - 20) + 20  # which repeat, and leave some out
X = sparse.csr_array((RNG.normal(0, 0.3, len(IDS)), IDS, np.r_[0, COUNTS.cumsum()]), (75, WIDTH))
DATA = {"ids": X, "more": RNG.standard_normal((75, 4)), "y": RNG.integers(3, size=75)}
DENSE = DATA | {"ids": X.toarray()}


def model(is_sparse=True):
    ids, more = pt.Input((WIDTH,), "ids", sparse=is_sparse), pt.Input((4,), "more")
    deep = pt.Concat()(pt.Dense(5, activation="tanh", name="embedding")(ids), more)
    wide = pt.Dense(3, use_bias=False, name="wide")(ids)
    return pt.Model([ids, more], pt.Add()(wide, pt.Dense(3, name="deep")(deep)))


def weights(is_sparse, **options):
    options = {"epochs": 2, "batch_size": 16} | options
    return pt.train(model(is_sparse), DATA if is_sparse else DENSE, **options).network.get_weights()


IN_TURN, FTRL = pt.Downpour(1, overlap=False), pt.ftrl(0.1, l1=0.01, l2=0.1)
RUNS = {
    "sync": (1, {"optimizer": optax.sgd(0.5)}),
    "replicas": (2, {"strategy": pt.Sync(3, all_reduce="ring"), "batch_size": 7}),
    "sync, ftrl": (5, {"optimizer": FTRL}),
    "sync, frozen": (4, {"trainable": ["wide", "deep"]}),
    "sync, clipped": (3, {"optimizer": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1))}),
    "downpour": (3, {"strategy": IN_TURN}),
    "downpour, ftrl": (1, {"strategy": IN_TURN, "optimizer": FTRL}),
    "downpour, frozen": (2, {"strategy": IN_TURN, "trainable": ["wide", "deep"]}),
    "downpour, sums": (5, {"strategy": pt.Downpour(1, n_push=3, overlap=False)}),
    "downpour, local": (2, {"strategy": pt.Downpour(1, local_learning_rate=0.1, overlap=False)}),
    "sandblaster": (2, {"strategy": pt.Sandblaster(2), "batch_size": 2}),
    "sandblaster, alone": (1, {"strategy": pt.Sandblaster(1)}),
    "sandblaster, five": (5, {"strategy": pt.Sandblaster(2)}),
}


@pytest.mark.parametrize("name", tiered(RUNS, ["replicas", "downpour"]))
def test_sparse_and_dense_inputs_give_the_same_weights(name, caplog):
    devices, options = RUNS[name]
    assert_close(weights(True, devices=devices, **options), weights(False, **options))
    assert "whole kernel" not in caplog.text


def penalised(net, batch):
    squares = (net.weights("wide")["kernel"] ** 2).sum()
    return optax.softmax_cross_entropy_with_integer_labels(net(batch), batch["y"]) + squares


def with_anchors(net, batch):
    anchors = {"ids": DENSE["ids"][:2]}
    return (net(batch) ** 2).sum(1) + net(anchors | {"more": DATA["more"][:2]}).sum()


WHOLE = {
    "the loss gives": {"loss": with_anchors},
    "the optimiser takes": {"optimizer": optax.lamb(0.1), "strategy": IN_TURN, "devices": 1},
    "the loss reads": {"loss": penalised, "strategy": IN_TURN},
    "the optimiser uses": {"optimizer": optax.adafactor(0.1, min_dim_size_to_factor=2)},
}


@pytest.mark.slow
@pytest.mark.parametrize("reason", WHOLE)
def test_what_needs_the_whole_kernel_gets_it(reason, caplog):
    assert_close(weights(True, **{"devices": 2} | WHOLE[reason]), weights(False, **WHOLE[reason]))
    assert f"whole kernel of 'wide', since {reason}" in caplog.text


@pytest.mark.slow
def test_a_run_is_resumed_by_another_strategy_and_served(tmp_path):
    weights(True, epochs=1, devices=3, strategy=IN_TURN, out=tmp_path)
    weights(True, epochs=2, devices=2, out=tmp_path, resume=True)
    found = weights(True, epochs=3, strategy=IN_TURN, out=tmp_path, resume=True)
    dense = pt.train(model(False), DENSE, epochs=3, batch_size=16).network
    assert_close(found, dense.get_weights())
    net, expected = pt.load(tmp_path, 4), dense.predict(DENSE)
    for ids in (X, X.tocoo(), sparse.csc_matrix(X), DENSE["ids"]):
        assert_close(net.predict(DATA | {"ids": ids}), expected)
    assert_close(pt.load(tmp_path, dtype="int8").predict(DATA), expected, 0.02)
    net.export(tmp_path / "model.onnx")
    given = {name: DENSE[name].astype(np.float32) for name in ("ids", "more")}
    assert_close(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, given), [expected])


@pytest.mark.parametrize("kernel", tiered(["xla", "cuda"], ["xla"]))
def test_gradients_in_ones_own_code(kernel, with_card):
    def gradients(is_sparse, data, **options):
        plan = pt.plan(model(is_sparse), 2, 8, owners={"wide": np.array([1, 0, 1])})
        net = pt.Network(plan, rngs=nnx.Rngs(0), **options)
        return net.as_weights(nnx.jit(nnx.grad(lambda net: (net(data) ** 2).sum()))(net))

    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("replica", "part"))
    assert_close(gradients(True, DATA, mesh=mesh, kernel=kernel), gradients(False, DENSE))


def logistic(width, **options):
    x = pt.Input((width,), sparse=True)
    return pt.Model(x, pt.Dense(1, use_bias=False, name="w", **options)(x))


def test_ftrl_is_the_papers():
    x, y, (rate, l1, l2) = X.toarray(), DATA["y"] > 0, (0.3, 0.004, 0.02)
    z, n, w = np.zeros((3, WIDTH))
    for _ in range(6):
        g = x.T @ (1 / (1 + np.exp(-x @ w)) - y) / len(y)
        z += g - (np.sqrt(n + g**2) - np.sqrt(n)) / rate * w
        n += g**2
        w = np.where(abs(z) <= l1, 0, -(z - np.sign(z) * l1) / (np.sqrt(n) / rate + l2))
    options = {"optimizer": pt.ftrl(rate, l1=l1, l2=l2), "loss": "binary_cross_entropy"}
    run = pt.train(
        logistic(WIDTH, kernel_init=jax.nn.initializers.zeros), (X, y), epochs=6, **options
    )
    found = run.network.get_weights()["w"]["kernel"][:, 0]
    assert_close(found, w)
    assert np.array_equal(found == 0, w == 0) and 0 < (w[IDS] == 0).mean() < 1
    with pytest.raises(ValueError, match="ftrl: l1 is -1"):
        pt.ftrl(0.1, l1=-1)


@pytest.mark.slow
def test_sandblaster_reaches_liblinears_objective():
    y, x = DATA["y"] > 0, X.toarray()

    def loss(net, batch):
        errors = optax.sigmoid_binary_cross_entropy(net(batch)[:, 0], batch["y"])
        return errors + (net.weights("w")["kernel"] ** 2).sum() / (2 * len(y))

    def objective(w):
        return np.logaddexp(0, -(2 * y - 1) * (x @ w)).mean() + w @ w / (2 * len(y))

    options = {"strategy": pt.Sandblaster(2), "devices": 2, "batch_size": 16}
    net = pt.train(logistic(WIDTH), (X, y), epochs=200, loss=loss, **options).network
    best = LogisticRegression(solver="liblinear", fit_intercept=False, tol=1e-10).fit(x, y)
    found = objective(net.get_weights()["w"]["kernel"][:, 0].astype(float))
    assert found == pytest.approx(objective(best.coef_[0]), rel=1e-5)


def test_messages_hold_only_touched_rows_and_load_the_shards_evenly(monkeypatch):
    ids = (RNG.zipf(1.1, 512 * 40) - 1) % 250_000 * 4
    x = sparse.csr_array((np.ones(len(ids)), ids, np.arange(513) * 40), (512, 10**6))
    call, sizes = Threaded.call, Counter()

    def measured(self, method, *arguments):
        future = call(self, method, *arguments)
        if method in ("pull", "push", "fetch"):
            sizes[method, self.name] += len(pickle.dumps((arguments, future.result(60))))
        return future

    monkeypatch.setattr(Threaded, "call", measured)
    options = {"strategy": IN_TURN, "devices": 4, "batch_size": 512, "loss": "squared_error"}
    pt.train(logistic(10**6), (x, np.ones(512)), epochs=1, **options)
    for method in ("pull", "push"):
        each = [sizes[method, f"shard {part}"] for part in range(4)]
        assert 1 <= sum(each) / (8 * len(np.unique(ids))) <= 1.5
        assert max(each) <= 1.3 * np.mean(each)
    assert sizes["fetch", "shard 0"] < 1000


@pytest.mark.parametrize("devices", [1, 2, 5, 8])
def test_every_id_has_a_slot_of_its_own(devices):
    ids = np.r_[np.arange(1000), 2_000_000_000 - np.arange(1, 1000)].astype(np.int32)
    owners, slots = locate(ids, devices)
    assert np.array_equal(Hashed((2_000_000_000, 1), devices).ids(owners, slots), ids)


def test_few_sizes_hold_any_batch():
    rooms = np.array([*map(room_for, range(100_000))])
    assert (rooms >= np.arange(100_000)).all() and len(set(rooms)) <= 13


@pytest.mark.optimised
def test_a_plan_knows_a_wide_steps_bytes_and_memory(tmp_path):
    plan = pt.plan(logistic(10**9), 4, 256)
    compiled, summary = compile_step(plan), plan.summary()
    assert sent_bytes(compiled, 4) == summary["sent_bytes"]
    assert memory_bytes(compiled) == pytest.approx(max(summary["memory_bytes"]), rel=0.01)
    assert max(summary["memory_bytes"]) < 2.01e9 and summary["step_seconds"] < 0.01
    plan.save(tmp_path / "plan.json")
    plan.save_html(tmp_path / "plan.html")
    assert pt.Plan.load(tmp_path / "plan.json") == plan and "1,000,000,000" in str(plan)


def changed(field, value):
    x = X.copy()
    getattr(x, field)[x.indptr[3]] = value
    return x


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (changed("indices", WIDTH), "the id 301 in example 3"),
        (changed("indices", -1), "the id -1 in example 3"),
        (changed("data", np.nan), "the value nan in example 3"),
        (changed("data", 1e300), r"the value 1e\+300 in example 3"),
        (X[:, :300], r"has shape \(75, 300\)"),
    ],
)
def test_bad_matrices(x, message):
    with pytest.raises(ValueError, match=message):
        pt.train(model(), DATA | {"ids": x}, epochs=1)


def test_formats_agree_on_repeated_ids():
    net = pt.Network(pt.plan(logistic(4), 1, 1), rngs=nnx.Rngs(0))
    twice = sparse.coo_array((np.uint8([200, 100]), ([0, 0], [1, 1])), (1, 4))
    for x in (twice, sparse.dok_array([[0, 300, 0, 0]])):
        assert_close(net.predict(x), 300 * net.get_weights()["w"]["kernel"][1:2])
        assert open_data((x, [1]), "data")["train"][np.arange(1)]["x"].sum() == 300


def test_bad_models():
    x = pt.Input((9,), sparse=True)
    with pytest.raises(ValueError, match="input 'x' is sparse, which only Dense can read"):
        pt.Model(x, pt.Rescale(2)(x))
    with pytest.raises(ValueError, match="on a sparse input cannot be tied"):
        pt.Model(x, pt.Add()(pt.Dense(1, name="a")(x), pt.Dense(1, tied_to="a")(x)))
    with pytest.raises(ValueError, match="a sparse input is a vector"):
        pt.Input((3, 3), sparse=True)
