"""Files of format version 1, which every release must open. They are never made again.

`run` and `lbfgs` are two epochs of `train` below, and `expected.npz` has what
the release that wrote them predicted, at that point and after a third epoch.
"""

import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
from cases import assert_close
from scipy import sparse

import partition as pt
from partition.storage import read_run

FILES = Path(__file__).parent / "version_1"
LAYERS = [
    pt.Conv(2, 3, name="conv"),
    pt.Local(2, 2, activation="tanh", name="local"),
    pt.Sparse(2, sparse.eye_array(4, 5) + sparse.eye_array(4, 5, k=1), name="sparse"),
]
MODELS = {
    "run": pt.sequential((5, 1), *LAYERS, pt.BatchNorm(momentum=0.5), pt.Dense(3)),
    "lbfgs": pt.sequential((5, 1), *LAYERS, pt.Dense(3)),
}
OWNERS = [1, 0, 1, 0, 0]
X, Y = np.sin(np.arange(60.0) ** 2).reshape(12, 5), np.arange(12) % 3


def train(name, folder, epochs, devices):
    options = {"optimizer": optax.adam(0.05, eps=1e-3)}
    options = {"strategy": pt.Sandblaster(1)} if name == "lbfgs" else options
    options |= {"epochs": epochs, "devices": devices, "batch_size": 4, "resume": True}
    return pt.train(MODELS[name], (X, Y), test_data=(X, Y), out=folder, **options)


def test_the_plan():
    plan = pt.Plan.load(FILES / "plan.json")
    assert (plan.model, plan.devices, plan.batch_size) == (MODELS["run"], 2, 4)
    assert (plan.hardware.name, plan.owners("local")[:, 0].tolist()) == ("h100", OWNERS)


@pytest.mark.parametrize("name", MODELS)
def test_a_run_is_loaded_read_and_resumed(name, tmp_path, caplog):
    folder = shutil.copytree(FILES / name, tmp_path / name)
    with np.load(FILES / "expected.npz") as expected:
        saved, resumed = expected[f"{name} 2"], expected[f"{name} 3"]
    assert_close(pt.load(folder, devices=3).predict(X), saved)
    before = read_run(folder)
    assert (len(before.history), before.summary["epochs"]) == (2, 2)
    run = train(name, folder, epochs=3, devices=3)
    assert (run.history[:2], "damaged" in caplog.text) == (before.history, False)
    assert_close(run.network.predict(X), resumed)
