"""The examples in the README, the manual, the docstrings and scripts/ all run."""

import doctest
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from cases import assert_close
from distributed import hosts

import partition as pt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


GRAPH_FILES = {
    "edges.csv": "\ufeffSource\tTarget\tN\r\nAVAL  \tNA\t3\r\nNA\t AVAL\t1\r\nNA\tRIM\t1\r\n",
    "grid.mtx": "%%MatrixMarket matrix coordinate pattern symmetric\n4 4 2\n2 1\n3 3\n",
    "mesh.graph": "% a path, and a node by itself\n5 3\n2\n1 3\n2 5\n\n3\n",
}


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
    shutil.copy(ROOT / "tests/interop/keras/face.h5", tmp_path)
    for name, text in GRAPH_FILES.items():
        (tmp_path / name).write_bytes(text.encode())
    printed = python(tmp_path, "-c", "\n".join(blocks(page, "python")))
    if page.name == "graphs.md":  # 64 weights a connection, and 8 a site
        counts = [int(n) for n in re.findall(r"Model of (\d+) parameters", printed)]
        assert counts == [3 * 64 + 3 * 8, 6 * 64 + 4 * 8, 6 * 64 + 5 * 8]
    assert all(shown in printed for shown in blocks(page, "text"))
    for line in "".join(blocks(page, "console")).splitlines():
        assert python(tmp_path, "-m", *shlex.split(line.removeprefix("$ ")))


@pytest.mark.parametrize(
    "module",
    [
        "partition.chips",
        "partition.dsl.edges",
        "partition.dsl.graph",
        "partition.planning.hardware",
        "partition.planning.planner",
    ],
)
def test_docstrings(module):
    failed, attempted = doctest.testmod(import_module(module))
    assert attempted and not failed


@pytest.fixture
def halves(tmp_path):
    """Images whose class is whether their upper half is bright."""
    y = np.arange(600) % 2
    x = np.random.default_rng(0).integers(50, size=(600, 28, 28), dtype=np.uint8)
    x[y == 1, :14] += 200
    np.savez(tmp_path / "set.npz", x_train=x[:500], y_train=y[:500], x_test=x[500:], y_test=y[500:])
    return tmp_path / "set.npz"


def test_the_training_script(tmp_path, halves):
    printed = python(tmp_path, ROOT / "scripts/train_fashion.py", halves, "run", "--epochs", "5")
    assert "test accuracy: 1.0" in printed


def test_the_comparison_script(tmp_path, halves):
    options = "--epochs=2", "--iterations=5", "--seeds=1", "--untuned"
    printed = python(tmp_path, ROOT / "scripts/compare_strategies.py", halves, "all.png", *options)
    assert printed.count("ends at") == 5
    assert (tmp_path / "all.png").read_bytes().startswith(b"\x89PNG")


def test_runs_that_are_killed_end_as_unbroken_ones(tmp_path):
    printed = python(tmp_path, ROOT / "scripts/check_kills.py", "--kills=4")
    assert "same devices: 2 kills" in printed and "other devices: 2 kills" in printed


def test_the_topographic_script(tmp_path, halves):
    printed = python(tmp_path, ROOT / "scripts/train_all_tnn.py", halves, "map.png", "--epochs=40")
    assert float(re.search(r"test accuracy 1.0, roughness (.*)", printed)[1]) < 0.5  # 1 at random
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


def test_the_autoencoder_script(tmp_path):
    options = "filters.png", "--patches", "2000", "--epochs", "4"
    printed = python(tmp_path, ROOT / "scripts/train_autoencoder.py", *options)
    first, last = map(int, re.search(r"loss (\d+) to (\d+)", printed).groups())
    assert last < 0.9 * first
    assert (tmp_path / "filters.png").read_bytes().startswith(b"\x89PNG")


def test_the_pathway_script(tmp_path):
    printed = python(tmp_path, ROOT / "scripts/train_pathways.py", "--people=6000", "--genes=100")
    assert "6 of the 6 planted genes lead" in printed


def test_a_run_on_a_private_ray_keeps_to_loopback(tmp_path):
    printed = python(tmp_path, ROOT / "scripts/check_loopback.py")
    assert "0 calls name another; 0 files are left" in printed


def test_the_accelerators_benchmark_agrees_with_flax(tmp_path):
    printed = python(tmp_path, ROOT / "scripts/benchmark_accelerator.py", "odd")
    assert len(re.findall(r"^odd .*% .*Flax", printed, re.M)) == 2


def test_the_accelerators_check_does_not_pass_without_one():
    command = [sys.executable, ROOT / "scripts/check_accelerator.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 2 and "finds no accelerator" in done.stderr


def test_the_reference_names_every_export():
    named = re.findall(r"^\| (.*?) \|", (ROOT / "docs/reference.md").read_text("utf-8"), re.M)
    assert sorted(re.findall(r"`(\w+)", " ".join(named))) == sorted(pt.__all__)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles]


def test_the_recipe_for_two_processes(tmp_path):
    (block,) = blocks(ROOT / "docs/recipes.md", "sh")
    plan, train = (["-m", *line.split()] for line in block.splitlines())
    python(tmp_path, *plan)
    metrics, deadline = tmp_path / "runs/two/metrics.jsonl", time.monotonic() + 300
    with subprocess.Popen([sys.executable, *train], cwd=tmp_path) as first:
        try:
            while not (metrics.exists() and metrics.read_text()):
                assert first.poll() is None and time.monotonic() < deadline
                time.sleep(0.02)
            assert len(hosts(first.pid, "Replica")) == 2
        finally:
            first.terminate()
            assert first.wait(200) == 143
    assert "test accuracy" in python(tmp_path, *train)
    unbroken = pt.train(pt.Plan.load(tmp_path / "two.json"), "digits", epochs=12).network
    assert_close(pt.load(metrics.parent).get_weights(), unbroken.get_weights())
