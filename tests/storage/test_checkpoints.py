import json
import shutil

import numpy as np
import pytest

import partition as pt
from partition.storage import Checkpoints, RunFolder, checkpoints

ARRAYS = {
    "w": np.random.default_rng(0).random((40, 30), np.float32),
    "count": np.array(7, np.int32),
    "none": np.empty((0, 3), np.float32),
}


def write(folder, step):
    lazy = {name: array.copy for name, array in ARRAYS.items()}
    Checkpoints(folder).write(step, 0, {"step": step}, {"a/b": lazy})


def test_the_newest_two_are_kept(tmp_path):
    for step in (8, 9, 10):
        write(tmp_path, step)
    assert {path.name for path in tmp_path.iterdir()} == {"step-9-epoch-0", "step-10-epoch-0"}
    newest = Checkpoints(tmp_path).newest()
    assert newest.record == {"step": 10}
    np.testing.assert_equal(dict(newest.group("a/b")), ARRAYS)


@pytest.mark.parametrize("name", ["lr[0.1]", "back\\slash", "é & {a} #?*%20"])
def test_any_folder_name_will_do(tmp_path, name):
    write(tmp_path / name, 1)
    np.testing.assert_equal(dict(Checkpoints(tmp_path / name).newest().group("a/b")), ARRAYS)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_write_that_outlives_its_run_comes_to_nothing(tmp_path):
    run = RunFolder(tmp_path, pt.plan(pt.sequential(1, pt.Dense(1)), 1, 1), False).__enter__()
    with pytest.raises(FileExistsError):
        run.checkpoints.write(1, 0, {}, {"a": {"w": lambda: run.__exit__() or ARRAYS["w"]}})
    assert not [*run.checkpoints.path.iterdir()]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [flip, lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-9])],
    ids=["flip", "remove", "cut"],
)
def test_damage_to_any_file_is_found(tmp_path, damage):
    write(whole := tmp_path / "whole", 1)
    write(whole, 2)
    steps = []
    for i, path in enumerate(p for p in whole.glob("step-2*/**/*") if p.is_file()):
        shutil.copytree(whole, copy := tmp_path / str(i))
        damage(copy / path.relative_to(whole))
        found = Checkpoints(copy).newest()
        np.testing.assert_equal(dict(found.group("a/b")), ARRAYS)
        steps.append(found.record["step"])
    assert set(steps) == {1}


def test_a_newer_format_is_refused_and_left_alone(tmp_path, monkeypatch):
    write(tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "_FORMAT", checkpoints.Format("checkpoint", 4))
        write(tmp_path, 2)
    with pytest.raises(ValueError, match="format version 4"):
        Checkpoints(tmp_path).newest()
    assert json.loads((tmp_path / "step-2-epoch-0/checkpoint.json").read_text())["version"] == 4
