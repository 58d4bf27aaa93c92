"""Against files and outputs of the real Keras, which scripts/checks/make_keras_files.py made."""

import json
import shutil
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest
from cases import assert_close, network, tiered

import partition as pt

FOLDER = Path(__file__).parent / "keras"
with np.load(FOLDER / "expected.npz") as archive:
    ARRAYS = dict(archive)
NAMES = sorted({key.partition(".")[0] for key in ARRAYS})
SLOW = {"growing", "growing_first", "unet", "tuned", "tuned_keras3"}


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


@pytest.mark.parametrize("name", tiered(NAMES, {*NAMES} - SLOW))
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
        ("unet", "up", {"dilation_rate": [2, 1]}, r"dilation_rate=\[2, 1\] cannot be"),
        ("unet", "norm", {"axis": 1}, "axis=1 cannot be"),
        ("unet", "up_sampling2d", {"interpolation": "bicubic"}, "'bicubic' cannot be"),
        ("unet", "reshape", {"target_shape": [1, 3, 1]}, "layer 'multiply.*differ in their rows"),
        ("growing_first", "global", {"keepdims": False}, "features of a channels-first grid"),
        ("volume", 2, {"max_value": 5}, "max_value=5 cannot be imported"),
        ("branches", 5, {"padding": "same", "pool_size": [5]}, "padding='same' cannot be"),
    ],
)
def test_what_would_differ_is_refused(name, layer, options, message, tmp_path):
    def change(layers):
        found = (x for i, x in enumerate(layers) if i == layer or is_called(x, layer))
        next(found)["config"].update(options)

    def is_called(entry, start):
        return entry["config"]["name"].startswith(str(start))

    path = edited(tmp_path, name, change)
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


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.keras")))
def test_a_keras_archive_holds_what_the_h5_file_does(name):
    (model, weights), expected = (pt.from_keras(FOLDER / f"{name}.{x}") for x in ("keras", "h5"))
    assert (model, model.frozen) == (expected[0], expected[0].frozen)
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


def dense(*layers, **options):
    return pt.sequential(24, pt.Dense(24, name="fc", **options), *layers)


@pytest.mark.parametrize(
    ("file", "model", "message"),
    [
        ("blocks.h5", dense(activation="leaky_relu"), r"give it partial.*negative_slope=0\.2\)"),
        ("blocks.h5", dense(activation=lambda z: jax.nn.leaky_relu(z)), "differs from Keras's"),
        ("blocks.h5", dense(pt.Activation("leaky_relu")), r"is JAX's.*negative_slope=0\.2\)"),
        ("face.h5", face().with_head("l2", pt.Dense(6, activation="gelu", name="f3")), "=False"),
        ("face.h5", face().with_head("l2", pt.Dense(6, activation="elu", name="f3")), "gelu"),
        ("face_weights.h5", face().with_head("c1", pt.Activation("gelu")), "approximate=False"),
        ("face_weights.h5", pt.sequential((4, 4, 4), pt.Local(2, 2)), r"=\(\(1, 0\), \(1, 0\)\)"),
    ],
)
def test_what_has_another_default_in_keras_is_refused(file, model, message):
    with pytest.raises(ValueError, match=message):
        pt.from_keras(FOLDER / file, model=model)


def test_jaxs_leaky_relu_is_taken_if_keras_had_its_slope(tmp_path):
    model = pt.sequential((12, 2), pt.Activation("leaky_relu"))
    with pytest.raises(ValueError, match=r"negative_slope=0\.1"):
        pt.from_keras(FOLDER / "branches.h5", model=model)
    path = edited(tmp_path, "branches", lambda layers: layers[3]["config"].update(alpha=0.01))
    assert pt.from_keras(path, model=model)[0] == model


def unet(norm=None, up=None):
    x, gelu = pt.Input((8, 4, 2)), partial(jax.nn.gelu, approximate=False)
    skip = replace(norm or pt.GroupNorm(2, epsilon=1e-3), name="norm")(pt.Conv(4, 3, name="in")(x))
    y = pt.Conv(3, 3, strides=2, activation=gelu, name="down")(skip)
    y = pt.Multiply()(y, pt.Dense(3, activation="sigmoid", name="excite")(pt.GlobalPool()(y)))
    up = replace(up or pt.ConvTranspose(3, (3, 2), strides=2, activation="tanh"), name="up")
    y = pt.Concat()(skip, up(y), pt.Upsample(2, method="linear")(y))
    return pt.Model(x, pt.Conv(2, 1, name="out")(y))


@pytest.mark.parametrize(
    "file", tiered(["unet.h5", "unet_keras3.keras", "unet_keras3.weights.h5"], ["unet.h5"])
)
def test_a_unet_of_ones_own(file):
    name = file.partition(".")[0]
    y = predict(*pt.from_keras(FOLDER / file, model=unet()), arrays(name, "x"), 1)
    assert_close(y, arrays(name, "y"), 1e-5)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"norm": pt.GroupNorm(4, epsilon=1e-3)}, "has 4 groups; give it Keras's, 2"),
        ({"up": pt.ConvTranspose(3, (3, 2), strides=2, padding=[(1, 2), 1])}, "padding='SAME'"),
        ({"up": pt.LocalTranspose(3, (3, 2), strides=2)}, "is a Conv2DTranspose in Keras"),
    ],
)
def test_a_unet_that_would_differ(changed, message):
    with pytest.raises(ValueError, match=message):
        pt.from_keras(FOLDER / "unet.h5", model=unet(**changed))


def test_a_file_of_weights_needs_the_epsilon_spelled_out():
    path = FOLDER / "unet_keras3.weights.h5"
    with pytest.raises(ValueError, match=r"layer 'norm'.*give epsilon=0\.001"):
        pt.from_keras(path, model=unet(pt.GroupNorm(2)))
    assert "norm" in pt.from_keras(path, model=unet(pt.GroupNorm(2, epsilon=1e-6)))[1]


def test_the_names_of_a_global_pool():
    nodes = pt.from_keras(FOLDER / "unet.h5")[0].dataflow.nodes
    assert nodes["squeeze/vector"].layer == pt.GlobalPool(name="squeeze/vector")
    assert (nodes["squeeze/pool"].shape, nodes["squeeze"].shape) == ((1, 1, 3), (3,))


def test_bilinear_resizing_from_an_old_keras_is_refused(tmp_path):
    with h5py.File(path := shutil.copy(FOLDER / "unet.h5", tmp_path), "r+") as file:
        file["model_weights"].attrs["keras_version"] = np.bytes_("2.2.4")
    with pytest.raises(ValueError, match=r"Keras 2\.2\.4, whose bilinear"):
        pt.from_keras(path)


FROZEN = "base/a", "base/norm", "c"


@pytest.mark.parametrize("file", ["tuned.h5", "tuned_keras3.h5", "tuned_keras3.keras"])
def test_frozen_layers_are_imported(file):
    assert pt.from_keras(FOLDER / file)[0].frozen == FROZEN
    own = pt.sequential(4, pt.Dense(4, name="b"), pt.Dense(3, name="c"))
    assert (pt.from_keras(FOLDER / file, model=own)[0].frozen, own.frozen) == (("c",), ())


def test_a_frozen_model_freezes_layers_that_do_not_say_so(tmp_path):
    def change(layers):
        next(x for x in layers if x["name"] == "pools")["config"]["trainable"] = False

    assert pt.from_keras(edited(tmp_path, "blocks", change))[0].frozen == (
        "pools/mix",
        "pools/norm",
    )


def test_a_new_head_is_not_frozen_whatever_its_name():
    model = pt.from_keras(FOLDER / "tuned.h5")[0]
    assert model.with_head("b", pt.Dense(5, name="c")).frozen == FROZEN[:2]
    with pytest.raises(ValueError, match=r"all layers are frozen.*'base/a'.*trainable"):
        pt.train(model.with_head("base/a", pt.Flatten()), (np.ones((2, 3)), [0, 1]), epochs=1)


def tune(model, weights, **options):
    data = np.sin(np.arange(24.0)).reshape(8, 3), np.arange(8) % 2
    after = pt.train(model, data, weights=weights, batch_size=4, **options).network.get_weights()
    same = jax.tree.map(np.array_equal, after, weights)
    return tuple(name for name in weights if all(same[name].values()))


def test_frozen_layers_do_not_train_and_are_saved(tmp_path):
    model, weights = pt.from_keras(FOLDER / "tuned.h5")
    assert tune(model, weights, epochs=1, out=tmp_path) == FROZEN
    assert pt.Plan.load(tmp_path / "plan.json").model.frozen == FROZEN
    assert pt.load(tmp_path, outputs="b").plan.model.frozen == FROZEN[:2]


@pytest.mark.slow
def test_trainable_overrides_what_is_frozen():
    unchanged = tune(*pt.from_keras(FOLDER / "tuned.h5"), epochs=1, trainable=["c", "head"])
    assert unchanged == ("base/a", "base/norm", "b")


@pytest.mark.slow
def test_a_run_in_which_all_layers_trained_says_how_to_resume(tmp_path):
    model, weights = pt.from_keras(FOLDER / "tuned.h5")
    tune(model.with_frozen([]), weights, epochs=1, out=tmp_path)
    with pytest.raises(ValueError, match=r"trainable.*\['base/a', 'base/norm', 'b', 'c', 'head'\]"):
        tune(model, weights, epochs=2, out=tmp_path, resume=True)
    assert tune(model, weights, epochs=2, out=tmp_path, resume=True, trainable=[*weights]) == ()
