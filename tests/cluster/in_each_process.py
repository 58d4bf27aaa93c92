"""Run by each of two processes with two devices. It pickles what came of every trial."""

import errno
import os
import pickle
import signal
import sys
from concurrent.futures import Future
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from as_jit import graph, graph_step, normal, train_traced
from batched_graphs import data_for, ring, train_on_graphs
from cases import network, output_and_gradients
from distributed import FACTORED, MODEL, VALIDATED, X, Y, train
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh

import partition as pt
from partition.data import Examples, Position, open_data
from partition.runtime.mesh.devices import device_grid
from partition.storage.checkpoints import Checkpoints
from partition.training.checkpoint import saving
from partition.training.job import Job
from partition.training.scoring.losses import cross_entropy
from partition.training.server.replicas import Order, Replica, ReplicaOptions
from partition.training.server.shards import Holding
from partition.workers.ray.hosts import Seat, start_jax

RANK = int(sys.argv[1])
start_jax(Seat(RANK, 2, 2, True, {}), sys.argv[2], "127.0.0.1")


class Watched:
    """Calls `act` with the number of each read."""

    def __init__(self, act=lambda _: None):
        self.act, self.sizes = act, []

    def __len__(self):
        return len(X)

    def __getitem__(self, indices):
        self.sizes.append(len(indices))
        self.act(len(self.sizes))
        return {"x": X[indices], "y": Y[indices]}


def result(run):
    return {"weights": run.network.get_weights(), "summary": run.summary, "history": run.history}


def gradients():
    found = {}
    for devices in (2, 4):
        net = network(pt.plan(MODEL, devices, 8))
        net.eval()
        y, dx, dw = output_and_gradients(net, X[:8], X[:8, 0, :4, 0])
        held = net.layers["local"]["kernel"].get_value()
        share = sum(shard.data.size for shard in held.addressable_shards) / held.size
        found[devices] = *process_allgather((y, dx), tiled=True), dw, share
    net.save("saved")
    return found


def one_replica():
    return result(train(out="one", on_epoch=lambda run: RANK or run.log(first=1)))


def two_replicas():
    data = Watched()
    return result(train(data, strategy=pt.Sync(2, all_reduce="ring"))) | {"sizes": data.sizes}


def signalled():
    def act(read):
        if RANK and read == 20:
            os.kill(os.getpid(), signal.SIGTERM)

    with mock.patch.object(saving, "has_room_for_a_copy", lambda _: False):
        train(Watched(act), out="broken")


def resumed():
    kept = sorted(path.name for path in Path().glob("broken/checkpoints/*"))
    return result(train(out="broken", resume=True)) | {"kept": kept}


def validated():
    train(out="validated", **VALIDATED | {"epochs": 2})
    return result(train(out="validated", resume=True, **VALIDATED))


def validated_by_one():
    data = {"x_train": X, "y_train": Y} | ({} if RANK else {"x_val": X, "y_val": Y})
    train(data, epochs=1)


def stopped_by_one():
    return train(on_epoch=lambda run: RANK and run.stop()).epoch


def bad_callback():
    train(on_epoch=lambda run: 1 / (1 - RANK), out="callback")


def bad_data():
    train(Watched(lambda read: 1 / (1 - (RANK and read == 5))))


def bad_test_data():
    train(test_data=Watched(lambda read: 1 / (1 - (RANK and read == 5))))


def random_data():
    train((X + RANK * np.float32(1e-3), Y))


def leaving():
    train(on_epoch=lambda run: RANK and sys.exit(3))


def signalled_last():
    train(on_epoch=lambda run: RANK and signal.raise_signal(signal.SIGTERM), epochs=1, out="last")


def signalled_without_a_folder():
    train(Watched(lambda read: RANK and read == 5 and os.kill(os.getpid(), signal.SIGTERM)))


def public_state():
    train(optimizer=FACTORED, epochs=1, out="factored")
    return result(train(optimizer=FACTORED, epochs=2, out="factored", resume=True))


def full_disk():
    with mock.patch.object(Checkpoints, "write", side_effect=OSError(errno.ENOSPC, "full")):
        train(out="full")


def occupied():
    train(out="one")


def asynchronous():
    train(strategy=pt.Downpour(2))


def uneven():
    network(pt.plan(MODEL, 3, 8))


def shards_called():
    """By a replica of four parts."""
    examples = Examples(open_data((X, Y), "")["train"], MODEL.dataflow, "", None)
    job, calls = Job(pt.plan(MODEL, 4, 16), examples, cross_entropy, None, 0), []

    class Shard:
        def __init__(self, part):
            self.part = part

        def call(self, method, *_):
            calls.append((method, self.part))
            (future := Future()).set_result(holdings[self.part % 2] if method == "fetch" else 0)
            return future

    mesh = Mesh(device_grid(1, 4)[0], ("part",))
    replica = Replica(job, ReplicaOptions(), False, [*map(Shard, range(4))], 1, mesh)
    groups = map(replica._division.divide, job.leaves(job.network(mesh)))
    holdings = [Holding(*own) for own in zip(*groups, strict=True)]
    replica.work(Order(0, 0, [Position()], False))
    return set(calls)


def split():
    step, weights = pt.split(graph_step), normal(200, 4)
    for seed in range(3):
        weights = step(weights, *graph(200, seed=seed))
    return process_allgather(weights, tiled=True)


def split_with_other_indices():
    pt.split(graph_step)(normal(200, 4), *graph(200, seed=RANK))


def traced():
    return train_traced(2, pt.Sync(2))


def on_graphs():
    net = train_on_graphs(2, pt.Sync(2), norm=True).network
    return net.predict(data_for([ring(300), ring(5)]))


outcomes = {}
for trial in (
    *(gradients, one_replica, two_replicas, signalled, resumed, stopped_by_one, bad_callback),
    *(validated, validated_by_one, split, split_with_other_indices, traced, on_graphs),
    *(bad_data, bad_test_data, random_data, leaving, signalled_last, full_disk, occupied),
    *(asynchronous, uneven, shards_called, signalled_without_a_folder, public_state),
):
    try:
        outcomes[trial.__name__] = trial()
    except BaseException as error:
        outcomes[trial.__name__] = f"{type(error).__name__}: {error}"
Path("../outcomes").with_suffix(f".{RANK}").write_bytes(pickle.dumps(outcomes))
jax.distributed.shutdown()
