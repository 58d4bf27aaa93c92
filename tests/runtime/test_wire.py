"""What processes send each other."""

import json
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import partition as pt
from partition.errors import MissingError
from partition.planning.making import choose_plan, saved_choices
from partition.runtime.mesh.wire import decode, encode


def sent(value):
    return decode(bytearray(encode(value) + b"\0\0"))


def test_plain_data_keeps_its_values_and_types():
    value = {("a", 1): [None, True, 1, 1.0, 2**70, "é\n", (), {}], 2: [np.float32(0.1), -np.inf]}
    assert repr(sent(value)) == repr(value)
    arrays = [np.arange(6).reshape(2, 3).T, np.ones((0, 2)), np.array(True), np.array(["ab"])]
    arrays += [np.array([1.5, np.nan], jnp.bfloat16), np.arange(3, dtype=np.uint8)]
    for found, expected in zip(sent(arrays), arrays, strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes()


def test_errors_keep_their_class_text_and_notes():
    (error := MissingError("gone")).add_note("there")
    found, ended = sent((error, SystemExit(3)))
    assert (type(found), str(found), found.__notes__) == (MissingError, "gone", ["there"])
    assert (type(ended), ended.code) == (SystemExit, 3)


def test_the_choices_of_a_saved_plan(tmp_path):
    model = pt.sequential((8, 2), pt.Local(2, 3, name="a"), pt.Local(2, 3, name="b"), pt.Dense(2))
    owners = dict.fromkeys("ab", np.arange(8) % 2)
    (plan := pt.plan(model, 2, 4, hardware="h100", owners=owners)).save(tmp_path / "plan.json")
    saved = sent(saved_choices(model, tmp_path))
    assert saved[1]["a"].parts is saved[1]["b"].parts
    assert choose_plan(model, 2, 4, "h100", saved=saved) == plan


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_no_message_runs_code(tmp_path):
    for value in Touches(tmp_path / "a"), np.array([print]):
        with pytest.raises(TypeError, match="cannot be sent to other processes"):
            encode(value)
    objects = {"dtype": "O", "shape": [1], "scalar": False}
    forged = [json.dumps(x).encode() for x in (["1", ["eval", 0]], [objects])]
    for message in pickle.dumps(Touches(tmp_path / "a")), *forged:
        with pytest.raises((ValueError, KeyError)):
            decode(bytearray(message + b"\n" + bytes(8)))
    assert not (tmp_path / "a").exists()
