"""A shared kernel that dominates a model is spread over the shards."""

import jax
import numpy as np
import pytest
from cases import assert_close

import partition as pt
from partition.training.server import Server

MODEL = pt.sequential((6, 6, 6), pt.Conv(22, 3, name="conv"), pt.AvgPool(6), pt.Dense(2))
RNG = np.random.default_rng(0)
DATA = RNG.standard_normal((24, 6, 6, 6), np.float32), RNG.integers(2, size=24)
STRATEGIES = {"downpour": pt.Downpour(1, overlap=False), "sandblaster": pt.Sandblaster(1)}


@pytest.mark.parametrize("name", ["downpour", pytest.param("sandblaster", marks=pytest.mark.slow)])
def test_the_shards_are_even_and_the_result_is_that_of_one(name, tmp_path, monkeypatch):
    publish, loads = Server.publish, []

    def watch(server):
        loads.append([sum(x.size for x in jax.tree.leaves(own[0])) for own in server.ask("fetch")])
        publish(server)

    def train(epochs, devices, **more):
        options = {"strategy": STRATEGIES[name], "batch_size": 8, "devices": devices}
        return pt.train(MODEL, DATA, epochs=epochs, **options, **more).network.get_weights()

    monkeypatch.setattr(Server, "publish", watch)
    train(1, 4, out=tmp_path)
    assert max(loads[0]) < 0.3 * sum(loads[0])
    assert_close(train(2, 3, out=tmp_path, resume=True), train(2, 1))
