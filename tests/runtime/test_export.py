"""Exported files, under ONNX Runtime and JAX."""

import pickle
import subprocess
import sys
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from cases import assert_close, network, pick, random_weights, tiered
from graph_nets import KINDS as ON_GRAPHS
from graph_nets import random_graph_net
from graphs import KINDS, random_graph
from scipy import sparse

import partition as pt
from partition.dsl.arguments import ACTIVATIONS
from partition.runtime.exporting import exporter

RING = sparse.diags_array([1.0, -2.0], offsets=[-1, 2], shape=(12, 12))
SMALL = {
    "digits": None,
    "fashion": None,
    "distbelief_speech": {"inputs": 20, "width": 16, "classes": 4},
    "distbelief_image": {"size": 16, "maps": 2, "window": 3, "pool": 2, "classes": 4},
    "le_autoencoder": {"size": 13, "maps": 2, "window": 3, "pool": 2},
    "deepface": {"size": 73, "maps": 8, "width": 32, "classes": 4},
    "all_tnn": {"size": 28, "maps": (4, 9), "classes": 4},
    "genome": {"snps": 3000, "stop": 16},
    "unet": {"size": 8, "width": 8, "levels": 1},
    "gcn": {"graph": RING, "features": 3},
    "gat": {"graph": RING, "features": 3},
    "meshgraphnet": {"graph": RING, "blocks": 2, "width": 8},
    "connectome": {"graph": RING, "steps": 5},
}
WITHOUT_US = """
import pickle, sys
sys.modules["partition"] = None
import jax, onnxruntime
path, found = sys.argv[1], []
exported = jax.export.deserialize(bytearray(open(path + ".jax", "rb").read()))
session = onnxruntime.InferenceSession(path + ".onnx")
names = [output.name for output in session.get_outputs()]
for x in pickle.load(sys.stdin.buffer):
    y = jax.device_get(exported.call(x if len(x) > 1 else next(iter(x.values()))))
    outputs = session.run(None, x)
    found.append([y, dict(zip(names, outputs)) if isinstance(y, dict) else outputs[0]])
pickle.dump(found, sys.stdout.buffer)
"""


def examples(model, batch):
    rng = np.random.default_rng(batch)
    return {
        x.name: rng.standard_normal((batch, *x.shape), np.float32) for x in model.dataflow.inputs
    }


def started(model, devices=1):
    return network(pt.plan(model, devices, 3), random_weights(np.random.default_rng(0), model))


def check_onnx(net, path):
    net.export(path := path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    session, x = onnxruntime.InferenceSession(path), examples(net.plan.model, 3)
    expected = net.predict(x)
    expected = [*expected.values()] if isinstance(expected, dict) else [expected]
    assert_close(session.run(None, x), expected)
    return session


@pytest.mark.parametrize("name", tiered(SMALL, ["digits"]))
def test_the_zoo_runs_without_this_package(name, tmp_path):
    module = import_module(f"partition.models.{name}")
    net = started(module.build(**SMALL[name]) if SMALL[name] else module.model, 2)
    for suffix in ("onnx", "jax"):
        net.export(tmp_path / f"model.{suffix}")
    batches = [examples(net.plan.model, size) for size in (1, 19)]
    command = [sys.executable, "-c", WITHOUT_US, tmp_path / "model"]
    found = subprocess.check_output(command, input=pickle.dumps(batches), timeout=300)
    assert_close(pickle.loads(found), [[net.predict(x, 1)] * 2 for x in batches])


PLAIN = [kind for kind in KINDS if "custom" not in kind]


@pytest.mark.parametrize("kind", tiered(PLAIN + ON_GRAPHS, ["scan", "gate", "tied", "conv"]))
def test_every_layer_in_onnx(kind, tmp_path):
    rng = np.random.default_rng([25, *kind.encode()])
    make = random_graph if kind in PLAIN else random_graph_net
    check_onnx(started(make(rng, [kind, pick(rng, *PLAIN), kind]).model), tmp_path)


def test_activations_and_functions_in_onnx(tmp_path):
    def gated(x):
        a, b = jnp.split(x, 2)
        return jnp.stack([x[1] ** 3, x @ np.arange(4.0)]) * jax.nn.softmax(a) + jnp.clip(b, 0, 1)

    x = pt.Input((5, 4), "t0")
    outputs = {name: pt.Activation(name)(pt.Rescale(4)(x)) for name in ACTIVATIONS}
    outputs |= {"t0": pt.Map(gated)(x), "fixed": pt.Constant(np.ones((2, 1)))}
    session = check_onnx(started(pt.Model(x, outputs)), tmp_path)
    assert [each.name for each in session.get_inputs()] == ["t0"]
    assert [each.name for each in session.get_outputs()] == [*ACTIVATIONS, "t0_output", "fixed"]


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (
            pt.Custom(2, 3, lambda _, x, mask: x.max(0), name="own"),
            "it calls a function of your own on each",
        ),
        (pt.Map(jnp.sort, name="own"), "its function uses JAX's operation 'sort'"),
    ],
)
def test_what_onnx_lacks_is_named_and_goes_to_jax(layer, reason, tmp_path):
    a, b = pt.Input((5, 2), "a"), pt.Input((5, 2), "b")
    net = started(pt.Model([a, b], {"y": layer(pt.Add()(a, b))}))
    with pytest.raises(ValueError, match=f"layer 'own' cannot be exported to ONNX, since {reason}"):
        net.export(tmp_path / "model.onnx")
    assert not [*tmp_path.iterdir()]
    net.export(path := tmp_path / "model.jax")
    x = examples(net.plan.model, 2)
    assert_close(jax.export.deserialize(bytearray(path.read_bytes())).call(x), net.predict(x))


def test_refusals(tmp_path):
    with pytest.raises(ValueError, match=r"end its name in \.onnx or \.jax"):
        started(pt.sequential((2,), pt.Dense(1))).export(tmp_path / "model.pb")
    with pytest.raises(ValueError, match=r"take 3\.6 GB or more, and the limit is 2 GB"):
        exporter(tmp_path / "model.jax", pt.sequential((30_000,), pt.Dense(30_000)))


@pytest.mark.parametrize(
    "layer", [pt.GlobalPool(), pt.GroupNorm(1), pt.LayerNorm(), pt.BatchNorm(), pt.Conv(2, 3)]
)
def test_an_empty_batch_in_onnx(layer, tmp_path):
    net = started(pt.sequential((5, 2), layer))
    (y,) = check_onnx(net, tmp_path).run(None, examples(net.plan.model, 0))
    assert y.shape == (0, *net.plan.model.output_shape)
