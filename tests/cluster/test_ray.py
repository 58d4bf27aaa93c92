"""Runs on a real Ray cluster of two nodes, with one core each. Two devices span them."""

import os
import select
import socket
import subprocess
import sys
import threading

import numpy as np
import optax
import psutil
import pytest
import ray
from as_jit import train_traced
from batched_graphs import train_on_graphs
from cases import assert_close
from distributed import Logged, X, Y, cluster_of, hosts, train
from scipy import sparse

import partition as pt
from partition.workers import actors as limits
from partition.workers.ray import connection, processes

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

IN_TURN = pt.Downpour(1, overlap=False)  # which is deterministic


@pytest.fixture(scope="module")
def two_nodes():
    with cluster_of('[{"num_cpus": 1}, {"num_cpus": 1}]') as cluster:
        yield cluster


@pytest.fixture
def cluster(two_nodes, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", two_nodes.address)
    monkeypatch.setenv("RAY_AUTH_TOKEN", two_nodes.token)
    yield two_nodes
    assert not ray.is_initialized()
    assert not psutil.wait_procs(hosts(two_nodes.pid), 20)[1]


def same(run, expected):
    assert_close(run.network.get_weights(), expected.network.get_weights(), 1e-5)
    assert [x["step"] for x in run.history] == [x["step"] for x in expected.history]
    assert_close([x["loss"] for x in run.history], [x["loss"] for x in expected.history], 1e-5)


def test_traced_code_and_a_graph_for_each_example_train_as_on_threads(cluster):
    assert_close(train_traced(2, IN_TURN, backend="ray"), train_traced(2, IN_TURN), 1e-5)
    same(train_on_graphs(2, IN_TURN, backend="ray"), train_on_graphs(2, IN_TURN))


def halve(run):
    bias = run.network.get_weights()["local"]["bias"]
    run.network.set_weights({"local": {"bias": bias / 2}})


def test_a_replica_that_spans_nodes_outlives_a_shard_and_ends_as_on_threads(cluster, tmp_path):
    data = Logged(tmp_path / "log", {41: "kill shard"}, cluster.pid)
    options = {"strategy": IN_TURN, "on_epoch": halve, "trainable": ["conv", "local", "norm"]}
    run = train(data, backend="ray", **options)
    same(run, train(**options))
    assert len({*data.readers()}) == 2  # its processes, which were never restarted
    assert (run.summary["lost_updates"], run.summary["failed_replicas"]) in [(7, 0), (8, 0)]


@pytest.mark.parametrize("shard", ["shard", "last_shard"])  # of either of its processes
def test_diloco_spans_nodes_outlives_a_shard_and_ends_as_on_threads(cluster, tmp_path, shard):
    data = Logged(tmp_path / "log", {41: f"kill {shard}"}, cluster.pid)
    options = {"strategy": pt.DiLoCo(1, inner_steps=3), "on_epoch": halve}
    options |= {"trainable": ["conv", "local", "norm"]}
    run = train(data, backend="ray", **options)
    same(run, train(**options))
    assert (run.summary["lost_updates"], run.summary["failed_replicas"]) == (6, 0)


def test_a_new_diloco_replica_goes_on_with_anothers_schedule(cluster, tmp_path):
    data, moved = Logged(tmp_path / "log", {9: "kill replica"}), []

    def until_the_new_one_works(run):
        moved.append(run.network.get_weights()["logits"]["bias"])
        if len({*(readers := data.readers())}) == 3 and readers.count(readers[-1]) > 2:
            run.stop()

    # The survivor's rate is 0 by the second epoch, and a fresh schedule would move the weights.
    options = {"optimizer": optax.sgd(optax.linear_schedule(0.1, 0, 6)), "devices": 1}
    strategy = pt.DiLoCo(2, inner_steps=2, outer_optimizer=optax.sgd(1.0))
    options |= {"strategy": strategy, "on_epoch": until_the_new_one_works}
    run = train(data, epochs=5000, backend="ray", **options)
    assert (run.summary["ended"], run.summary["failed_replicas"]) == ("stopped", 1)
    assert run.step == 13 * run.epoch and moved[0].any()
    np.testing.assert_array_equal(moved[0], moved[-1])


def test_a_group_is_restarted_whole_and_sync_ends_as_on_threads(cluster, tmp_path, caplog):
    data = Logged(tmp_path / "log", {19: "kill replica"})
    options = {"devices": 1, "strategy": pt.Sync(2), "on_epoch": halve}
    run = train(data, backend="ray", out=tmp_path / "run", **options)
    same(run, train(**options))
    assert (len({*data.readers()}), run.summary["failed_replicas"]) == (4, 1)
    assert "The run goes back to step 7" in caplog.text
    same(train(epochs=4, out=tmp_path / "run", resume=True, **options), train(epochs=4, **options))


def test_dead_and_stalled_replicas_are_replaced_and_no_batch_is_lost(
    cluster, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(processes, "SILENT_SECONDS", 8.0)
    data = Logged(tmp_path / "log", {9: "kill replica", 20: "stop replica"})
    run = train(data, devices=1, strategy=IN_TURN, backend="ray")
    same(run, train(devices=1, strategy=IN_TURN))
    assert (run.summary["failed_replicas"], run.summary["lost_updates"]) == (2, 0)
    assert "replica 0 has died" in caplog.text
    assert "replica 0 gave no sign of life for 8 s" in caplog.text


def test_a_sparse_input_outlives_a_replica_and_a_shard(cluster, tmp_path):
    ids = pt.Input((5000,), sparse=True)
    model, x = pt.Model(ids, pt.Dense(4)(ids)), sparse.random_array((len(Y), 5000), rng=0).tocsr()
    faults = {9: "kill replica", 20: "kill shard"}
    data = Logged(tmp_path / "log", faults, cluster.pid, (x, Y))
    options = {"epochs": 3, "batch_size": 8, "strategy": IN_TURN, "class_weight": [1, 2, 3, 4]}
    options |= {"validation_data": (x, 3 - Y), "patience": 5}
    run = pt.train(model, data, backend="ray", **options)
    same(run, pt.train(model, (x, Y), **options))
    assert run.summary["best_epoch"] == 1
    assert run.summary["failed_replicas"] == 1 and run.summary["lost_updates"] > 0


def test_a_replica_that_spans_nodes_has_one_shard_for_a_norm(cluster):
    ids = pt.Input((50,), sparse=True)
    model = pt.Model(ids, pt.Dense(4)(pt.Dense(40, activation="tanh")(ids)))
    data = sparse.random_array((len(Y), 50), density=0.1, rng=0).tocsr(), Y
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), pt.lazy(optax.sgd(0.5, 0.9)))
    options = {"epochs": 2, "batch_size": 8, "optimizer": optimizer}
    run = pt.train(model, data, devices=2, strategy=IN_TURN, backend="ray", **options)
    same(run, pt.train(model, data, **options))


def test_the_others_go_on_while_a_replica_is_replaced(cluster, tmp_path):
    data, readers = Logged(tmp_path / "log", {30: "kill replica"}), []

    def until_the_new_one_works(run):
        readers[:] = data.readers()
        if len({*readers}) == 3 and readers.count(readers[-1]) > 2:
            run.stop()

    options = {"strategy": pt.Downpour(2, max_staleness=2), "on_epoch": until_the_new_one_works}
    run = train(data, devices=1, epochs=5000, backend="ray", **options)
    assert (run.summary["ended"], run.summary["failed_replicas"]) == ("stopped", 1)
    assert run.step == 13 * run.epoch
    assert max(map(readers.index, {*readers})) > 30 + 13


def test_sandblaster_reaches_the_least_squares_optimum_through_a_stalled_shard(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr(processes, "SILENT_SECONDS", 8.0)
    x, y = X[:, 0].reshape(-1, 6) * np.float32([1, 2, 3, 1, 2, 3]), Y[:, None].astype(np.float32)
    data = Logged(tmp_path / "log", {60: "stop shard"}, cluster.pid, (x, y))
    plan = pt.plan(pt.sequential((6,), pt.Dense(1)), 2, 16)
    options = {"epochs": 100, "loss": "squared_error", "strategy": pt.Sandblaster(2)}
    run, on_threads = (
        pt.train(plan, data, backend="ray", **options),
        pt.train(plan, (x, y), **options),
    )
    best = np.linalg.lstsq(np.c_[x.astype(float), np.ones(len(x))], y)[1][0] / len(x)
    assert run.summary["ended"] == "converged"
    assert run.summary["loss"] == pytest.approx(best, rel=1e-6)
    assert run.summary["loss"] == pytest.approx(on_threads.summary["loss"], rel=1e-6)
    assert len(data.readers()) > 60


@pytest.mark.parametrize(
    ("whom", "message"),
    [("replica", "lost 2 times in a row"), ("shard", "set back 2 times in a row")],
)
def test_a_run_that_cannot_go_on_leaves_a_checkpoint(cluster, tmp_path, monkeypatch, whom, message):
    monkeypatch.setattr(limits, "LIVES", 2)
    data = Logged(
        tmp_path / "log",
        dict.fromkeys([6, 7 if whom == "replica" else 10], f"kill {whom}"),
        cluster.pid,
    )
    options = {"devices": 1, "strategy": IN_TURN}
    with pytest.raises(pt.ClusterError, match=rf"{message}; resume=True \(--resume\) goes on from"):
        train(data, backend="ray", out=tmp_path / "run", **options)
    run = train(out=tmp_path / "run", resume=True, **options)
    same(run, train(**options))
    assert run.summary["lost_updates"] >= 4


def test_the_command_sends_a_models_file_and_replicas_open_the_data(cluster, tmp_path):
    (tmp_path / "net.py").write_text(
        "import partition as pt\n"
        "def cube(x):\n    return x**3\n"
        "model = pt.sequential((6, 6, 1), pt.Local(2, 3, activation=cube), pt.Dense(4))"
    )
    np.savez(tmp_path / "set.npz", x_train=X, y_train=Y)
    flags = "--strategy downpour --backend ray --replicas 2 --devices 2 --epochs 1 --batch-size 16"
    command = f"-m partition train net.py --data set.npz --out run {flags} --address"
    done = subprocess.run(
        [sys.executable, *command.split(), cluster.address],
        cwd=tmp_path,
        env=os.environ | {"RAY_ADDRESS": "127.0.0.1:1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "at step 13" in done.stdout, done.stderr


def test_a_mistake_in_the_loss_is_raised_as_it_is_without_a_restart(cluster, caplog):
    with pytest.raises(KeyError, match="label") as error:
        train(loss=lambda net, batch: batch["label"], strategy=IN_TURN, backend="ray")
    assert "raised in replica 0" in error.value.__notes__[-1]
    assert "new replica" not in caplog.text


def test_an_error_that_cannot_be_unpickled_is_not_taken_for_a_death(cluster, caplog):
    class BadBatchError(Exception):
        def __init__(self, what, why):
            super().__init__(f"{what} is {why}")

    def loss(net, batch):
        raise BadBatchError("y", "odd")

    with pytest.raises(RuntimeError, match="BadBatchError: y is odd"):
        train(loss=loss, devices=1, strategy=IN_TURN, backend="ray")
    assert "has died" not in caplog.text


def test_random_data_is_refused_where_a_replica_spans_processes(cluster, tmp_path):
    class Noisy(Logged):
        def __getitem__(self, indices):
            noise = np.random.default_rng(os.getpid()).random(X[indices].shape, np.float32)
            return {"x": X[indices] + noise, "y": Y[indices]}

    with pytest.raises(ValueError, match="'x' differs between processes"):
        train(Noisy(tmp_path / "log"), strategy=IN_TURN, backend="ray")


def test_a_process_that_does_not_start_is_lost_and_not_said_to_lack_room(cluster, monkeypatch):
    monkeypatch.setattr(processes, "START_SECONDS", 0.5)  # less than its imports take
    monkeypatch.setattr(limits, "LIVES", 2)
    with pytest.raises(pt.ClusterError, match=r"did not start in 0\.5 s"):
        train(devices=1, backend="ray")


def test_data_that_cannot_be_sent_is_named(cluster, tmp_path):
    data = Logged(tmp_path / "log", root=threading.Lock())
    with pytest.raises(ValueError, match=r"cannot be sent to the cluster .*_thread\.lock"):
        train(data, backend="ray")


def test_a_wrong_token_is_named(cluster, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "guess")
    with pytest.raises(ValueError, match=r"RAY_ADDRESS is .* token is missing or is not"):
        train(backend="ray")


def test_a_wrong_address_is_named(monkeypatch):
    monkeypatch.setattr(connection, "JOIN_SECONDS", 3.0)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "secret")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ValueError, match="no Ray cluster could be joined there in 3 s"):
            train(backend="ray", address=address)
    with pytest.raises(ValueError, match=f"address is '{address}', where no Ray cluster answers"):
        train(backend="ray", address=address)
    for malformed in ("localhost", "ray://localhost:10001", "localhost:99999", "", 6379):
        with pytest.raises(ValueError, match="give the head's HOST:PORT"):
            train(backend="ray", address=malformed)
    with pytest.raises(ValueError, match="the backend is not 'ray'"):
        train(address=address)


def test_replicas_reserve_their_own_gpus_and_shards_none(monkeypatch, tmp_path):
    """The GPUs are only declared to Ray, so JAX computes on the CPU."""

    class Noting(Logged):
        def __getitem__(self, indices):
            if os.getpid() != self.driver:
                (tmp_path / f"gpus {os.environ['CUDA_VISIBLE_DEVICES']}").touch()
            return super().__getitem__(indices)

    def check(run):
        seen.append((len([*tmp_path.glob("gpus *")]), ray.available_resources().get("GPU")))
        if seen[-1][0] == 2:
            run.stop()

    seen = []
    with cluster_of('[{"num_cpus": 1, "num_gpus": 5}]') as cluster:
        monkeypatch.setenv("RAY_AUTH_TOKEN", cluster.token)
        options = {"backend": "ray", "address": cluster.address, "on_epoch": check, "epochs": 500}
        train(Noting(tmp_path / "log"), strategy=pt.Downpour(2), **options)
        with pytest.raises(ValueError, match="is 6, but the Ray cluster has 5 GPUs"):
            train(strategy=pt.Downpour(3), **options)
    assert seen[-1] == (2, 1)
    given = [gpu for path in tmp_path.glob("gpus *") for gpu in path.name[5:].split(",")]
    assert len({*given}) == len(given) == 4


def test_a_private_ray_goes_with_a_driver_that_is_killed(tmp_path):
    script = (
        "import time, distributed, partition as pt\n"
        "wait = lambda run: print(flush=True) or time.sleep(300)\n"
        "distributed.train(strategy=pt.Downpour(1), devices=1, backend='ray', on_epoch=wait)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as driver:
        try:
            assert select.select([driver.stdout], [], [], 300)[0] and driver.stdout.readline()
            started = psutil.Process(driver.pid).children(recursive=True)
            (replica,) = hosts(driver.pid, "Replica")
            replica.suspend()
        finally:
            driver.kill()
    left = psutil.wait_procs(started, 20)[1]
    assert not [process for process in left if process.status() != psutil.STATUS_ZOMBIE]
