"""Networks on graphs and in time, through training, saving and resuming."""

import numpy as np
import optax
import pytest
from cases import assert_close, tiered
from partition.models import connectome
from scipy import sparse

import partition as pt

RNG = np.random.default_rng(0)
GRAPH = sparse.csr_array(RNG.standard_normal((12, 12)) * (RNG.random((12, 12)) < 0.3))
CELLS = [f"cell {n}" for n in range(12)]
MODEL = connectome.build(GRAPH, 3, 2, np.arange(12) % 3).with_site_names({"current": CELLS})
DATA = RNG.standard_normal((16, 3, 12, 1), np.float32), np.arange(16) % 2
STRATEGIES = {
    "sync": pt.Sync(),
    "replicas": pt.Sync(2),
    "downpour": pt.Downpour(2),
    "local steps": pt.Downpour(2, n_fetch=2, n_push=2, local_learning_rate=0.1),
}


def trained(epochs, **options):
    return pt.train(MODEL, DATA, epochs=epochs, batch_size=4, optimizer=optax.adam(0.4), **options)


@pytest.mark.parametrize("name", tiered(STRATEGIES, ["downpour"]))
def test_weights_stay_within_their_bounds(name):
    weights = trained(4, strategy=STRATEGIES[name], devices=2).network.get_weights()
    rate, strength = (weights[layer]["value"] for layer in ("rate", "strength"))
    assert strength.min() == 0 < strength.max()
    assert np.float32(0.02) <= rate.min() <= rate.max() <= 1


def test_sandblaster_refuses_bounds():
    with pytest.raises(ValueError, match=r"within bounds, but '\w+' has some"):
        pt.train(MODEL, DATA, strategy=pt.Sandblaster(1), epochs=1)


@pytest.mark.slow
def test_sandblaster_finds_the_weights_of_a_recurrence():
    def model(start):
        v, x, steps = pt.Input((12, 1), "v"), pt.Input((12, 1)), pt.Input((3, 12, 1))
        w = pt.Parameter(start, groups=np.arange(GRAPH.nnz) % 2, name="w")
        cell = pt.Model([v, x], {"v": pt.Add()(pt.Propagate(GRAPH)(v, w), x)})
        return pt.Model(steps, pt.Scan(cell, steps=3)(x=steps)["v"])

    true, y = np.array([[0.3], [-0.2]]), 0 * DATA[0][:, 0]
    matrix = sparse.csr_array((true[np.arange(GRAPH.nnz) % 2, 0], GRAPH.indices, GRAPH.indptr))
    for t in range(3):
        y = matrix.toarray() @ y + DATA[0][:, t]
    options = {"loss": "squared_error", "strategy": pt.Sandblaster(2), "devices": 2}
    run = pt.train(model(0 * true), (DATA[0], y), epochs=20, batch_size=4, **options)
    assert_close(run.network.get_weights()["w"]["value"], true, 1e-3)


def test_a_run_is_resumed_on_other_devices_and_loads_with_its_names(tmp_path):
    trained(1, devices=3, out=tmp_path)
    run = trained(2, out=tmp_path, resume=True)
    assert_close(run.network.get_weights(), trained(2).network.get_weights())
    loaded = pt.load(tmp_path, devices=2)
    assert (loaded.plan.model, loaded.plan.model.site_names) == (MODEL, {"current": CELLS})
    assert_close(loaded.predict(DATA[0]), run.network.predict(DATA[0]))
