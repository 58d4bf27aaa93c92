"""Against files and outputs of the real Keras, which scripts/checks/make_keras_files.py made."""

import json
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest
from cases import assert_close, network

import partition as pt

FOLDER = Path(__file__).parent / "keras"
with np.load(FOLDER / "expected.npz") as archive:
    ARRAYS = dict(archive)
NAMES = sorted({key.partition(".")[0] for key in ARRAYS})


def arrays(name, kind):
    found = [array for key, array in ARRAYS.items() if key.startswith(f"{name}.{kind}")]
    return [np.moveaxis(array, 1, -1) for array in found] if name.endswith("first") else found


def predict(model, weights, inputs, devices=3):
    names = [node.name for node in model.dataflow.inputs]
    y = network(pt.plan(model, devices, 2), weights).predict(dict(zip(names, inputs, strict=True)))
    return [y[name] for name in model.output_shape] if isinstance(y, dict) else [y]


def edited(tmp_path, name, change):
    """A copy of a file, after `change` has had its list of layers."""
    path = shutil.copy(FOLDER / f"{name}.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        description = json.loads(file.attrs["model_config"])
        change(description["config"]["layers"])
        file.attrs["model_config"] = json.dumps(description)
    return path


def face(last="f4", maps=2):
    return pt.sequential(
        (14, 13, 3),
        pt.Rescale(0.5, 0.1),
        pt.Conv(4, (3, 2), strides=(2, 1), activation="relu", name="c1"),
        pt.MaxPool(3, strides=2, padding="SAME"),
        pt.Local(maps, (2, 3), padding="VALID", activation="relu", name="l2"),
        pt.Dense(6, activation=lambda z: jax.nn.gelu(z, approximate=False), name="f3"),
        pt.Dense(4, name=last),
    )


def test_every_implementation_and_order_has_a_file():
    local = {f"local{d}d_{i}_{o}" for d in (1, 2) for i in (1, 2, 3) for o in ("first", "last")}
    assert local <= set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_an_import_gives_what_keras_did(name, caplog):
    y = predict(*pt.from_keras(FOLDER / f"{name}.h5"), arrays(name, "x"))
    assert ("gives logits" in caplog.text) == (name == "face")
    assert_close([jax.nn.softmax(y[0])] if name == "face" else y, arrays(name, "y"), 1e-5)


def test_the_same_of_keras_pads_the_low_end():
    (y,) = predict(*pt.from_keras(FOLDER / "ramp.h5"), [np.arange(1, 7)[None]], devices=4)
    assert y.ravel().tolist() == [3, 9, 15]


@pytest.mark.parametrize("file", ["face.h5", "face_weights.h5"])
def test_a_model_of_ones_own_takes_the_weights_by_name(file):
    (y,) = predict(*pt.from_keras(FOLDER / file, model=face()), arrays("face", "x"))
    assert_close([jax.nn.softmax(y)], arrays("face", "y"), 1e-5)


def test_an_old_file_without_an_input_layer(tmp_path):
    def change(layers):
        shape = layers.pop(0)["config"]["batch_input_shape"]
        layers[0]["config"]["batch_input_shape"] = shape

    assert pt.from_keras(edited(tmp_path, "volume", change))[0].output_shape == (4, 5, 3, 2)


@pytest.mark.parametrize(
    ("file", "model", "message"),
    [
        ("face_weights.h5", None, "holds weights and no model; pass model="),
        ("face_weights.h5", face("head"), "'head' is unknown.*'f4'"),
        ("face_weights.h5", face(maps=3), r"layer 'l2': its kernel has shape \(15, 24, 2\)"),
        ("conv_first.h5", face(), "channels_first"),
        ("expected.npz", None, "another of Keras's formats"),
        ("absent.h5", None, "does not exist"),
    ],
)
def test_the_wrong_file_or_model(file, model, message):
    with pytest.raises(ValueError, match=f"{file}.*{message}"):
        pt.from_keras(FOLDER / file, model=model)


@pytest.mark.parametrize(
    ("name", "layer", "options", "message"),
    [
        ("face", 2, {"groups": 2}, "layer 'c1': groups=2 cannot be imported"),
        ("face", 2, {"activation": "hard_sigmoid"}, "'hard_sigmoid' is unknown"),
        ("face", 2, {"activation": "softmax"}, "a softmax can only end a model"),
        ("face", 2, {"data_format": "channels_first"}, "mix two orders"),
        ("face", 0, {"batch_input_shape": [None, None, 13, 3]}, "a fixed input shape"),
        ("conv_first", 2, {"axis": [3]}, r"axis=\[3\] cannot be imported"),
        ("volume", 2, {"max_value": 5}, "max_value=5 cannot be imported"),
        ("branches", 5, {"padding": "same", "pool_size": [5]}, "padding='same' cannot be"),
    ],
)
def test_what_would_differ_is_refused(name, layer, options, message, tmp_path):
    path = edited(tmp_path, name, lambda layers: layers[layer]["config"].update(options))
    with pytest.raises(ValueError, match=message):
        pt.from_keras(path)


def test_unknown_and_shared_layers_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"a Lambda cannot be imported.*model="):
        pt.from_keras(edited(tmp_path, "face", lambda ls: ls[3].update(class_name="Lambda")))
    with pytest.raises(ValueError, match="is used 2 times"):
        pt.from_keras(edited(tmp_path, "branches", lambda ls: ls[1]["inbound_nodes"].append([])))


def test_damaged_files(tmp_path):
    whole = (FOLDER / "face.h5").read_bytes()
    for content in (b"", b"text", whole[: len(whole) // 2]):
        (tmp_path / "a.h5").write_bytes(content)
        with pytest.raises(ValueError, match=r"a\.h5 cannot be read as a Keras"):
            pt.from_keras(tmp_path / "a.h5")
    h5py.File(tmp_path / "data.h5", "w").close()
    with pytest.raises(ValueError, match="lists no layers"):
        pt.from_keras(tmp_path / "data.h5")
    zipfile.ZipFile(tmp_path / "a.keras", "w").close()
    with pytest.raises(ValueError, match=r"model\.save\('model\.keras'\)"):
        pt.from_keras(tmp_path / "a.keras")


@pytest.mark.parametrize(
    ("file", "shape", "layer", "message"),
    [
        ("ramp", (6, 1), pt.Local(1, 3, strides=2, use_bias=False), r"padding=\(\(1, 0\),\)"),
        ("branches", (12, 2), pt.BatchNorm(), "epsilon is 1e-05; give it Keras's, 0.001"),
        ("branches", (12, 2), pt.LayerNorm(epsilon=0.001), "only the axes that its scale has"),
    ],
)
def test_a_model_of_ones_own_must_compute_what_keras_did(file, shape, layer, message):
    names = pt.from_keras(path := FOLDER / f"{file}.h5")[0].layer_names
    name = next(name for name in names if name.startswith(("locally", "batch")))
    with pytest.raises(ValueError, match=message):
        pt.from_keras(path, model=pt.sequential(shape, replace(layer, name=name)))


def test_a_layer_that_always_trains_is_refused(tmp_path):
    path = edited(
        tmp_path, "branches", lambda ls: ls[2]["inbound_nodes"][0][0][3].update(training=True)
    )
    with pytest.raises(ValueError, match="called with training=True"):
        pt.from_keras(path)


@pytest.mark.parametrize("name", ["blocks", "blocks_keras3", "padded", "padded_keras3"])
def test_a_keras_archive_holds_what_the_h5_file_does(name):
    (model, weights), expected = (pt.from_keras(FOLDER / f"{name}.{x}") for x in ("keras", "h5"))
    assert model == expected[0]
    assert_close(weights, expected[1], 0)


def padded(mixing):
    dense = [pt.Dense(3, activation="tanh", name=f"d{9 - i}") for i in range(3)]
    return pt.sequential((5, 2), *mixing, *dense)


@pytest.mark.parametrize(
    ("file", "mixing"),
    [
        ("padded.h5", [pt.Local(2, 3, name="mix")]),
        ("padded.keras", [pt.Local(2, 3, name="mix")]),
        ("padded.h5", [pt.AvgPool(1, padding=1), pt.Local(2, 3, padding="VALID", name="mix")]),
        ("padded.weights.h5", [pt.AvgPool(1, padding=1), pt.Local(2, 3, padding="VALID")]),
        ("padded_keras3.weights.h5", [pt.Conv(2, 3, name="mix")]),
    ],
)
def test_a_model_of_ones_own_with_or_without_the_padding_layer(file, mixing):
    name = file.partition(".")[0]
    y = predict(*pt.from_keras(FOLDER / file, model=padded(mixing)), arrays(name, "x"), 1)
    assert_close(y, arrays(name, "y"), 1e-5)


def test_weights_without_names_are_not_guessed():
    x = pt.Input(10)
    branches = pt.Model(x, pt.Dense(3)(pt.Add()(pt.Dense(3)(x), pt.Dense(3)(x))))
    for model in (branches, pt.sequential(10, pt.Dense(3))):
        with pytest.raises(ValueError, match="the file has no names"):
            pt.from_keras(FOLDER / "padded.weights.h5", model=model)


def test_a_layer_does_not_get_the_weights_of_one_whose_name_begins_with_its_own():
    _, weights = pt.from_keras(
        FOLDER / "blocks.h5", model=pt.sequential(24, pt.Dense(24, name="fc"))
    )
    with h5py.File(FOLDER / "blocks.h5") as file:
        assert_close(weights["fc"]["kernel"], file["model_weights/fc/fc/kernel:0"][:], 0)


def test_convolutions_from_theano_are_refused(tmp_path):
    def from_theano(name):
        with h5py.File(path := shutil.copy(FOLDER / name, tmp_path), "r+") as file:
            file["model_weights"].attrs["backend"] = np.bytes_("theano")
        return pt.from_keras(path)

    with pytest.raises(ValueError, match=r"saved on Theano.*layer 'c1' would differ"):
        from_theano("face.h5")
    assert_close(from_theano("ramp.h5")[1], pt.from_keras(FOLDER / "ramp.h5")[1], 0)


@pytest.mark.parametrize("name", ["face", "blocks"])
def test_gelu_leaky_relu_and_reshaping_load_without_the_model(name, tmp_path):
    model, weights = pt.from_keras(FOLDER / f"{name}.h5")
    network(pt.plan(model, 1, 2), weights).save(tmp_path)
    y = (loaded := pt.load(tmp_path)).predict(*arrays(name, "x"))
    assert_close([jax.nn.softmax(y) if name == "face" else y], arrays(name, "y"), 1e-5)
    assert loaded.plan.model == model


def test_a_plan_that_has_only_the_name_of_gelu_opens_with_its_model(tmp_path):
    model = pt.from_keras(FOLDER / "face.h5")[0]
    pt.plan(model, 1, 2).save(path := tmp_path / "plan.json")
    saved = json.loads(path.read_text())
    saved["model"]["layers"][-2]["arguments"]["activation"] = {
        "function": "gelu(approximate=False)"
    }
    path.write_text(json.dumps(saved))
    assert pt.Plan.load(path, model).model == model


def test_a_relu_that_ends_at_six(tmp_path):
    path = edited(tmp_path, "volume", lambda layers: layers[2]["config"].update(max_value=6.0))
    assert pt.from_keras(path)[0].dataflow.layers[-1].layer.activation == "relu6"


@pytest.mark.parametrize("name", ["padded", "padded_keras3"])
def test_a_layer_that_a_subclass_keeps_as_an_attribute(name, tmp_path):
    with h5py.File(path := shutil.copy(FOLDER / f"{name}.weights.h5", tmp_path), "r+") as file:
        file.move("layers/dense_1", "encoder")
        file.move("layers/dense", "first")
        kernel = file["encoder/vars/0"][:]
    model = pt.sequential(3, pt.Dense(3, name="d8"))
    if name == "padded":
        with pytest.raises(ValueError, match="no nested or subclassed model"):
            pt.from_keras(path, model=model)
    else:
        assert_close(pt.from_keras(path, model=model)[1]["d8"]["kernel"], kernel, 0)


def test_an_activation_of_keras_name_and_jaxs_defaults_gets_a_warning(caplog):
    model = pt.sequential(24, pt.Dense(24, activation="leaky_relu", name="fc"))
    pt.from_keras(FOLDER / "blocks.h5", model=model)
    assert "negative_slope=0.2" in caplog.text
