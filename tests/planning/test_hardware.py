import numpy as np
import pytest

import partition as pt
from partition.hardware.presets import PRESETS

GRID = pt.sequential((96, 96, 2), *(pt.Local(2, 5, name=name) for name in "ab"), pt.Dense(1))


@pytest.mark.parametrize("name", ["cpu", "a100", "h100", "h200", "tpu-v4", "tpu-v5e", "tpu-v5p"])
def test_changed_presets_are_saved_with_the_plan(name, tmp_path):
    hardware = pt.Hardware(name, devices_per_host=3, link_bandwidth=1e9 / 3)
    plan = pt.plan(GRID, 4, 8, hardware=hardware)
    plan.save(tmp_path / "plan.json")
    loaded = pt.Plan.load(tmp_path / "plan.json")
    assert (loaded.hardware, loaded.summary()) == (hardware, plan.summary())
    assert loaded == plan != pt.plan(GRID, 4, 8, hardware=name)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("h10", "did you mean 'h100'"),
        ("h100,memroy=1", "did you mean 'memory'"),
        ("h100,memory=80GB", "has 'memory=80GB'; after the preset"),
        ("h100,flops=nan", "flops is nan"),
        ("h100,link_bandwidth=0", "link_bandwidth is 0"),
        ("h100,devices_per_host=1.5", "devices_per_host is 1.5"),
        (3, "hardware: 3 is unknown"),
    ],
)
def test_mistakes(given, message):
    with pytest.raises(ValueError, match=message):
        pt.plan(GRID, 2, 1, hardware=given)


def test_parts_that_talk_share_a_host():
    """Four tiles make a square, where their first numbers would make a row."""
    hosts = pt.plan(GRID, 64, 1, hardware="h100,devices_per_host=4").owners("a")[..., 0] // 4
    borders = sum(np.count_nonzero(np.diff(hosts, axis=axis)) for axis in (0, 1))
    assert borders == 2 * 3 * 96


@pytest.mark.parametrize(
    ("figure", "wait"),
    [
        ("flops=1e6", "arithmetic"),
        ("memory_bandwidth=1e4", "memory bandwidth"),
        ("link_bandwidth=1e2", "link bandwidth"),
        ("layer_latency=1", "the fixed costs of a step and its layers"),
        ("link_latency=1", "the latency of messages"),
    ],
)
def test_the_slowest_figure_is_named_as_the_limit(figure, wait):
    assert f"limited by {wait} (100%)" in str(pt.plan(GRID, 4, 8, hardware=f"h100,{figure}"))


def test_only_messages_between_hosts_wait_for_the_network():
    def halo(devices):
        hardware = pt.Hardware(
            "h100", devices_per_host=2, link_bandwidth=1e6, network_bandwidth=1e3
        )
        model = pt.sequential((40, 3), pt.Local(3, 3), pt.Local(1, 3), pt.Dense(1))
        return pt.plan(model, devices, 10, hardware=hardware).summary()["layers"][1]["seconds"]

    site = 3 * 10 * 4  # bytes; it goes forward, and its gradient comes back
    assert halo(2)["links"] == pytest.approx(2 * site / 1e6)
    assert 2 * site / 1e3 <= halo(4)["links"] <= 4 * site / 1e3


def test_a_saved_plan_keeps_its_figures_when_a_preset_changes(tmp_path, monkeypatch):
    plan = pt.plan(pt.sequential((8, 1), pt.Local(1, 3)), 2, 4, hardware="h100")
    plan.save(tmp_path / "plan.json")
    monkeypatch.setitem(PRESETS, "h100", PRESETS["a100"])
    assert pt.Plan.load(tmp_path / "plan.json").hardware.flops == 495e12


@pytest.mark.parametrize(("name", "tf32"), [("a100", 156e12), ("h100", 495e12)])
def test_a_gpu_multiplies_in_tf32_or_twice_as_fast_in_bfloat16(name, tf32):
    for dtype, peak in (("float32", tf32), ("bfloat16", 2 * tf32)):
        plan = pt.plan(pt.sequential(1000, pt.Dense(50)), 1, 8, hardware=name, dtype=dtype)
        flops = 2 * 2 * 1000 * 50 * 8  # forward, and the weights' gradient
        assert plan.summary()["layers"][0]["seconds"]["arithmetic"] * peak == pytest.approx(flops)
