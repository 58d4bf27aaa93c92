"""Strategies against float64 SGD. Plain SGD, since adaptive optimisers hide a wrong scale."""

import threading

import jax
import numpy as np
import optax
import pytest
import reference
from cases import assert_close, network

import partition as pt

LAYERS = [
    pt.Local(3, 3, activation="tanh", name="a"),
    pt.Local(2, 3, strides=2, activation="sigmoid", name="b"),
    pt.Dense(4, name="d"),
]
MODEL = pt.sequential((5, 5, 1), *LAYERS)
X = np.random.default_rng(0).standard_normal((29, 5, 5, 1), np.float32)
Y = np.random.default_rng(1).integers(4, size=29)


class Watched:
    """The data, calling `on_read(indices)` for each batch that training asks for."""

    def __init__(self, on_read):
        self.on_read, self.checked = on_read, False

    def __len__(self):
        return len(X)

    def __getitem__(self, indices):
        if self.checked:  # the first read is a check of one example
            self.on_read(indices)
        self.checked = True
        return {"x": X[indices], "y": Y[indices]}


def total(net, batch):
    return net(batch["x"]).sum((1, 2, 3))


@pytest.fixture(scope="module")
def start():
    return network(pt.plan(MODEL, 1, 1), seed=5).get_weights()


@pytest.mark.parametrize(
    ("strategy", "devices", "batch_size"),
    [
        (pt.Sync(), 1, 12),
        (pt.Sync(3), 2, 4),
        (pt.Sync(2), 1, 6),
        (pt.Sync(3, all_reduce="ring"), 2, 4),
        (pt.Sync(6, all_reduce="halving_doubling"), 2, 2),
        (pt.Sync(3, all_reduce="shuffle"), 3, 4),
        (pt.Sync(6, all_reduce="hierarchical"), 2, 2),
        (pt.Downpour(1, overlap=False), 3, 12),
        # Local steps at the shards' rate keep a lone replica's copy equal to theirs.
        (pt.Downpour(1, n_fetch=3, n_push=2, local_learning_rate=0.3), 2, 12),
        (pt.Downpour(1, max_staleness=0), 2, 12),
        (pt.Downpour(3, warmup_steps=6, overlap=False), 1, 12),
    ],
    ids=str,
)
def test_equals_sgd_on_the_same_batches(start, strategy, devices, batch_size):
    read = []
    options = {"strategy": strategy, "devices": devices, "batch_size": batch_size, "seed": 5}
    run = pt.train(MODEL, Watched(read.append), epochs=2, optimizer=optax.sgd(0.3), **options)

    assert [len(indices) for indices in read] == [12, 12, 5] * 2
    middle, first = reference.descend(LAYERS, start, [(X[i], Y[i]) for i in read[:3]], 0.3)
    end, second = reference.descend(LAYERS, middle, [(X[i], Y[i]) for i in read[3:]], 0.3)
    assert_close(run.network.get_weights(), end)
    assert_close([line["loss"] for line in run.history], [first, second])
    assert (run.epoch, run.step) == (2, 6)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(optax.linear_schedule(0.01, 0, 9), eps=1e-3, weight_decay=0.1),
        optax.partition(
            {"a": optax.set_to_zero(), "b": optax.adagrad(0.1), "d": optax.sgd(0.1, momentum=0.9)},
            {name: name for name in "abd"},
        ),
        optax.contrib.schedule_free_sgd(0.1),
        optax.MultiSteps(optax.sgd(0.1), 2),
    ],
)
def test_shards_run_any_elementwise_optimiser(optimizer):
    one, sharded = (
        pt.train(MODEL, (X, Y), epochs=2, batch_size=8, optimizer=optimizer, **options)
        for options in ({}, {"strategy": pt.Downpour(1, overlap=False), "devices": 3})
    )
    assert_close(sharded.network.get_weights(), one.network.get_weights())


@pytest.mark.parametrize(("n_fetch", "n_push"), [(1, 2), (2, 1), (3, 2), (2, 3)])
def test_a_replica_fetches_and_pushes_as_often_as_it_is_told(start, n_fetch, n_push):
    read, strategy = [], pt.Downpour(1, n_fetch=n_fetch, n_push=n_push, overlap=False)
    options = {"strategy": strategy, "devices": 2, "batch_size": 4, "seed": 5}
    run = pt.train(MODEL, Watched(read.append), epochs=1, optimizer=optax.sgd(0.3), **options)

    shards, accrued = start, []
    for step, i in enumerate(read, 1):
        if (step - 1) % n_fetch == 0:
            local = shards
        moved, _ = reference.descend(LAYERS, local, [(X[i], Y[i])], 0.3)
        accrued.append(jax.tree.map(np.subtract, moved, local))
        if step % n_push == 0 or step == len(read):
            shards, accrued = jax.tree.map(lambda *terms: sum(terms), shards, *accrued), []
    assert_close(run.network.get_weights(), shards)


@pytest.mark.parametrize(
    "strategy",
    [pt.Downpour(8), pt.Downpour(4, n_push=3, n_fetch=2), pt.Downpour(4, max_staleness=1)],
    ids=str,
)
def test_downpour_applies_every_push_once_on_every_shard(strategy):
    # This model is linear, so its gradient does not depend on how stale the weights are.
    plan = pt.plan(pt.sequential((5, 5, 1), pt.Local(1, 1, name="a")), 2, 1)
    run = pt.train(
        plan,
        X,
        epochs=10,
        loss=total,
        optimizer=optax.sgd(1.0),
        strategy=strategy,
    )
    weights = run.network.get_weights()["a"]
    np.testing.assert_array_equal(weights["bias"], np.full((5, 5, 1), -290.0))
    moved = weights["kernel"] - network(plan).get_weights()["a"]["kernel"]
    assert_close(moved.ravel(), -10 * X.sum(0).ravel())


@pytest.mark.parametrize("devices", [1, 2])
def test_a_replica_that_is_stuck_on_its_devices_holds_up_no_other(devices):
    reads, others_done, waited, stuck = [], threading.Event(), [], threading.Event()

    def on_read(indices):
        reads.append(indices)
        if threading.current_thread().name == "replica 1":
            stuck.wait(60)
        if len(reads) == len(X):
            others_done.set()

    def wait():
        stuck.set()
        waited.append(others_done.wait(60))

    def loss(net, batch):
        if threading.current_thread().name == "replica 0":
            jax.debug.callback(wait)
        return net(batch["x"])[:, 0] ** 2

    options = {"devices": devices, "batch_size": 1, "strategy": pt.Downpour(2)}
    pt.train(MODEL, Watched(on_read), epochs=1, loss=loss, **options)
    assert waited == [True]


def test_a_replica_that_waits_for_data_holds_up_no_other():
    readers, others_done, waited = [], threading.Event(), []

    def on_read(_):
        readers.append(threading.current_thread().name)
        if len(readers) == len(X):
            others_done.set()
        elif readers.count("replica 0") == 1 and threading.current_thread().name == "replica 0":
            waited.append(others_done.wait(60))

    pt.train(MODEL, Watched(on_read), epochs=1, devices=2, batch_size=1, strategy=pt.Downpour(2))
    assert waited == [True]
    assert readers.count("replica 1") == len(X) - 1


@pytest.mark.parametrize("strategy", [pt.Sync(2), pt.Downpour(2), pt.Sandblaster(2)], ids=str)
def test_an_error_that_no_replica_gets_past_ends_the_run(strategy):
    reads = []

    def on_read(indices):
        reads.append(indices)
        if len(reads) >= 5:
            raise OSError("the disk is gone")

    with pytest.raises(OSError, match="the disk is gone"):
        pt.train(MODEL, Watched(on_read), epochs=1000, batch_size=1, strategy=strategy)
    assert len(reads) < len(X)  # within its epoch
    assert not [t for t in threading.enumerate() if t.name.startswith(("replica", "shard"))]


@pytest.mark.parametrize("n_push", [1, 3])
def test_the_others_take_over_the_data_of_a_replica_that_fails(n_push, caplog):
    reads, failed = [], threading.Event()

    def on_read(indices):
        reads.append(threading.current_thread().name)
        if reads.count("replica 1") == 2 and threading.current_thread().name == "replica 1":
            failed.set()
            raise OSError("its cable is out")
        if threading.current_thread().name != "replica 1":
            assert failed.wait(60)

    model = pt.sequential((5, 5, 1), pt.Local(1, 1, name="a"))
    options = {"strategy": pt.Downpour(3, n_push=n_push), "devices": 2, "batch_size": 1}
    run = pt.train(model, Watched(on_read), epochs=2, loss=total, optimizer=optax.sgd(1), **options)
    np.testing.assert_array_equal(run.network.get_weights()["a"]["bias"].ravel(), -2 * len(X))
    assert (run.step, run.summary["failed_replicas"], reads.count("replica 1")) == (58, 1, 2)
    assert "Replica 1 failed, and the others take over its data. OSError: its cable" in caplog.text


def test_an_error_in_a_shard_is_not_blamed_on_the_replicas(caplog, monkeypatch):
    monkeypatch.setattr("partition.training.server.shards.apply_gradient", lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match=r"a parameter shard failed\. ZeroDivisionError"):
        pt.train(MODEL, (X, Y), epochs=1, strategy=pt.Downpour(2))
    assert "take over" not in caplog.text


def test_staleness_is_measured():
    def staleness(strategy):
        line = pt.train(MODEL, (X, Y), epochs=2, batch_size=1, strategy=strategy).history[1]
        return line["staleness"], line["worst_staleness"]

    assert staleness(pt.Downpour(1, overlap=False)) == (0, 0)
    mean, worst = staleness(pt.Downpour(1, n_fetch=4, overlap=False))
    assert (mean, worst) == (pytest.approx(np.mean(np.arange(29) % 4)), 3)
    assert 0 < staleness(pt.Downpour(4, max_staleness=0))[1] <= 3


def test_a_replica_that_compiles_late_does_not_push_a_stale_gradient():
    reads, others_done, traces = [], threading.Event(), []

    def on_read(indices):
        reads.append(indices)
        if len(reads) == len(X):
            others_done.set()

    def loss(net, batch):
        traces.append(threading.current_thread().name)
        assert traces[-1] == "replica 0" or others_done.wait(60)
        return total(net, batch)

    options = {"batch_size": 1, "strategy": pt.Downpour(2, overlap=False), "loss": loss}
    model = pt.sequential((5, 5, 1), pt.Local(1, 1))
    run = pt.train(model, Watched(on_read), epochs=1, **options)
    assert (run.history[0]["worst_staleness"] <= 2, len(traces)) == (True, 2)


@pytest.mark.parametrize("poison", [np.nan, 1e30])  # whose square is not finite
@pytest.mark.parametrize("n_push", [1, 2])
def test_a_gradient_that_is_not_finite_is_rejected_by_every_shard(poison, n_push):
    data = {"x": X, "scale": np.ones((29, 5, 5, 1), np.float32)}
    data["scale"][[3, 17], 0, 0] = poison  # in one part alone
    run = pt.train(
        pt.sequential((5, 5, 1), pt.Local(1, 1, name="a")),
        data,
        epochs=2,
        loss=lambda net, batch: (net(batch["x"]) * batch["scale"]).sum((1, 2, 3)),
        optimizer=optax.sgd(1.0),
        strategy=pt.Downpour(2, n_push=n_push),
        devices=2,
        batch_size=1,
    )
    np.testing.assert_array_equal(run.network.get_weights()["a"]["bias"].ravel(), -2 * 27)
    assert ([line["rejected"] for line in run.history], run.summary["rejected"]) == ([2, 2], 4)


@pytest.mark.parametrize(
    ("batch_size", "message"),
    [(1, r"21 of the last \d+ gradients were not finite"), (29, "no gradient of epoch 2 was")],
)
def test_a_run_that_keeps_diverging_stops_and_says_why(batch_size, message):
    model, options = pt.sequential((5, 5, 1), pt.Dense(1)), {"loss": "squared_error", "epochs": 99}
    options |= {"optimizer": optax.sgd(1e25), "strategy": pt.Downpour(2), "batch_size": batch_size}
    with pytest.raises(RuntimeError, match=rf"{message}.* at step \d+; lower the learning rate"):
        pt.train(model, (X, Y), **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pt.Sync(2, all_reduce="rings"), "did you mean 'ring'"),
        (lambda: pt.Downpour(2, n_fetch=0), "n_fetch is 0"),
        (lambda: pt.Downpour(2, n_push=1.5), r"n_push is 1\.5"),
        (lambda: pt.Downpour(2, max_staleness=-1), "max_staleness is -1"),
        (lambda: pt.Downpour(2, warmup_steps=None), "warmup_steps is None"),
        (lambda: pt.Downpour(2, local_learning_rate=np.nan), "local_learning_rate is nan"),
        (lambda: pt.Downpour(2, overlap="no"), "give True or False"),
        (lambda: pt.Sandblaster(2, history=0), "history is 0"),
    ],
)
def test_mistaken_options(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_shards_are_even_with_shared_weights_too():
    from partition.training.server.division import Division

    convs = [pt.Conv(8, 3)] * 5  # each too small to be cut into slices
    net = network(pt.plan(pt.sequential((4, 4, 8), *convs, pt.Local(1, 1)), 5, 1))
    leaves = {k: {n: v.get_value() for n, v in own.items()} for k, own in net.layers.items()}
    shards = Division(net.program).divide(leaves)
    assert len({sum(x.size for x in jax.tree.leaves(shard)) for shard in shards}) == 1


def test_sync_keeps_the_optimisers_state_in_parts():
    from partition.data import Examples, open_data
    from partition.training.job import Job
    from partition.training.scoring.losses import cross_entropy

    examples = Examples(open_data((X, Y), "data")["train"], MODEL.dataflow, "data", None)
    trainer = pt.Sync(2)._start(
        Job(pt.plan(MODEL, 3, 4), examples, cross_entropy, optax.adam(1), 0), None
    )
    for leaf in jax.tree.leaves(trainer._state):
        assert len(leaf.devices()) == 6
        assert leaf.ndim == 0 or leaf.addressable_shards[0].data.size == leaf.size // 3


@pytest.mark.parametrize("strategy", [pt.Sync(), pt.Downpour(1), pt.Sandblaster(1)], ids=str)
def test_a_source_that_runs_out_ends_the_run(strategy):
    batches = iter(range(2))
    with pytest.raises(ValueError, match=r"\[indices\] raised StopIteration for example"):
        pt.train(MODEL, Watched(lambda _: next(batches)), epochs=1, batch_size=8, strategy=strategy)


@pytest.mark.parametrize(
    ("strategy", "expected"), [(pt.Downpour(1), "bfloat16"), (pt.Sandblaster(1), "highest")]
)
def test_replicas_multiply_as_their_caller_does_and_sandblaster_exactly(strategy, expected):
    def loss(net, batch):
        seen.add((jax.config.jax_default_matmul_precision, jax.config.jax_default_prng_impl))
        return net(batch["x"])[:, 0] ** 2

    seen, model = set(), pt.sequential((5, 5, 1), pt.Dense(1, name="d"))
    weights = {"d": {"kernel": np.ones((25, 1)), "bias": [0]}}
    with jax.default_matmul_precision("bfloat16"), jax.default_prng_impl("rbg"):
        pt.train(model, X, epochs=1, loss=loss, strategy=strategy, weights=weights)
    assert seen == {(expected, "rbg")}
