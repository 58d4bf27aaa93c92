"""DiLoCo against a float64 loop of Algorithm 1 of Douillard et al. 2023, and against Sync."""

import itertools
import json
import signal
import threading

import jax
import numpy as np
import optax
import pytest
import reference
from as_jit import train_traced
from batched_graphs import train_on_graphs
from cases import assert_close, network
from distributed import FACTORED, train
from scipy import sparse

import partition as pt
from partition.training.driver import interrupts
from partition.training.server import Rounds, scheduler
from partition.training.server.shards import AveragingShard, Holding, Push
from partition.workers import actors

LAYERS = [
    pt.Local(3, 3, activation="tanh", name="a"),
    pt.Local(2, 3, strides=2, activation="sigmoid", name="b"),
    pt.Dense(4, name="d"),
]
MODEL = pt.sequential((5, 5, 1), *LAYERS)
X = np.random.default_rng(0).standard_normal((59, 5, 5, 1), np.float32)
Y = np.random.default_rng(1).integers(4, size=59)
PLAIN = optax.sgd(1.0)
tree = jax.tree.map


class Watched:
    """Calls `on_read(replica, indices)` for each batch that a replica reads."""

    def __init__(self, on_read, x=X):
        self.on_read, self.x = on_read, x

    def __len__(self):
        return len(self.x)

    def __getitem__(self, indices):
        if (name := threading.current_thread().name).startswith("replica"):
            self.on_read(int(name.split()[1]), indices)
        return {"x": self.x[indices], "y": Y[indices]}


def by_the_paper(weights, rounds, rate, decay):
    """`rounds` has each replica's batches. Inner steps are AdamW's, and outer ones Nesterov's."""
    zeros = tree(np.zeros_like, weights := tree(np.float64, weights))
    velocity, inner = zeros, {}
    for shares in rounds:
        total, examples = zeros, sum(len(i) for own in shares.values() for i in own)
        for replica, batches in shares.items():
            own, (mean, squares, t) = weights, inner.get(replica, (zeros, zeros, 0))
            for i in batches:
                g = tree(np.subtract, own, reference.descend(LAYERS, own, [(X[i], Y[i])], 1)[0])
                mean, t = tree(lambda m, g: 0.9 * m + 0.1 * g, mean, g), t + 1
                squares = tree(lambda v, g: 0.999 * v + 0.001 * g * g, squares, g)

                def step(w, m, v, t=t):
                    adam = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-3)
                    return w - rate * (adam + decay * w)

                own = tree(step, own, mean, squares)
            inner[replica], share = (mean, squares, t), sum(map(len, batches)) / examples
            total = tree(lambda x, a, b, share=share: x + share * (a - b), total, weights, own)
        velocity = tree(lambda v, g: 0.9 * v + g, velocity, total)
        weights = tree(lambda w, g, v: w - 0.7 * (g + 0.9 * v), weights, total, velocity)
    return weights


@pytest.mark.parametrize(("replicas", "steps", "devices"), [(1, 4, 1), (3, 2, 2), (2, 3, 5)])
def test_it_follows_the_papers_algorithm_on_any_owners(replicas, steps, devices):
    rng, read = np.random.default_rng(devices), {replica: [] for replica in range(replicas)}
    usual = pt.plan(MODEL, devices, 4)
    owners = {k: rng.integers(devices, size=usual.owners(k).shape[:2]) for k in "ab"}
    run = pt.train(
        pt.plan(MODEL, devices, 4, owners=owners),
        Watched(lambda replica, indices: read[replica].append(indices)),
        epochs=2,
        optimizer=optax.adamw(0.01, eps=1e-3, weight_decay=0.1),
        strategy=pt.DiLoCo(replicas, inner_steps=steps),
    )
    # An epoch has 15 batches, of which the last round shares out the 3 that are left.
    last = {1: [3], 2: [2, 1], 3: [1, 1, 1]}[replicas]
    lengths = ([[steps] * replicas] * (12 // (replicas * steps)) + [last]) * 2
    rounds = [{r: [read[r].pop(0) for _ in range(n)] for r, n in enumerate(x)} for x in lengths]
    seen = np.concatenate([i for shares in rounds for own in shares.values() for i in own])
    assert (np.bincount(seen) == 2).all() and not any(read.values()) and run.step == 30
    expected = by_the_paper(network(usual).get_weights(), rounds, 0.01, 0.1)
    assert_close(run.network.get_weights(), expected)


@pytest.mark.parametrize(("replicas", "devices"), [(2, 1), (4, 3)])
def test_one_inner_step_of_sgd_is_sync_even_in_a_last_batch_that_is_short(replicas, devices):
    options = {"epochs": 2, "optimizer": optax.sgd(0.3), "batch_size": 4, "devices": devices}
    strategies = pt.DiLoCo(replicas, inner_steps=1, outer_optimizer=PLAIN), pt.Sync(replicas)
    run, sync = (pt.train(MODEL, (X, Y), strategy=each, **options) for each in strategies)
    assert_close(run.network.get_weights(), sync.network.get_weights())
    assert_close([x["loss"] for x in run.history], [x["loss"] for x in sync.history])


ALONE = pt.DiLoCo(1, inner_steps=3, outer_optimizer=PLAIN)  # which is one replica's own descent


@pytest.mark.parametrize("options", [{}, {"optimizer": FACTORED, "trainable": ["conv", "logits"]}])
def test_statistics_dropout_frozen_layers_and_any_optimiser_work_as_under_sync(options):
    def halve(run):
        run.network.set_weights(tree(lambda x: x / 2, run.network.get_weights()))

    run, sync = (train(strategy=x, on_epoch=halve, **options) for x in (ALONE, pt.Sync()))
    assert_close(run.network.get_weights(), sync.network.get_weights())


def test_traced_code_and_a_graph_for_each_example_work_as_under_sync():
    assert_close(train_traced(2, ALONE), train_traced(2, pt.Sync()))
    weights = (train_on_graphs(2, x).network.get_weights() for x in (ALONE, pt.Sync()))
    assert_close(*weights)


def test_running_statistics_are_the_replicas_mean_and_get_no_outer_step():
    model, read = (
        pt.sequential(1, pt.BatchNorm(momentum=0.5, name="n"), pt.Dense(4)),
        {0: [], 1: []},
    )
    data = Watched(lambda replica, i: read[replica].append(i), x := X[:32, 0, 0])
    run = pt.train(model, data, epochs=1, batch_size=4, strategy=pt.DiLoCo(2, inner_steps=2))
    mean = 0
    for first in (0, 2):
        own = (x[a].mean() / 4 + x[b].mean() / 2 for a, b in (i[first:][:2] for i in read.values()))
        mean = mean / 4 + sum(own) / 2
    assert_close(run.network.get_weights()["n"]["mean"], [mean])


@pytest.mark.parametrize("optimizer", [optax.adagrad(0.1), optax.adam(0.01, eps=1e-3)])
def test_a_sparse_input_gives_the_result_of_a_dense_one(optimizer):
    x = sparse.random_array((len(Y), 60), density=0.05, rng=0).tocsr()
    options = {"epochs": 2, "batch_size": 4, "devices": 2, "optimizer": optimizer}
    found = []
    for data in (x, x.toarray()):
        ids = pt.Input((60,), sparse=data is x)
        model = pt.Model(ids, pt.Dense(4, name="d")(ids))
        run = pt.train(model, (data, Y), strategy=pt.DiLoCo(2, inner_steps=3), **options)
        found.append(run.network.get_weights())
    assert_close(*found)


def test_an_outer_step_keeps_weights_within_their_bounds():
    x = pt.Input((25, 1))
    gain = pt.Parameter(np.full((25, 1), 0.5), bounds=(0.4, 0.6), name="gain")
    model = pt.Model(x, pt.Dense(4)(pt.Multiply()([x, gain])))
    strategy = pt.DiLoCo(2, inner_steps=3, outer_optimizer=optax.sgd(50.0))
    run = pt.train(model, (X.reshape(-1, 25, 1), Y), epochs=2, batch_size=4, strategy=strategy)
    (found,) = run.network.get_weights()["gain"].values()
    assert (found.min(), found.max()) == (np.float32(0.4), np.float32(0.6))


def test_an_outer_optimiser_that_takes_a_norm_does_not_depend_on_the_plan():
    outer = optax.chain(optax.clip_by_global_norm(0.05), optax.sgd(0.7, 0.9))
    strategy = pt.DiLoCo(2, inner_steps=3, outer_optimizer=outer)
    assert_close(*(train(devices=n, strategy=strategy).network.get_weights() for n in (1, 3)))


def total(net, batch):
    return net(batch["x"]).sum((1, 2, 3))


def count_steps(on_read, out=None, **options):
    """The model is linear, so each step lowers its bias by 1, and a round by its mean steps."""
    model = pt.sequential((5, 5, 1), pt.Local(1, 1, name="a"))
    strategy = pt.DiLoCo(3, inner_steps=2, outer_optimizer=PLAIN, **options)
    usual = {"epochs": 1, "batch_size": 1, "devices": 2, "loss": total, "optimizer": PLAIN}
    run = pt.train(model, Watched(on_read, X[:24]), strategy=strategy, out=out, **usual)
    assert run.step == run.history[0]["examples"] == 24
    return run, -np.unique(run.network.get_weights()["a"]["bias"]).item() / 2


def test_with_a_quorum_a_late_replicas_work_goes_into_a_later_round():
    read, far = [], threading.Event()

    def on_read(replica, indices):
        assert replica != 2 or far.wait(60)
        read.append((replica, indices.item()))
        if len(read) > 8:  # so two rounds have closed without it
            far.set()

    run, rounds = count_steps(on_read, quorum=2)
    assert sorted(index for _, index in read) == [*range(24)]
    assert run.history[0]["worst_staleness"] >= 2 and 4 < round(rounds, 4) <= 7


def test_the_others_take_over_from_a_replica_that_fails(caplog):
    run, rounds = count_steps(lambda replica, _: 1 / (replica - 1))
    assert (run.summary["failed_replicas"], rounds) == (1, 6)
    assert "Replica 1 failed, and the others take over its data" in caplog.text


def test_a_replica_that_hangs_is_left_behind(monkeypatch, tmp_path):
    monkeypatch.setattr(scheduler, "LATE_SECONDS", 0.0)
    monkeypatch.setattr("partition.training.strategies.diloco._LATE_FACTOR", 2)
    others, over = [], threading.Event()

    def on_read(replica, indices):
        assert replica or over.wait(60)
        others.extend(indices if replica else ())

    def save(self, *given, **named):  # which must not wait for the one that hangs
        found = states(self, *given, **named)
        over.set()
        return found

    states = Rounds.states
    monkeypatch.setattr(Rounds, "states", save)
    assert count_steps(on_read, tmp_path)[0].summary["failed_replicas"] == 0
    assert len({*others}) == 24


def test_the_deadline_is_for_a_step_and_not_for_a_round(monkeypatch):
    never, pause = threading.Event(), [0.0]

    def shorten(_):
        monkeypatch.setattr(actors, "STALL_SECONDS", 1.0)
        pause[0] = {0.0: 0.1, 0.1: 4.0}[pause[0]]

    data, epochs = Watched(lambda *_: never.wait(pause[0])), []
    options = {"strategy": pt.DiLoCo(1), "on_epoch": lambda run: epochs.append(shorten(run))}
    with pytest.raises(RuntimeError, match="replica 0 finished no step in 1 s"):
        pt.train(MODEL, data, epochs=3, batch_size=2, **options)
    assert len(epochs) == 2


def test_what_an_epoch_is_too_short_for_is_said(caplog):
    model = pt.sequential(1, pt.BatchNorm(momentum=0.9), pt.Dense(4))
    strategy = pt.DiLoCo(4, inner_steps=10**9)
    pt.train(model, (X[:40, 0, 0], Y[:40]), epochs=1, batch_size=1, strategy=strategy)
    assert "at most 10 inner steps, not 1000000000" in caplog.text
    assert "After 10 steps, the running statistics" in caplog.text


def test_ftrl_is_refused_under_the_default_momentum():
    options = {"epochs": 1, "optimizer": optax.chain(optax.clip(1), pt.ftrl(0.1)), "devices": 1}
    with pytest.raises(ValueError, match=r"FTRL.*give outer_optimizer=optax.sgd\(1.0\)"):
        pt.train(MODEL, (X, Y), strategy=pt.DiLoCo(2), **options)
    run, sync = (pt.train(MODEL, (X, Y), strategy=x, **options) for x in (ALONE, pt.Sync()))
    assert_close(run.network.get_weights(), sync.network.get_weights())


def test_a_loss_that_is_not_finite_ends_the_run():
    def no_number(net, batch):
        return jax.numpy.log(-1 - net(batch["x"]).var(1))

    with pytest.raises(RuntimeError, match=r"the loss is nan at step \d+; lower the learning rate"):
        pt.train(MODEL, X, epochs=1, loss=no_number, strategy=pt.DiLoCo(2))


def test_a_push_counts_only_if_its_round_names_it():
    def push(ticket, moved):
        shard.push(Push(0, ticket, {"a": {"w": np.float32([moved])}}, 0, {}, {}, 0))

    start = Holding({"a": {"w": np.float32([0])}}, {}, {})
    shard = AveragingShard(PLAIN, {}, False, start, {}, jax.devices()[0])
    shard.open(0)
    for ticket, moved in enumerate([100, 4, 8]):  # the first replica is cut off before its receipt
        push(ticket, moved)
    assert shard.close({1: 0.75, 2: 0.25}, 0) == [0, 0]
    push(3, 1000)  # it comes back, replaced
    push(1, 4)
    push(4, 2)
    assert shard.close({4: 1}, 0) == [1]
    assert shard.fetch().weights["a"]["w"] == -7


def test_a_signal_waits_for_the_round_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(interrupts, "STEP_SECONDS", 1.0)
    reads = itertools.count()

    def on_read(replica, _):
        if (number := next(reads)) == 18:  # in the second round, which then takes 1.5 s
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        threading.Event().wait(1.5 * (number == 19))

    options = {"epochs": 1, "batch_size": 1, "strategy": pt.DiLoCo(2, inner_steps=8)}
    with pytest.raises(SystemExit, match="143"):
        pt.train(MODEL, Watched(on_read), out=tmp_path, **options)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-32-epoch-0"]
    run = pt.train(MODEL, (X, Y), out=tmp_path, resume=True, **options)
    unbroken = pt.train(MODEL, (X, Y), **options)
    np.testing.assert_equal(run.network.get_weights(), unbroken.network.get_weights())


ADAM = optax.adam(optax.linear_schedule(0.01, 0, 30), eps=1e-3)


def test_neither_checkpoints_nor_a_resume_on_other_devices_change_the_result(tmp_path):
    options = {"strategy": pt.DiLoCo(2, inner_steps=2), "optimizer": ADAM}
    train(epochs=2, out=tmp_path, checkpoint_every=5, **options)
    names = {path.name for path in (tmp_path / "checkpoints").iterdir()}
    assert names == {"step-25-epoch-1", "step-26-epoch-2"}
    (tmp_path / "checkpoints/step-26-epoch-2").rename(tmp_path / "gone")
    run = train(devices=3, out=tmp_path, resume=True, **options)
    assert_close(run.network.get_weights(), train(**options).network.get_weights())
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["strategy"], summary["inner_steps"], summary["quorum"]) == ("diloco", 2, None)


def test_new_replicas_go_on_from_the_saved_ones_schedules(tmp_path):
    # Each of two replicas has taken 6 steps or more, after which the rate is 0.
    ending = optax.sgd(optax.linear_schedule(0.1, 0, 6))
    found = [
        train(epochs=n, out=tmp_path, resume=True, optimizer=ending, strategy=strategy)
        for n, replicas in enumerate([2, 3, 1], 1)
        for strategy in [pt.DiLoCo(replicas, inner_steps=3, outer_optimizer=PLAIN)]
    ]
    kernels = [run.network.get_weights()["logits"]["kernel"] for run in found]
    assert found[-1].step == 39
    np.testing.assert_array_equal(kernels[1:], kernels[:2])


def test_a_run_goes_on_under_another_strategy(tmp_path):
    for epochs, strategy in enumerate([pt.Sync(), ALONE, pt.Downpour(1, overlap=False)], 1):
        run = train(epochs=epochs, out=tmp_path, resume=True, optimizer=ADAM, strategy=strategy)
    assert_close(run.network.get_weights(), train(optimizer=ADAM).network.get_weights())


def test_a_resume_notices_another_outer_optimiser(tmp_path, capsys):
    def resumed(epochs, outer):
        strategy = pt.DiLoCo(2, inner_steps=4, outer_optimizer=outer)
        return train(epochs=epochs, out=tmp_path, resume=True, strategy=strategy).network

    injected = optax.inject_hyperparams(optax.sgd)
    before = resumed(1, injected(0.5)).get_weights()["logits"]
    np.testing.assert_equal(resumed(2, injected(0.0)).get_weights()["logits"], before)
    assert "the outer optimiser's settings have changed" in capsys.readouterr().err
    for other in (None, PLAIN):
        with pytest.raises(ValueError, match="saved with another outer optimiser"):
            resumed(3, other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inner_steps": 0}, "DiLoCo: inner_steps is 0"),
        ({"quorum": 3}, "DiLoCo: quorum is 3"),
        ({"outer_optimizer": 0.7}, "DiLoCo: outer_optimizer is 0.7; give one from Optax"),
        ({"outer_optimizer": optax.lbfgs()}, "DiLoCo: outer_optimizer cannot take a step"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        pt.train(MODEL, (X, Y), epochs=1, strategy=pt.DiLoCo(2, **options))
