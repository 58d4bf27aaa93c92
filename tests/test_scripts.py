"""The programs in scripts/ do what they say."""

import re
from pathlib import Path

import numpy as np
import pytest
from fresh import python, started

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


@pytest.fixture
def halves(tmp_path):
    """Images whose class is whether their upper half is bright."""
    y = np.arange(600) % 2
    x = np.random.default_rng(0).integers(50, size=(600, 28, 28), dtype=np.uint8)
    x[y == 1, :14] += 200
    np.savez(tmp_path / "set.npz", x_train=x[:500], y_train=y[:500], x_test=x[500:], y_test=y[500:])
    return tmp_path / "set.npz"


def test_the_training_script(tmp_path, halves):
    printed = python(tmp_path, ROOT / "scripts/train_fashion.py", halves, "run", "--epochs", "20")
    assert "test accuracy: 1.0" in printed


def test_the_comparison_script(tmp_path, halves):
    options = "--epochs=2", "--iterations=5", "--seeds=1", "--untuned"
    printed = python(
        tmp_path, ROOT / "scripts/papers/compare_strategies.py", halves, "all.png", *options
    )
    assert printed.count("ends at") == 5
    assert (tmp_path / "all.png").read_bytes().startswith(b"\x89PNG")


def test_runs_that_are_killed_end_as_unbroken_ones(tmp_path):
    printed = python(tmp_path, ROOT / "scripts/checks/kills.py", "--kills=4")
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


def test_the_wide_script(tmp_path):
    printed = python(tmp_path, ROOT / "scripts/train_wide.py", "--examples=30000")
    auc, zeros = re.search(r"AUC (\S+).*; (\S+)% are zero", printed, re.S).groups()
    assert float(auc) > 0.75 and float(zeros) > 90


def test_the_diffusion_script(tmp_path):
    assert "the error is" in python(tmp_path, ROOT / "scripts/train_diffusion.py", "heat.png")
    assert (tmp_path / "heat.png").read_bytes().startswith(b"\x89PNG")


def test_the_motion_script(tmp_path):
    assert "671 cells" in python(tmp_path, ROOT / "scripts/train_motion.py", "tuning.png")
    assert (tmp_path / "tuning.png").read_bytes().startswith(b"\x89PNG")


def test_the_simulation_script(tmp_path):
    printed = python(tmp_path, ROOT / "scripts/simulate_nequix.py", "parts.png", "--steps=8")
    assert "Every operation on sites is split" in printed and "288 atoms" in printed
    assert (tmp_path / "parts.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_on_a_private_ray_keeps_to_loopback(tmp_path):
    printed = python(tmp_path, ROOT / "scripts/checks/loopback.py")
    assert "0 calls name another; 0 files are left" in printed


def test_the_accelerators_benchmark_agrees_with_flax(tmp_path):
    printed = python(
        tmp_path, ROOT / "scripts/benchmarks/on_accelerator.py", "odd", "--precision=highest"
    )
    assert re.search(r"^odd .*% .*Flax", printed, re.M)


def test_the_accelerators_check_does_not_pass_without_one(tmp_path):
    with started(tmp_path, ROOT / "scripts/checks/accelerator.py") as (_, wait):
        status, _, err = wait()
    assert status == 2 and "finds no accelerator" in err
