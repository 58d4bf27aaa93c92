import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from fresh import started
from sklearn.datasets import load_digits

import partition as pt
from partition.kernels.cpu.backend import Native
from partition.kernels.portable.backend import Portable

pytestmark = pytest.mark.xdist_group("commands")  # so that the demo is trained once

COMMAND = [sys.executable, "-m", "partition"]
DOWNPOUR = ["--strategy", "downpour", "--replicas", "2", "--devices", "2"]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The demo's run, in a process of its own, which has to make its devices."""
    folder = tmp_path_factory.mktemp("demo")
    arguments = ["train", "digits", "--data", "digits", "--out", folder, *DOWNPOUR]
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "\x1b" not in done.stdout + done.stderr
    return folder


def test_the_demo_trains_then_evaluates_and_predicts_on_other_devices(demo, partition):
    summary = json.loads((demo / "summary.json").read_text())
    assert summary["test_accuracy"] >= 0.95
    assert (summary["steps"], summary["replicas"], summary["devices"]) == (900, 2, 2)

    _, out, _ = partition(f"evaluate {demo} --data digits --devices 3 --json")
    assert json.loads(out) == {"test_accuracy": summary["test_accuracy"], "examples": 360}

    digits = load_digits()
    np.save("x.npy", digits.images[::5])
    assert partition(f"predict {demo} --data x.npy --out y.npy --devices 5")[0] == 0
    assert (np.load("y.npy").argmax(1) == digits.target[::5]).mean() == summary["test_accuracy"]

    status, _, err = partition(f"train digits --data digits --out {demo}")
    assert (status, "holds a finished run" in err) == (2, True)
    np.save("x.npy", digits.data)
    status, _, err = partition(f"predict {demo} --data x.npy --out z.npy")
    assert (status, "x.npy: 'x' has shape (1797, 64)" in err) == (2, True)


def test_plans_are_printed_saved_and_read(partition):
    from partition.models.fashion import model

    plan = pt.plan(model, 7, 50)
    _, out, _ = partition("plan fashion --devices 7 --batch-size 50 --json --save p.json")
    assert json.loads(out) == plan.summary()
    assert partition("plan p.json --no-advice") == (0, f"{plan}\n", "")
    assert partition("plan p.json --devices 2 --no-advice")[1] == f"{pt.plan(model, 2, 50)}\n"


def test_a_saved_plan_keeps_its_pins_unless_its_devices_change(partition):
    model = pt.sequential((8, 8, 1), pt.Local(1, 3, name="a"), pt.Dense(1))
    pins = {"a": np.arange(64).reshape(8, 8) % 2}
    pt.plan(model, 2, 4, owners=pins).save("p.json")
    assert partition("plan p.json --hardware h100 --batch-size 8 --save q.json")[::2] == (0, "")
    assert pt.Plan.load("q.json") == pt.plan(model, 2, 8, hardware="h100", owners=pins)
    assert "without any pins" in partition("plan p.json --devices 3")[2]


def test_a_users_file_with_its_own_function(partition, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import partition as pt\n"
        "net = pt.sequential((8, 8, 1), pt.Local(1, 3, activation=lambda z: z / 9), pt.Dense(10))\n"
    )
    assert (
        partition("train mine.py:net --data digits --out run --epochs 1 --optimizer adam")[0] == 0
    )
    assert "--model" in partition("evaluate run --data digits")[2]
    assert partition("evaluate run --data digits --model mine.py:net")[1].startswith(
        "test accuracy"
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan fashon", "did you mean 'fashion'"),
        ("plan nowhere.py", "nowhere.py does not exist"),
        ("plan nowhere.json", "nowhere.json does not exist"),
        ("plan shape.py", "shape.py, line 2: layer 'local_0': the window spans 9"),
        ("plan typo.py", "typo.py, line 1: NameError"),
        ("plan fine.py:other", "'other' is unknown; use one of 'model'"),
        ("plan fine.py:model --save ./fine.py", "--save and MODEL are both fine.py"),
        ("plan digits --save run --html run", "--html and --save are both run"),
        ("plan digits --model fine.py", "--model is for a saved plan"),
        ("plan digits --save fine.py", "--save fine.py would overwrite a file that is no .json"),
        ("plan digits --html fine.py", "--html fine.py would overwrite a file that is no .html"),
        ("predict run --data x.npy --out fine.py", "would overwrite a file that is no .npy"),
        ("predict run --data x.npy --out y.csv", "end it in .npy"),
        ("predict run --data x.npy --out ./x.npy", "--out and --data are both x.npy"),
        ("train digits --data fine.py --out run", "of no kind that is read; give an .npz, .h5"),
        ("train digits --data digits --out gs://b/run", "gs://b/run is a URL"),
        ("plan gs://b/model.py", "gs://b/model.py is a URL"),
        ("plan digits --html s3://b/a.html", "s3://b/a.html is a URL"),
        ("predict run --data gs://b/x.npy --out y.npy", "gs://b/x.npy is a URL"),
        ("plan digits --devices 0", "devices is 0"),
        ("train digits --data nowhere --out run", "'nowhere' does not exist"),
        ("train fashion --data digits --out run", "has shape (1437, 8, 8), but the model takes"),
        ("train digits --data digits --out fine.py", "fine.py is a file"),
        ("train digits --data digits --out run --strategy async", "'async' is unknown"),
        (
            "train digits --data digits --out run --n-push 2",
            "--n-push is an option of --strategy d",
        ),
        ("train digits --data digits --out run --no-overlap", "--no-overlap is an option of"),
        ("train digits --data digits --out run --strategy sandblaster --optimizer sgd", "takes no"),
        ("train digits --data digits --out run --outer-momentum 0", "of --strategy diloco"),
        ("train digits --data digits --out run --strategy diloco --outer-momentum 1", "below 1"),
        ("report nowhere", "nowhere is no folder"),
        ("report .", ". holds no metrics.jsonl"),
        ("train digits --data digits --out run --optimizer adan", "did you mean 'adam'"),
        ("train digits --data digits --out run --learning-rate 0", "learning rate is 0.0"),
        ("train digits --data digits --out run --devices 5000", "the limit is 256"),
        ("predict run --data set.npz --out y.csv", "end it in .npy"),
        ("evaluate nowhere --data digits", "nowhere does not exist"),
        ("predict run --data nowhere.npy --out y.npy", "nowhere.npy does not exist"),
    ],
)
def test_a_mistake_gives_one_message(partition, tmp_path, line, message):
    start = "import partition as pt\nmodel = pt.sequential((4, 1), "
    (tmp_path / "fine.py").write_text(start + "pt.Dense(2))")
    (tmp_path / "shape.py").write_text(start + "pt.Local(1, 9, padding='VALID'))")
    (tmp_path / "typo.py").write_text("modle")
    np.save("x.npy", np.zeros((1, 4)))
    status, out, err = partition(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("strategy", "number"),
    [(DOWNPOUR, signal.SIGINT), (["--devices", "2"], signal.SIGINT), (DOWNPOUR, signal.SIGTERM)],
)
@pytest.mark.slow
def test_a_signal_ends_the_run_with_a_checkpoint(tmp_path, partition, strategy, number):
    arguments = ["train", "digits", "--data", "digits", "--out", tmp_path, "--epochs", "99999"]
    arguments += ["--resume", "--checkpoint-every", "9999999"]
    with started(tmp_path, "-m", "partition", *arguments, *strategy) as (process, wait):
        deadline = time.monotonic() + 300
        while not (tmp_path / "network.npz").exists():
            assert process.is_alive() and time.monotonic() < deadline
            time.sleep(0.1)
        assert "in use by a run" in partition(" ".join(map(str, arguments)))[2]
        os.kill(process.pid, number)
        status, _, err = wait(60)
    assert status == 128 + number
    assert "Traceback" not in err
    assert err.splitlines()[-1].startswith("interrupted after")
    assert not (tmp_path / "summary.json").exists()
    assert pt.load(tmp_path).predict(np.zeros((1, 8, 8))).shape == (1, 10)

    ended, step = re.search(r"after (\d+) of .* from step ([\d,]+)", err).groups()
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == [
        f"step-{step.replace(',', '')}-epoch-{ended}"
    ]
    epochs = int(ended) + 1
    status, _, err = partition(f"train digits --data digits --out . --epochs {epochs} --resume")
    assert (status, err.count("examples/s")) == (0, 1)
    assert json.loads((tmp_path / "summary.json").read_text())["steps"] == 45 * epochs


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--all-reduce ring", {"strategy": "sync", "all_reduce": "ring"}),
        ("--strategy sandblaster --history 3", {"strategy": "sandblaster", "history": 3}),
        (
            "--strategy diloco --inner-steps 5 --quorum 1 --outer-learning-rate 0.5 "
            "--outer-momentum 0.8",
            {"strategy": "diloco", "inner_steps": 5, "quorum": 1},
        ),
        (
            "--strategy downpour --n-fetch 2 --n-push 3 --local-learning-rate 0.01 "
            "--warmup-steps 4 --max-staleness 5 --no-overlap",
            {"n_fetch": 2, "n_push": 3, "local_learning_rate": 0.01, "warmup_steps": 4}
            | {"max_staleness": 5, "overlap": False},
        ),
    ],
)
def test_every_option_of_a_strategy_has_a_flag(partition, tmp_path, flags, options):
    assert partition(f"train digits --data digits --out a --epochs 1 --replicas 2 {flags}")[0] == 0
    assert json.loads((tmp_path / "a/summary.json").read_text()).items() >= options.items()


def test_a_report_of_a_run_and_its_page(demo, partition, tmp_path):
    status, out, _ = partition(f"report {demo} --html report.html")
    assert (status, "downpour 2×2" in out, "mean staleness" in out) == (0, True, True)
    assert (tmp_path / "report.html").read_text("utf-8").count("<svg") == 4
    assert "is no .html file" in partition(f"report {demo} --html {demo}/metrics.jsonl")[2]


def test_ctrl_c_while_jax_is_imported():
    script = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)

class Dropped:  # Python ignores an exception here, as it does in JAX's collector callback
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

sys.addaudithook(lambda event, args: event == "import" and args[0] == "jaxlib" and Dropped())
import partition.__main__
"""
    command = [sys.executable, "-c", script, "evaluate", "nowhere", "--data", "digits"]
    done = subprocess.run(command, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (130, b"")


def test_planning_imports_no_jax_and_the_exports_start_no_backend():
    script = """
import sys, partition as pt, partition.cli
from partition.models.fashion import model
str(pt.plan(model, 4, 8))
assert "jax" not in sys.modules
[getattr(pt, name) for name in pt.__all__]
pt.use_cpu_devices(3)
import jax
assert len(jax.devices()) == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_a_binary_model_trains_with_a_named_loss_and_is_evaluated(partition, tmp_path):
    (tmp_path / "m.py").write_text("import partition as pt\nmodel = pt.sequential(2, pt.Dense(1))")
    x = np.random.default_rng(0).choice([-1, 1], (64, 2))
    np.savez("set.npz", x_train=x, y_train=x[:, 0] > 0)
    options = "--loss binary_cross_entropy --optimizer sgd --learning-rate 2"
    assert partition(f"train m.py --data set.npz --out run {options}")[0] == 0
    assert json.loads(partition("evaluate run --data set.npz --json")[1])["train_accuracy"] == 1


def test_one_hot_labels_do_not_pass_for_binary_ones(demo, partition):
    np.savez("hot.npz", x_test=np.zeros((10, 8, 8)), y_test=np.eye(10))
    out = partition(f"evaluate {demo} --data hot.npz --json")[1]
    assert json.loads(out)["test_accuracy"] == 0.1  # equal images get one of the ten classes


@pytest.mark.parametrize("flag", ["", "--optimizer adagrad"])
def test_a_zoo_model_brings_its_loss_and_its_optimiser(partition, monkeypatch, flag):
    from partition.models import le_autoencoder

    monkeypatch.setattr(le_autoencoder, "model", le_autoencoder.build(5, 1, window=2, pool=1))
    np.savez("set.npz", x_train=np.random.default_rng(0).integers(256, size=(8, 5, 5, 3)))
    assert partition(f"train le_autoencoder --data set.npz --out run --epochs 1 {flag}")[0] == 0
    start = pt.Network(pt.plan(le_autoencoder.model, 1, 1), rngs=nnx.Rngs(0))
    before, after = (net.get_weights()["filters_1"]["kernel"] for net in (start, pt.load("run")))
    # Adagrad's first step is as large as its rate.
    assert np.abs(after - before).max() == pytest.approx(
        le_autoencoder.training["learning_rate"], 0.01
    )


def test_a_plan_for_other_hardware_with_its_advice_and_its_page(partition, tmp_path):
    line = "plan fashion --devices 4 --hardware tpu-v5e,devices_per_host=2"
    status, out, _ = partition(f"{line} --html plan.html")
    assert (status, "of 16.0 GB, which fits" in out, "data parallel" in out) == (0, True, True)
    assert "4 devices in 2 hosts (tpu-v5e,devices_per_host=2)" in (
        tmp_path / "plan.html"
    ).read_text("utf-8")
    assert len(json.loads(partition(f"{line} --json --advice")[1])["advice"]["options"]) == 3


def test_verify_fails_if_any_check_does(partition, monkeypatch):
    status, out, _ = partition("verify digits --devices 3")
    assert (status, [line.split()[1] for line in out.splitlines()]) == (0, ["ok"] * 4)
    monkeypatch.setattr("partition.verification.findings.sent_bytes", lambda *_: 0)
    status, out, _ = partition("verify digits --devices 3")
    assert (status, out.split()[:2]) == (1, ["bytes", "FAILED"])


def test_version_and_models(partition):
    status, out, _ = partition("--version")
    assert status == 0
    assert re.fullmatch(r"partition \d\S+\nJAX 0\.\S+\ndevices: cpu.*\nkernel: native-\w+\n", out)
    status, out, _ = partition("models")
    rows = {line.split()[0]: line.split()[1:3] for line in out.splitlines()}
    assert (status, len(rows), rows["genome"]) == (0, 14, ["2000000×4", "34,826,541"])


def test_help_is_whole_and_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "partition", "-h"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded and not loaded & {"numpy", "scipy", "jax", "h5py"}
    assert "..." not in done.stdout.split("Commands:")[1]


def test_a_plan_prints_where_only_ascii_can():
    command = [sys.executable, "-m", "partition", "plan", "digits"]
    printed = subprocess.check_output(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, timeout=120
    )
    assert b"49,930 parameters" in printed


def test_a_link_is_written_through_and_a_pipe_is_left_alone(partition, tmp_path):
    (tmp_path / "real.json").write_text("old")
    (tmp_path / "link.json").symlink_to("real.json")
    os.mkfifo("pipe.json")
    assert partition("plan digits --devices 2 --save link.json")[0] == 0
    assert (tmp_path / "link.json").is_symlink() and pt.Plan.load("real.json").devices == 2
    assert "pipe.json is a pipe or a device" in partition("plan digits --save pipe.json")[2]
    assert (tmp_path / "pipe.json").is_fifo()


def test_a_link_does_not_lead_into_a_finished_run(demo, partition, tmp_path):
    (tmp_path / "link.json").symlink_to(f"{demo}/plan.json")
    assert "holds a finished run" in partition("plan digits --save link.json")[2]


def test_what_else_a_models_file_does(partition, tmp_path):
    model = "import partition as pt\nmodel = pt.sequential((8, 8, 1), pt.Dense(10))\n"
    (tmp_path / "m.py").write_text(model + "weights = {}\nprint('hello')")
    _, out, err = partition("plan m.py --json")
    assert (json.loads(out)["parameters"], err) == (650, "hello\n")
    assert "and not its weights" in partition("train m.py --data digits --out run --epochs 1")[2]


def test_predict_names_an_example_with_a_nan(demo, partition, tmp_path):
    np.save("x.npy", np.where(np.arange(9)[:, None, None] == 7, np.nan, np.zeros((8, 8))))
    assert "nan in example 7" in partition(f"predict {demo} --data x.npy --out y.npy")[2]
    assert not (tmp_path / "y.npy").exists()


@pytest.mark.parametrize("form", ["numbers", "one-hot", "several"])
def test_train_and_evaluate_give_one_accuracy_for_a_binary_loss(partition, tmp_path, form):
    (tmp_path / "m.py").write_text("import partition as pt\nmodel = pt.sequential(2, pt.Dense(5))")
    rng = np.random.default_rng(0)
    x, numbers, several = rng.normal(size=(200, 2)), rng.integers(5, size=200), rng.random((200, 5))
    y = {"numbers": numbers, "one-hot": np.eye(5)[numbers], "several": several < 0.3}[form]
    np.savez("set.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    assert partition("train m.py --data set.npz --out run --loss binary_cross_entropy")[0] == 0
    logits = pt.load("run").predict(x)
    right = (logits > 0) == y if form == "several" else logits.argmax(1) == numbers
    for told in (
        Path("run/summary.json").read_text(),
        partition("evaluate run --data set.npz --json")[1],
    ):
        assert json.loads(told)["test_accuracy"] == pytest.approx(right.mean())


def test_verify_does_not_pass_one_device_against_itself(partition, monkeypatch):
    right = Portable.forward
    monkeypatch.setattr(Portable, "forward", lambda *a, **k: 1.1 * right(*a, **k))
    assert re.search(r"outputs +FAILED", partition("verify digits --batch-size 7")[1])


@pytest.mark.slow
def test_a_run_goes_on_when_the_reader_of_its_output_has_gone(tmp_path):
    command = [*COMMAND, "train", "digits", "--data", "digits", "--out", tmp_path, "--epochs", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.close()
        process.wait(300)
    assert json.loads((tmp_path / "summary.json").read_text())["epochs"] == 2


def test_a_ctrl_c_on_the_way_out_prints_no_traceback():
    script = """
import atexit, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
atexit.register(signal.raise_signal, signal.SIGINT)
import partition.__main__
"""
    done = subprocess.run([sys.executable, "-c", script, "-h"], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, b"")


@pytest.mark.slow
def test_a_kernel_is_chosen_by_its_flag(partition, demo, monkeypatch):
    line = "train digits --data digits --out run --epochs 1 --strategy downpour --kernel xla"
    np.save("x.npy", np.zeros((1, 8, 8)))
    monkeypatch.setattr(Native, "forward", lambda *_, **__: pytest.fail("it is native"))
    assert "on the xla kernel" in partition(f"{line} --batch-size 500")[1]
    assert partition(f"predict {demo} --data x.npy --out y.npy --kernel xla")[0] == 0
    for command in ("verify digits", "bench digits --seconds 0 --devices 1"):
        assert "kernel: 'xl' is unknown" in partition(f"{command} --kernel xl")[2]
