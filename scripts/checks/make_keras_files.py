"""Makes the tests' Keras files with the real tf-keras: models, inputs and what Keras computes.

    python -m venv build/keras && build/keras/bin/pip install tensorflow-cpu tf-keras
    TF_ENABLE_ONEDNN_OPTS=1 build/keras/bin/python scripts/checks/make_keras_files.py

It needs nothing of partition. The weights are random, and so are the entries that Keras masks.
It adds the models that have no results yet, and leaves the others' files alone.
Without oneDNN, TensorFlow has no channels-first convolution on a CPU.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import keras as keras3
import numpy as np
import tf_keras as keras
from tf_keras import layers

FOLDER = Path(__file__).parents[2] / "tests/interop/keras"


def locally_connected() -> Iterator[tuple[str, Any]]:
    """Several channels and unequal sides, since otherwise Keras's orders coincide."""
    for implementation in (1, 2, 3):
        for order in ("last", "first"):
            common = {"implementation": implementation, "data_format": f"channels_{order}"}
            padding = "valid" if implementation == 1 else "same"
            line = [
                keras.Input((10, 2) if order == "last" else (2, 10)),
                layers.LocallyConnected1D(3, 3, 2, padding, activation="tanh", **common),
                layers.LocallyConnected1D(2, 2, use_bias=False, **common),
            ]
            plane = [
                keras.Input((6, 5, 2) if order == "last" else (2, 6, 5)),
                layers.LocallyConnected2D(3, (3, 2), (2, 1), padding, activation="tanh", **common),
                layers.LocallyConnected2D(2, (1, 3), **common),
                layers.Flatten(),
                layers.Dropout(0.5),
                layers.Dense(3),
            ]
            yield f"local1d_{implementation}_{order}", keras.Sequential(line)
            yield f"local2d_{implementation}_{order}", keras.Sequential(plane)


def others() -> Iterator[tuple[str, Any]]:
    face = [
        keras.Input((14, 13, 3)),
        layers.Rescaling(0.5, 0.1),
        layers.Conv2D(4, (3, 2), (2, 1), "same", activation="relu", name="c1"),
        layers.MaxPooling2D(3, 2, "same"),
        layers.LocallyConnected2D(2, (2, 3), activation="relu", name="l2"),
        layers.Flatten(),
        layers.Dense(6, activation="gelu", name="f3"),
        layers.Dense(4, activation="softmax", name="f4"),
    ]
    yield "face", keras.Sequential(face)

    first = {"data_format": "channels_first"}
    reordered = [
        keras.Input((2, 6, 5)),
        layers.Conv2D(3, (2, 3), **first),
        layers.BatchNormalization(axis=1),
        layers.Flatten(**first),
        layers.Dense(2),
    ]
    yield "conv_first", keras.Sequential(reordered)

    volume = [keras.Input((4, 5, 3, 2)), layers.Conv3D(2, (2, 3, 1), padding="same"), layers.ReLU()]
    yield "volume", keras.Sequential(volume)
    yield "branches", branches(keras)
    yield "branches_keras3", branches(keras3)


def branches(library: Any) -> Any:
    layers = library.layers
    snps, age = library.Input((12, 2), name="snps"), library.Input((3,), name="age")
    y = layers.Conv1D(2, 3, padding="causal", dilation_rate=2)(snps)
    y = layers.LeakyReLU(0.1)(layers.BatchNormalization(scale=False)(y))
    y = layers.AveragePooling1D(3)(layers.Add()([snps, y]))
    genes = layers.Dense(3, activation="softsign", name="genes")(y)
    y = layers.Concatenate()([layers.Flatten()(genes), age])
    y = layers.Dense(1, name="logit")(layers.BatchNormalization()(y))
    return library.Model([snps, age], [layers.Activation("sigmoid", name="risk")(y), genes])


def blocks(library: Any) -> Any:
    """Nested models, reshaping, padding and global pools, and names that hold one another."""
    layers, older = library.layers, library is keras
    mixing = layers.LocallyConnected2D if older else layers.Conv2D
    stem = [layers.ZeroPadding2D(((1, 1), (0, 1))), mixing(3, (3, 2), name="mix"), layers.ReLU()]
    x = library.Input((4, 3, 3))
    y = layers.BatchNormalization(center=False, name="norm")(layers.Conv2D(2, 1, name="mix")(x))
    pools = [layers.GlobalMaxPooling2D()(y), layers.GlobalAveragePooling2D(keepdims=True)(x)]
    inner = library.Model(x, pools, name="pools")

    x = library.Input((24,), name="flat")
    y = layers.Dense(24, activation="leaky_relu", name="fc")(x)
    y = library.Sequential(stem, name="stem")(layers.Reshape((4, -1, 2))(y))
    largest, mean = inner(y)
    parts = [largest, layers.Reshape((3,))(mean), layers.Flatten()(layers.Reshape((9, 4))(y))]
    y = layers.Dense(2, name="fc/proj" if older else "proj")(layers.Concatenate()(parts))
    return library.Model(x, y)


def padded(library: Any) -> Any:
    """A chain, for files of weights alone. `ZeroPadding` is how a local layer kept its grid."""
    layers = library.layers
    mixing = (
        partial(layers.LocallyConnected1D, implementation=3) if library is keras else layers.Conv1D
    )
    chain = [library.Input((5, 2)), layers.ZeroPadding1D(1), mixing(2, 3, name="mix")]
    dense = [layers.Dense(3, activation="tanh", name=f"d{9 - i}") for i in range(3)]
    return library.Sequential([*chain, layers.Flatten(), *dense])


def unet(library: Any) -> Any:
    """With both ways up, and a squeeze-and-excitation block."""
    layers, x = library.layers, library.Input((8, 4, 2))
    skip = layers.GroupNormalization(2, name="norm")(layers.Conv2D(4, 3, 1, "same", name="in")(x))
    y = layers.Conv2D(3, 3, 2, "same", activation="gelu", name="down")(skip)
    gate = layers.GlobalAveragePooling2D(name="squeeze")(y)
    gate = layers.Dense(3, activation="sigmoid", name="excite")(gate)
    y = layers.Multiply()([y, layers.Reshape((1, 1, 3))(gate)])
    up = layers.Conv2DTranspose(3, (3, 2), 2, "same", activation="tanh", name="up")(y)
    y = layers.Concatenate()([skip, up, layers.UpSampling2D(interpolation="bilinear")(y)])
    return library.Model(x, layers.Conv2D(2, 1, name="out")(y))


def growing(library: Any) -> Any:
    """Each output is one case of a layer that makes a grid finer, or of a group norm."""
    layers = library.layers
    inputs = line, plane, volume = [*map(library.Input, [(4, 4), (3, 2, 2), (2, 3, 2, 2)])]
    outputs = [
        layers.Conv1DTranspose(2, size, stride, padding, output_padding=extra)(line)
        for size, stride, extra in [(4, 3, None), (2, 3, None), (3, 2, 1), (4, 3, 1), (3, 2, 0)]
        for padding in ("same", "valid")
        if (size, padding) != (4, "valid")
    ]
    outputs += [
        layers.Conv3DTranspose(2, (2, 3, 1), (2, 1, 2), use_bias=False)(volume),
        layers.UpSampling1D(3)(line),
        layers.UpSampling2D((2, 3))(plane),
        layers.UpSampling2D((3, 4), interpolation="bilinear")(plane),
        layers.UpSampling3D((1, 2, 3))(volume),
        layers.GroupNormalization(-1, scale=False)(volume),
        layers.GroupNormalization(2, epsilon=0.1, center=False)(layers.Flatten()(plane)),
    ]
    return library.Model(inputs, outputs)


def repeated(library: Any) -> Any:
    """Broadcasting. The line has as many sites as features, so the wrong axis would fit too."""
    layers = library.layers
    inputs = line, plane, vector = [*map(library.Input, [(3, 3), (3, 2, 3), (3,)])]
    outputs = [
        layers.Multiply()([line, vector]),
        layers.Multiply()([layers.GlobalMaxPooling1D(keepdims=True)(line), line]),
        layers.Add()([vector, line]),
        layers.Multiply()([plane, vector, layers.Conv2D(1, 1)(plane)]),
        layers.Add()([plane, layers.GlobalAveragePooling2D(keepdims=True)(plane)]),
        layers.Multiply()([vector, layers.GlobalMaxPooling2D()(plane)]),
    ]
    return library.Model(inputs, outputs)


def growing_first(library: Any) -> Any:
    layers, first = library.layers, {"data_format": "channels_first"}
    y = layers.Conv2DTranspose(4, (2, 3), (1, 2), **first)(x := library.Input((2, 3, 2)))
    y = layers.UpSampling2D((2, 1), **first)(layers.GroupNormalization(2, axis=1)(y))
    mean = layers.GlobalAveragePooling2D(keepdims=True, **first)(y)
    return library.Model(x, layers.Multiply()([y, mean]))


def tuned(library: Any) -> Any:
    """A frozen nested model, a layer that trains, a frozen one, and a head."""
    layers, x = library.layers, library.Input((3,))
    base = [library.Input((3,)), layers.Dense(4, name="a"), layers.BatchNormalization(name="norm")]
    base = library.Sequential(base, name="base")
    base.trainable = False
    y = layers.Dense(3, trainable=False, name="c")(layers.Dense(4, name="b")(base(x)))
    return library.Model(x, layers.Dense(2, name="head")(y))


def models() -> Iterator[tuple[str, Any]]:
    yield from [*locally_connected(), *others()]
    for make in (blocks, padded):
        yield make.__name__, make(keras)
        yield f"{make.__name__}_keras3", make(keras3)
    for make in (unet, tuned):
        yield make.__name__, make(keras)
        yield f"{make.__name__}_keras3", make(keras3)
    yield "growing", growing(keras)
    yield "growing_first", growing_first(keras)
    yield "repeated_keras3", repeated(keras3)


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    expected = FOLDER / "expected.npz"
    arrays: dict[str, Any] = dict(np.load(expected)) if expected.exists() else {}
    for name, model in models():
        if f"{name}.x0" in arrays:
            continue
        for weight in model.weights:
            low = 0.5 if "variance" in weight.name else -0.5
            weight.assign(rng.uniform(low, low + 1, tuple(weight.shape)).astype(np.float32))
        inputs = [rng.standard_normal((2, *x.shape[1:]), np.float32) for x in model.inputs]
        outputs = model(inputs if len(inputs) > 1 else inputs[0], training=False)
        for kind, values in {"x": inputs, "y": keras3.tree.flatten(outputs)}.items():
            arrays |= {f"{name}.{kind}{i}": np.asarray(value) for i, value in enumerate(values)}
        model.save(FOLDER / f"{name}.h5")
        if name == "face":
            model.save_weights(FOLDER / "face_weights.h5")
        if name.startswith(("blocks", "padded", "unet_", "tuned_")):
            model.save(FOLDER / f"{name}.keras")
        if name.startswith(("padded", "unet_")):
            model.save_weights(FOLDER / f"{name}.weights.h5")

    ramp = layers.LocallyConnected1D(
        1, 3, 2, "same", use_bias=False, kernel_initializer="ones", implementation=3
    )
    if not (FOLDER / "ramp.h5").exists():
        keras.Sequential([keras.Input((6, 1)), ramp]).save(FOLDER / "ramp.h5")
    np.savez_compressed(expected, **arrays)


if __name__ == "__main__":
    main()
