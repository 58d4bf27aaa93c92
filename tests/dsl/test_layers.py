"""The shapes and the refusals of the layers beyond plain windows."""

import numpy as np
import pytest

import partition as pt

X, V = pt.Input((6, 4, 2)), pt.Input(5, name="v")
CODE = pt.Local(3, 3, strides=2, name="code")(X)


def nothing(weights, x, mask):
    return x[0]


def test_shapes_and_counts():
    outputs = {
        "conv": pt.Conv(3, (3, 2), padding="VALID")(X),
        "tied": pt.LocalTranspose(tied_to="code")(CODE),
        "odd": pt.LocalTranspose(1, 3, strides=2, output_grid=(5, 4), use_bias=False)(CODE),
        "joined": pt.Concat()([pt.Flatten()(X), V]),
        "deep": pt.Concat()(X, X, X),
    }
    model = pt.Model([X, V], outputs)
    assert list(model.output_shape.values()) == [(4, 3, 3), (6, 4, 2), (5, 4, 1), (53,), (6, 4, 6)]
    conv, code, tied, odd = 6 * 2 * 3 + 3, 6 * (9 * 2 * 3 + 3), 6 * 4 * 2, 6 * 9 * 3
    assert model.num_parameters == conv + code + tied + odd


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pt.Add()(X), "called on 1 value; call it on two or more"),
        (lambda: pt.Dense(1)(X, X), r"called on 2 values; call it on one \(pt.Concat"),
        (lambda: pt.Add()(X, CODE), r"'x' \(6, 4, 2\), 'code' \(3, 2, 3\); bring them to one"),
        (lambda: pt.Concat()(X, CODE), r"vectors of them with pt\.Flatten"),
        (
            lambda: pt.Add()(X, pt.Dense(3)(X)),
            r"\(3,\); bring them to one shape, such as with a Dense",
        ),
        (lambda: pt.Multiply()(X, pt.Dense(3)(X)), "the same number of features, or one"),
        (lambda: pt.Upsample(0), "factor is 0"),
        (lambda: pt.Upsample((2, 2, 2))(X), r"factor \(2, 2, 2\) is for 3 grid axes"),
        (lambda: pt.Upsample(2)(pt.Flatten()(X)), "it needs 1 to 3 grid axes"),
        (lambda: pt.Upsample(2, method="cubic"), "'cubic' is unknown"),
        (lambda: pt.ConvTranspose(1, 9, padding=0)(X), "its result has no sites; pad by more"),
        (lambda: pt.GroupNorm(3)(X), "num_groups is 3, which does not divide the 2 features"),
        (lambda: pt.GlobalPool("min"), "'min' is unknown"),
        (lambda: pt.Reshape((5, 9))(X), r"cannot take the shape \(5, 9\); give one of 48 values"),
        (lambda: pt.Add(name=3), "name is 3"),
        (lambda: pt.Dropout(1), "rate is 1; it must be at least 0, and less than 1"),
        (lambda: pt.Activation("softmax"), "not elementwise"),
        (lambda: pt.L2Pool(2, epsilon=-1), "epsilon is -1"),
        (lambda: pt.LocalTranspose(3), "give features and kernel_size, or tied_to="),
        (lambda: pt.LocalTranspose(tied_to="code", strides=2), "strides is 2, but a tied layer"),
        (lambda: pt.LocalTranspose(tied_to="c")(CODE), r"Local layers before it are \['code'\]"),
        (
            lambda: pt.LocalTranspose(tied_to="code")(pt.MaxPool(2)(CODE)),
            r"'code' gives \(3, 2, 3\)",
        ),
        (lambda: pt.LocalTranspose(1, 3, strides=2, output_grid=7)(CODE), "output_grid 5 to 6"),
        (lambda: pt.LocalTranspose(1, 1, padding=4)(CODE), "pad by less"),
        (lambda: pt.Custom(1, 3, "relu"), r"give function\(weights, x, mask\)"),
        (lambda: pt.Custom(1, np.eye(2), nothing, strides=2), "a matrix has no strides"),
        (lambda: pt.Custom(1, 3, nothing, weights=(2, 3)), "give a dict of shapes"),
        (lambda: pt.Custom(1, 3, nothing, weights={"../w": 2}), "letters, digits and underscores"),
        (lambda: pt.Custom(1, 3, nothing, weights={"w": (2, 0)}), r"weights\['w'\]\[1\] is 0"),
        (lambda: pt.Weight(2, per="edge"), "'edge' is unknown"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(ValueError, match=message):
        pt.Model(X, make())


@pytest.mark.parametrize(
    "layer",
    [
        pt.Local(1, 20_000),
        pt.MaxPool(20_001, padding="SAME"),
        pt.Conv(1, 3, kernel_dilation=10**12),
        pt.Local(1, 3, kernel_dilation=10**12, padding="CIRCULAR"),
        pt.AvgPool(2, strides=10**9, padding=10**9),
        pt.LocalTranspose(1, 3, kernel_dilation=10**12),
        pt.LocalContrastNorm(20_001),
        pt.Custom(1, 20_000, max),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_window_that_is_nearly_all_padding_is_refused(layer):
    with pytest.raises(ValueError, match=r"on a grid of only \(8, 8\); the limit there is"):
        pt.sequential((8, 8, 1), layer)
