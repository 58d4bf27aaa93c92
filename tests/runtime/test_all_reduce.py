import re
from collections import Counter

import jax
import numpy as np
import optax
import pytest
from cases import assert_close
from jax.sharding import Mesh, PartitionSpec

import partition as pt
from partition.data import Batch
from partition.runtime.communication import buckets
from partition.runtime.communication.all_reduce import ALL_REDUCES
from partition.runtime.mesh.devices import PART, REPLICA, device_grid
from partition.training.stepping.step import TrainingStep
from partition.verification.compiled import sent_bytes
from partition.verification.probe import probe_job


def summing(name, replicas, together):
    mesh, rows = Mesh(device_grid(replicas, 1)[:, 0], (REPLICA,)), PartitionSpec(REPLICA)

    def body(x):
        return ALL_REDUCES[name](x[0], replicas, together)[None]

    return jax.jit(jax.shard_map(body, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False))


@pytest.mark.parametrize("replicas", [1, 2, 3, 5, 7, 8, 13, 16])
@pytest.mark.parametrize("name", ALL_REDUCES)
def test_every_replica_gets_the_same_bits_of_the_sum(name, replicas):
    rng = np.random.default_rng(replicas)
    for length in (1, 37):
        x = rng.standard_normal((replicas, length), np.float32)
        sums = np.asarray(summing(name, replicas, int(rng.integers(1, replicas + 1)))(x))
        np.testing.assert_allclose(sums[0], x.sum(0, dtype=float), atol=1e-5)
        assert (sums == sums[0]).all()


def test_halving_and_doubling_sends_the_least_that_any_all_reduce_can():
    compiled = summing("halving_doubling", 8, 1).lower(np.zeros((8, 64), np.float32)).compile()
    assert sent_bytes(compiled, 8) == 2 * 7 * 64 * 4


def test_between_hosts_only_a_slice_travels():
    text = summing("hierarchical", 8, 4).lower(np.zeros((8, 64), np.float32)).compile().as_text()
    permutes = re.findall(r"f32\[(\d+)\]\S* collective-permute.*pairs=\{\{(\d+),(\d+)\}", text)
    assert {(int(size), int(b) // 4 != int(a) // 4) for size, a, b in permutes} == {
        (16, False),
        (8, True),
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ring", {"collective-permute": 2}),  # each in a loop
        ("halving_doubling", {"collective-permute": 4}),
        ("shuffle", {"all-to-all": 1, "all-gather": 1}),
        ("hierarchical", {"collective-permute": 4}),
    ],
)
def test_a_step_sums_one_bucket_in_the_chosen_way_and_no_other(name, expected):
    plan = pt.plan(pt.sequential((6, 1), pt.Local(2, 3), pt.Conv(2, 3), pt.Dense(3)), 1, 2)
    job = probe_job(plan)
    net = job.network(Mesh(device_grid(4, 1), (REPLICA, PART)))
    step, weights = TrainingStep(job, net, name), job.leaves(net).trained
    batch = Batch({"x": np.zeros((8, 6, 1), np.float32)}, 8, 0)
    text = step.run.lower(weights, step.start(weights), {}, step.fixed, batch).compile().as_text()
    found = re.findall(r"= (.*?) (all-\w+(?:-all)?|collective-permute)\(", text)
    assert Counter(kind for result, kind in found if result != "f32[]") == expected


@pytest.mark.parametrize("name", ALL_REDUCES)
def test_many_buckets_a_penalty_and_a_frozen_layer(name, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_VALUES", 20)
    layers = pt.Local(2, 3, name="a"), pt.Conv(2, 3, name="b"), pt.Local(1, 2, name="c")
    x = np.random.default_rng(0).standard_normal((13, 7, 1), np.float32)

    def loss(net, batch):
        return (net(batch["x"]) * net(-batch["x"])).sum((1, 2)) + net.weights("a")["kernel"].std()

    options = {"epochs": 1, "loss": loss, "optimizer": optax.sgd(0.01), "trainable": ["a", "b"]}
    model = pt.sequential((7, 1), *layers)
    one = pt.train(model, x, batch_size=10, **options)
    five = pt.train(
        model, x, batch_size=2, devices=3, strategy=pt.Sync(5, all_reduce=name), **options
    )
    assert_close(five.network.get_weights(), one.network.get_weights())
