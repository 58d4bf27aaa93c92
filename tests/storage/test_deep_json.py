"""JSON that is nested too deeply for Python's parser, or for the code that walks it."""

import shutil
import zipfile
from pathlib import Path

import h5py
import pytest

import partition as pt
from partition.storage import read_run
from partition.storage.checkpoints import Checkpoint

RUN = Path(__file__).parent / "version_1" / "run"


@pytest.fixture(params=[101, 200_000])
def deep(request):
    return "[" * request.param + "]" * request.param + "\n"


def test_plans_networks_and_keras_files(deep, tmp_path):
    (tmp_path / "plan.json").write_text(deep)
    with zipfile.ZipFile(RUN / "network.npz") as whole:
        names = whole.namelist()
    with zipfile.ZipFile(tmp_path / "network.npz", "w") as archive:
        for name in names:
            archive.writestr(name, deep)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs["model_config"] = deep
    for read, name in (pt.Plan.load, "plan.json"), (pt.load, ""), (pt.from_keras, "a.h5"):
        with pytest.raises(ValueError, match=r"cannot be read as .*nested more than 100 deep"):
            read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "message"),
    [("summary.json", "nested more than 100 deep"), ("metrics.jsonl", "line 1: .* is not a JSON")],
)
def test_runs(name, message, deep, tmp_path):
    shutil.copy(RUN / "metrics.jsonl", tmp_path)
    (tmp_path / name).write_text(deep)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_run(tmp_path)


def test_a_checkpoint_counts_as_damaged(deep, tmp_path):
    (tmp_path / "checkpoint.json").write_text(deep)
    with pytest.raises(Exception, match=r"checkpoint\.json is not the file that was written"):
        Checkpoint(tmp_path)
