"""The examples in the README, the manual, the docstrings and scripts/ all run."""

import doctest
import os
import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def python(folder, *arguments):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_a_pages_examples_run_and_print_what_it_shows(page, tmp_path):
    printed = python(tmp_path, "-c", "\n".join(blocks(page, "python")))
    assert all(shown in printed for shown in blocks(page, "text"))
    for line in "".join(blocks(page, "console")).splitlines():
        assert python(tmp_path, "-m", *shlex.split(line.removeprefix("$ ")))


@pytest.mark.parametrize("module", ["partition.dsl.graph", "partition.planning.planner"])
def test_docstrings(module):
    failed, attempted = doctest.testmod(import_module(module))
    assert attempted and not failed


def test_the_training_script(tmp_path):
    y = np.arange(600) % 2
    x = np.random.default_rng(0).integers(50, size=(600, 28, 28), dtype=np.uint8)
    x[y == 1, :14] += 200
    np.savez(tmp_path / "set.npz", x_train=x[:500], y_train=y[:500], x_test=x[500:], y_test=y[500:])
    printed = python(tmp_path, ROOT / "scripts/train_fashion.py", "set.npz", "run", "--epochs", "5")
    assert "test accuracy: 1.0" in printed
