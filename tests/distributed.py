"""What the tests of several processes share: a small job, a Ray cluster, and faults."""

import os
import select
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optax
import psutil

import partition as pt
from partition.workers.ray.connection import private_environment

# It has weights of every kind: by site, shared, and running statistics.
MODEL = pt.sequential(
    (6, 6, 1),
    pt.Conv(2, 3, padding="SAME", activation="tanh", name="conv"),
    pt.Local(3, 3, activation="tanh", name="local"),
    pt.BatchNorm(momentum=0.5, name="norm"),
    pt.Dropout(0.1),
    pt.Dense(4, name="logits"),
)
FACTORED = optax.adafactor(0.01, min_dim_size_to_factor=2)
X = np.random.default_rng(0).standard_normal((203, 6, 6, 1), np.float32)
Y = np.random.default_rng(1).integers(4, size=203)
VALIDATED = {"validation_data": (X[:40], 3 - Y[:40]), "metrics": "auc", "patience": 2, "epochs": 9}
VALIDATED |= {"class_weight": "balanced", "ignore_label": 1}


def train(data=(X, Y), devices=2, model=MODEL, **options):
    """13 steps an epoch for one replica."""
    usual = {"epochs": 3, "optimizer": optax.sgd(0.05, 0.9), "test_data": (X, Y)}
    return pt.train(model, data, devices=devices, batch_size=16, **usual | options)


class Cluster(NamedTuple):
    address: str
    token: str
    pid: int


_START = """
import json, sys
from ray.cluster_utils import Cluster
first, *others = json.loads(sys.argv[1])
shared = {"node_ip_address": "127.0.0.1", "object_store_memory": 1 << 28}
head = {"include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args=first | shared | head)
for node in others:
    cluster.add_node(**node, **shared)
print(cluster.gcs_address, flush=True)
sys.stdin.read()
"""


@contextmanager
def cluster_of(nodes):
    """`nodes` is JSON, with each node's options."""
    with tempfile.TemporaryDirectory(prefix="pt-") as folder:
        command = [sys.executable, "-c", _START, nodes]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = private_environment(Path(folder), "secret") | {"RAY_TMPDIR": folder}
        with subprocess.Popen(command, env=environment, **pipes) as head:
            try:
                assert select.select([head.stdout], [], [], 180)[0]
                address = head.stdout.readline().strip()
                assert address
                yield Cluster(address, "secret", head.pid)
            finally:
                started = psutil.Process(head.pid).children(recursive=True)
                head.kill()
                for process in started:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                psutil.wait_procs(started, 10)


def hosts(root, kind=""):
    """The processes of replicas or shards under a process that the test has started."""
    found = []
    for process in psutil.Process(root).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            title = "".join(process.cmdline())
            found += [process] * (title.startswith("ray::") and f"{kind}Host" in title)
    return found


class Logged:
    """Examples that note who reads them in a file. At the reads that `faults` numbers, a replica
    sends a signal to itself, or to a shard under the process `root`."""

    def __init__(self, log, faults=(), root=None, data=(X, Y)):
        self.log, self.faults, self.root, self.data = log, dict(faults), root, data
        self.driver = os.getpid()

    def __len__(self):
        return len(self.data[1])

    def __getitem__(self, indices):
        if os.getpid() != self.driver:
            descriptor = os.open(self.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            os.write(descriptor, b"%9d\n" % os.getpid())
            number = os.lseek(descriptor, 0, os.SEEK_CUR) // 10
            os.close(descriptor)
            if fault := self.faults.get(number):
                how, whom = fault.split()
                victim = os.getpid()
                if whom != "replica":  # "shard" or "last_shard"
                    victim = sorted(x.pid for x in hosts(self.root, "Shard"))[-(whom != "shard")]
                os.kill(victim, getattr(signal, f"SIG{how.upper()}"))
        return {"x": self.data[0][indices], "y": self.data[1][indices]}

    def readers(self):
        return [*map(int, self.log.read_text().split())]
