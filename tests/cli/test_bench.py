import json
import math

import numpy as np
import pytest
from partition.models import digits, fashion

import partition as pt
from partition.benchmark import calibration, limits
from partition.hardware.machine import cores


@pytest.fixture(autouse=True)
def brief_limits(monkeypatch):
    monkeypatch.setattr(limits, "_TRIES", 2)
    monkeypatch.setattr(limits, "_SPIN", 1 << 24)
    monkeypatch.setattr(limits, "_STREAMED", 1 << 20)


def test_the_figures_follow_from_each_other(partition):
    line = "bench --data digits --devices 3 --seconds 0 --accuracy 0.8 --epochs 30 --json"
    status, out, _ = partition(line)
    found = json.loads(out)
    assert (status, found["model"], found["parameters"]) == (
        0,
        "digits",
        digits.model.num_parameters,
    )
    assert [row["devices"] for row in found["scaling"]] == [1, 2, 3]
    for row in found["scaling"]:
        rate = found["batch_size"] / row["step_seconds"]
        assert row["examples_per_second"] == pytest.approx(rate)
        assert row["flops_per_second"] == pytest.approx(rate * found["flops_per_example"])
        assert row["speed_up"] == pytest.approx(rate / found["scaling"][0]["examples_per_second"])
    run = found["training"]
    assert run["test_accuracy"] >= 0.8
    assert (run["epochs"] < 30, run["seconds_to_accuracy"]) == (True, run["seconds"])
    score = -math.log(1 - run["test_accuracy"]) * run["flops_per_second"]
    assert run["regulated_score"] == pytest.approx(score)


def test_the_table_of_a_users_model_that_misses_its_accuracy(partition, tmp_path):
    (tmp_path / "own.py").write_text(
        "import partition as pt\nmodel = pt.sequential((6, 1), pt.Local(2, 3), pt.Dense(2))"
    )
    x, y = np.zeros((8, 6, 1), np.float32), np.arange(8) % 2
    np.savez("data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    line = "bench own.py --devices 1 --seconds 0 --dtype bfloat16 --data data.npz --epochs 2"
    status, out, _ = partition(f"{line} --accuracy 0.9")
    assert status == 0
    assert "own.py: 74 parameters, batch size 128, bfloat16" in out
    assert "90.00% test accuracy: not reached. The best in 2 epochs was 50.00%" in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--seconds -1", "--seconds is -1.0"),
        ("--accuracy 90 --data digits", "--accuracy is 90.0; give a share"),
        ("--epochs 3", "give --data too"),
        ("--devices 0", "--devices"),
        ("digits --dtype half", "'half' is unknown"),
        ("--data odd.npz", "no zoo model reads examples of the shapes [(5, 3)]"),
        ("digits --data untested.npz", "has no test examples"),
    ],
)
def test_mistakes(partition, line, message):
    np.savez("odd.npz", x_train=np.zeros((4, 5, 3)), y_train=np.zeros(4, int))
    np.savez("untested.npz", x_train=np.zeros((4, 8, 8)), y_train=np.zeros(4, int))
    status, _, err = partition(f"bench {line}")
    assert (status, message in err) == (2, True), err


@pytest.fixture
def figures(monkeypatch, tmp_path):
    monkeypatch.setenv("PARTITION_CALIBRATION", str(tmp_path / "new" / "figures.txt"))
    return tmp_path / "new" / "figures.txt"


def test_calibration_finds_the_figures_of_a_simulated_machine(partition, monkeypatch, figures):
    machine = pt.Hardware(
        flops=2e10, memory_bandwidth=3e10, layer_latency=1e-4, devices_per_host=cores()
    )

    def predicted(model, devices, batch, hardware=None):
        return pt.plan(model, devices, batch, hardware=hardware).summary()["step_seconds"]

    def simulated(plan, _):
        return predicted(plan.model, plan.devices, plan.batch_size, machine), "simulated"

    monkeypatch.setattr(calibration, "time_steps", simulated)
    monkeypatch.setattr(calibration, "_link", lambda: machine.link_bandwidth)
    plan, other = pt.plan(fashion.model, 2, 128), predicted(fashion.model, 2, 128, "cpu,flops=1e9")
    status, out, _ = partition("calibrate")
    assert status == 0 and str(figures) in out
    assert predicted(fashion.model, 1, 128) == pytest.approx(
        predicted(fashion.model, 1, 128, machine), rel=0.1
    )
    assert pt.plan(fashion.model, 2, 128) == plan
    assert predicted(fashion.model, 2, 128, "cpu,flops=1e9") == other

    figures.write_text("cpu,flops=fast")
    status, _, error = partition("plan fashion")
    assert status == 2 and str(figures) in error and "flops=fast" in error
    assert partition("calibrate")[0] == partition("plan fashion")[0] == 0


@pytest.mark.slow
def test_this_machine_is_calibrated(monkeypatch):
    monkeypatch.setattr(calibration, "_STACKS", calibration._STACKS[-3:])
    assert calibration.calibrate(0).devices_per_host == cores()
