import json
import subprocess
import sys
from functools import partial
from importlib import import_module

import numpy as np
import pytest
from cases import tiered
from partition.models import all_tnn
from scipy import sparse

import partition as pt
from partition.training.optimizer.named import named_optimizer

SMALL = {
    "distbelief_speech": {"inputs": 20, "width": 16, "classes": 4},
    "distbelief_image": {"size": 16, "maps": 2, "window": 3, "pool": 2, "classes": 4},
    "le_autoencoder": {"size": 13, "maps": 2, "window": 3, "pool": 2},
    "deepface": {"size": 73, "maps": 8, "width": 32, "classes": 4},
    "all_tnn": {"size": 28, "maps": (4, 9), "classes": 4},
    "genome": {"snps": 3000, "stop": 16},
}


def zoo(name):
    return import_module(f"partition.models.{name}")


@pytest.mark.parametrize(
    ("name", "count", "tolerance"),
    [
        ("distbelief_speech", 41_777_152, 0),
        ("deepface", 118_923_774, 0),
        ("le_autoencoder", 1.217e9, 0.001),
        ("distbelief_image", 1.7e9, 0.1),
    ],
)
def test_parameter_counts_are_the_papers(name, count, tolerance):
    assert zoo(name).model.num_parameters == pytest.approx(count, rel=tolerance)


def test_all_tnns_local_layers_are_the_papers():
    layers = pt.plan(all_tnn.model, 1, 1).summary()["layers"]
    local = [layer for layer in layers if layer["type"] == "local"]
    assert [layer["output_shape"][0] for layer in local] == [48, 22, 20, 8, 6, 1]
    assert sum(layer["parameters"] for layer in local) == 107_061_896


def test_roughness_compares_neighbours_on_the_sheet():
    # Two sites side by side, of 2×2 units each. Only the last column of units points another way.
    kernel = np.zeros((1, 2, 1, 1, 2, 4))
    kernel[..., 0, :] = 1
    kernel[0, 1, 0, 0, :, [1, 3]] = [0, 5]
    assert all_tnn.roughness(kernel) == pytest.approx((0 + 1 / 3) / 2)


@pytest.mark.parametrize("name", tiered(SMALL, ["distbelief_speech", "distbelief_image", "genome"]))
def test_a_small_build_learns_on_several_devices(name):
    model, usual = zoo(name).build(**SMALL[name]), zoo(name).training
    rng, shape = np.random.default_rng(0), model.dataflow.inputs[0].shape
    y = np.arange(32) % (2 if name == "genome" else 4)
    top = 256 if len(shape) == 3 else 2
    x = rng.integers(top, size=(4, *shape), dtype=np.uint8)[y]
    run = pt.train(
        model,
        x if name == "le_autoencoder" else (x, y),
        epochs=15,
        loss=usual.get("loss", "cross_entropy"),
        optimizer=named_optimizer("adam", 0.001 if name == "deepface" else 0.01),
        devices=3,
        batch_size=8,
    )
    assert run.history[-1]["loss"] < 0.8 * run.history[0]["loss"]


def test_the_full_models_are_planned_without_jax():
    program = f"""
import json, sys
import partition as pt
from partition.cli.models import find_model
print(json.dumps([pt.plan(find_model(n)[0], 8, 32).summary()["parameters"] for n in {[*SMALL]}]))
assert "jax" not in sys.modules
"""
    printed = subprocess.check_output([sys.executable, "-c", program], timeout=300)
    assert json.loads(printed) == [zoo(name).model.num_parameters for name in SMALL]


def test_the_topographic_loss_takes_labels_as_a_named_one_does():
    tnn, y = zoo("all_tnn"), np.arange(12) % 3
    x, model = np.random.default_rng(0).random((12, 13, 13, 1)), tnn.build(13, [4], 3, 1)

    def result(y):
        loss = partial(tnn.loss, smoothing=1.0)
        summary = pt.train(model, (x, y), loss=loss, epochs=1, test_data=(x, y)).summary
        return summary["loss"], summary["test_accuracy"] + 0

    assert result(y) == result(np.eye(3)[y]) == result(y[:, None].astype(float))
    with pytest.raises(ValueError, match="the value -1 in example 0"):
        result(y - 1)
    with pytest.raises(ValueError, match="give squares"):
        tnn.build(13, [5])


def test_the_unet_learns_a_class_for_each_pixel():
    x = np.random.default_rng(0).standard_normal((8, 8, 8, 1), np.float32)
    model, y = zoo("unet").build(8, 1, width=8, levels=1), (x + np.roll(x, 1, 1))[..., 0] > 0
    options = {"optimizer": named_optimizer("adam", 0.02), "devices": 4, "batch_size": 1}
    history = pt.train(model, (x, y.astype(int)), epochs=10, **options).history
    assert history[-1]["loss"] < 0.5 * history[0]["loss"]


RING = sparse.diags_array([1.0, 2.0], offsets=[-1, 2], shape=(12, 12))
ON_GRAPHS = {
    "gcn": {"features": 3, "dropout": 0.1},
    "gat": {"features": 3, "heads": 2, "dropout": 0.1},
    "meshgraphnet": {"features": 3, "outputs": 4, "blocks": 1, "width": 8},
}


@pytest.mark.parametrize("name", tiered(ON_GRAPHS, ["gcn"]))
def test_a_model_on_a_graph_learns_on_several_devices(name):
    x = np.random.default_rng(0).standard_normal((8, 12, 3), np.float32)
    model, y = zoo(name).build(RING, **ON_GRAPHS[name]), (RING.toarray() @ x).argmax(2)
    options = {"optimizer": named_optimizer("adam", 0.02), "devices": 3, "batch_size": 4}
    history = pt.train(model, (x, y), epochs=30, **options).history
    assert history[-1]["loss"] < 0.7 * history[0]["loss"]


@pytest.mark.parametrize("name", [*ON_GRAPHS, "connectome"])
def test_a_graph_must_be_square(name):
    with pytest.raises(ValueError, match=f"{name}: graph has 5 rows and 12 columns"):
        zoo(name).build(RING.tocsr()[:5])


def test_an_eye_repeats_its_column():
    nodes = [
        {"name": "a", "pattern": ["stride", [1, 1]]},
        {"name": "b", "pattern": ["single", None]},
    ]
    edges = [{"src": "a", "tar": "b", "alpha": -1, "offsets": [[[1, 0], 3], [[1, 1], 5]]}]
    graph, types, places = zoo("connectome").eye({"nodes": nodes, "edges": edges}, 1)
    assert "".join(types) == "aaaaaaab"
    assert (graph.data.tolist(), places[graph.indices].tolist()) == ([-3], [[-1, 0]])
