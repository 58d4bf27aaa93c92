"""A run's folder on file systems that lack something, and when it is taken away."""

import errno
import fcntl
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import partition as pt
from partition.storage import RunFolder, read_run

MODEL, DATA = pt.sequential(2, pt.Dense(2)), (np.eye(2), np.arange(2))


def train(out, **options):
    return pt.train(MODEL, DATA, out=out, **{"epochs": 2} | options)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_run_whose_folder_was_deleted_leaves_its_successor_alone(tmp_path, epochs):
    folder, taken = tmp_path / "run", []

    def on_epoch(run):
        shutil.rmtree(folder)
        taken.append(RunFolder(folder, pt.plan(MODEL, 1, 1), False).__enter__())
        taken[0].begin([])
        taken.append(contents(folder))

    with pytest.raises(FileExistsError, match="was removed, moved or replaced while this run"):
        train(folder, epochs=epochs, on_epoch=on_epoch)
    assert contents(folder) == taken[1]
    taken[0].__exit__()


def test_a_file_system_without_locks(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    train(tmp_path, epochs=1)
    assert train(tmp_path, resume=True).epoch == 2
    assert "has no locks (Function not implemented)" in caplog.text


def test_a_mount_that_cannot_rename_folders_is_refused_before_a_step(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "rename", failing(errno.EMFILE))
    with pytest.raises(ValueError, match=r"cannot rename folders.*--rename-dir-limit"):
        train(tmp_path, loss=lambda *_: pytest.fail("a step was taken"))
    assert not contents(tmp_path)


@pytest.mark.parametrize("url", ["gs://bucket/a.npz", Path("s3://bucket/a.npz"), "https://a.npz"])
def test_a_url_is_refused_wherever_a_path_is_taken(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan, net = pt.plan(MODEL, 1, 1), train(None, epochs=1).network
    readers = pt.load, pt.Plan.load, pt.from_keras, pt.read_graph, lambda x: read_run(Path(x))
    uses = [lambda x: pt.train(MODEL, x, epochs=1), lambda x: train(None, test_data=x)]
    for call in (train, net.save, plan.save, plan.save_html, *readers, *uses):
        with pytest.raises(ValueError, match=r"^\w+://\S*a\.npz is a URL.*mount its bucket"):
            call(url)
    assert not contents(tmp_path)
