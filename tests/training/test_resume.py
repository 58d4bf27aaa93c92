"""A run that is broken off and resumed, against one that is not."""

import gc
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import optax
import pytest
from cases import assert_close

import partition as pt
from partition.storage import Checkpoints, checkpoints
from partition.training.checkpoint import saving
from partition.training.driver import interrupts

PLAIN = [pt.Conv(3, 3, name="conv"), pt.Local(2, 3, activation="tanh", name="../a"), pt.Dense(3)]
MODEL = pt.sequential((7, 2), *PLAIN[:2], pt.BatchNorm(momentum=0.5), pt.Dropout(0.2), PLAIN[2])
SMOOTH = pt.sequential((7, 2), *PLAIN)
X = np.random.default_rng(0).standard_normal((44, 7, 2), np.float32)
Y = np.random.default_rng(1).integers(3, size=44)
ADAM = optax.adam(optax.linear_schedule(0.02, 0.001, 18), eps=1e-3)
ALONE = pt.Downpour(1, overlap=False)


class Data:
    """Calls `act` at one of the reads after the first, which is a check."""

    def __init__(self, read=None, act=None):
        self.read, self.act, self.reads = read, act, []

    def __len__(self):
        return len(X)

    def __getitem__(self, indices):
        self.reads.append(indices)
        if len(self.reads) - 1 == self.read:
            self.act()
        return {"x": X[indices], "y": Y[indices]}


def train(out, data=(X, Y), model=MODEL, **options):
    usual = {"epochs": 3, "batch_size": 8, "optimizer": ADAM, "resume": out is not None}
    return pt.train(model, data, out=out, **usual | options)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def names(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same(run, whole, tolerance=0):
    assert_close(run.network.get_weights(), whole.network.get_weights(), tolerance)
    for key in ("epoch", "step", "loss"):
        assert_close(*([line[key] for line in x.history] for x in (run, whole)), tolerance)


@pytest.fixture(scope="module")
def whole():
    return train(None)


@pytest.fixture(scope="module")
def two_epochs(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("run"), epochs=2)
    return folder


@pytest.fixture
def folder(two_epochs, tmp_path):
    return Path(shutil.copytree(two_epochs, tmp_path / "rün 1"))


@pytest.mark.parametrize(
    ("before", "after", "tolerance"),
    [
        ({}, {}, 0),
        ({"devices": 3}, {"devices": 2, "strategy": pt.Sync(2), "batch_size": 4}, 1e-4),
        ({"devices": 3, "strategy": ALONE}, {"devices": 2, "strategy": ALONE}, 1e-4),
        pytest.param({"strategy": ALONE}, {"devices": 4}, 1e-4, marks=pytest.mark.slow),
        pytest.param({"devices": 2}, {"strategy": ALONE}, 1e-4, marks=pytest.mark.slow),
    ],
)
def test_sigterm_in_mid_epoch_loses_nothing(whole, tmp_path, before, after, tolerance):
    first, second = Data(8, terminate), Data()
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path, first, **before)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    run = train(tmp_path, second, **after)
    assert_same(run, whole, tolerance)
    assert len(second.reads) - 1 <= 18 - 7
    assert [*map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())] == run.history
    assert pt.Plan.load(tmp_path / "plan.json").devices == after.get("devices", 1)


def test_downpour_uses_every_example_once_across_a_break(tmp_path):
    first, second = Data(25, terminate), Data()
    with pytest.raises(SystemExit):
        train(tmp_path, first, strategy=pt.Downpour(3, n_push=2), batch_size=1, epochs=1)
    train(tmp_path, second, strategy=pt.Downpour(2), batch_size=3, epochs=1)
    assert sorted(np.concatenate(first.reads[1:] + second.reads[1:])) == [*range(len(X))]
    assert len(second.reads) > 1


@pytest.mark.parametrize("devices", [1, 3])
def test_sandblaster_keeps_its_history_and_gives_up_an_iteration(tmp_path, devices):
    options = {"model": SMOOTH, "optimizer": None, "epochs": 8, "batch_size": 11}
    options["strategy"] = pt.Sandblaster(1, history=3)
    with pytest.raises(SystemExit):
        train(tmp_path, Data(22, terminate), devices=2, **options)
    assert_same(train(tmp_path, devices=devices, **options), train(None, **options), 1e-3)


def test_a_run_that_has_converged_stays_so(tmp_path):
    options = {"model": pt.sequential((7, 2), pt.Dense(1)), "loss": "squared_error", "epochs": 99}
    options |= {"optimizer": None, "strategy": pt.Sandblaster(1)}
    first, before = train(tmp_path, **options), contents(tmp_path)
    assert train(tmp_path, **options).summary == first.summary
    assert contents(tmp_path) == before


@pytest.mark.parametrize("strategy", [pt.Sync(), ALONE], ids=["sync", "downpour"])
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(0.1),
        optax.adam(0.01, mu_dtype="bfloat16"),
        optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.MultiSteps(optax.sgd(0.1), 4)),
        optax.adafactor(0.01, min_dim_size_to_factor=2),
    ],
    ids=["none", "bfloat16", "key", "shapes"],
)
def test_any_optimisers_state_comes_back(tmp_path, optimizer, strategy):
    options = {"model": SMOOTH, "optimizer": optimizer, "strategy": strategy, "devices": 2}
    train(tmp_path, epochs=1, **options)
    assert_same(train(tmp_path, epochs=2, **options), train(None, epochs=2, **options))


def test_other_settings_of_the_optimiser_are_said(tmp_path, capsys):
    def said(epochs, optimizer):
        train(tmp_path, model=SMOOTH, epochs=epochs, optimizer=optimizer)
        return [line for line in capsys.readouterr().err.splitlines() if "optimiser" in line]

    said(1, optax.sgd(0.02, 0.9))
    assert said(2, optax.sgd(0.02, 0.9)) == []
    assert "it now has 0.005, and had 0.02" in said(3, optax.sgd(0.005, 0.9))[0]
    assert "settings have changed" in said(4, optax.sgd(0.005, 0.9, nesterov=True))[0]


@pytest.mark.parametrize("strategy", [pt.Sync(), pytest.param(ALONE, marks=pytest.mark.slow)])
def test_a_rate_in_the_state_comes_from_the_new_call(strategy, tmp_path, capsys):
    def weights(epochs, rate):
        options = {"model": SMOOTH, "epochs": epochs, "strategy": strategy}
        optimizer = optax.inject_hyperparams(optax.sgd)(rate, 0.9)
        return train(tmp_path, optimizer=optimizer, **options).network.get_weights()

    before = weights(1, 0.02)
    assert_close(weights(2, 0.0), before, 0)
    assert "had 0.02" in capsys.readouterr().err


def test_a_finished_run_is_returned_as_it_is_or_extended(folder, whole):
    before = contents(folder)
    assert train(folder, epochs=2).summary == json.loads(before[folder / "summary.json"])
    assert contents(folder) == before
    assert_same(train(folder), whole)
    assert names(folder) == ["step-12-epoch-2", "step-18-epoch-3"]


def test_what_was_logged_after_the_end_is_kept(folder):
    ended = train(folder, epochs=2)
    ended.log(auc=0.5)
    assert [line.get("auc") for line in train(folder).history] == [None, 0.5, None]
    with pytest.raises(FileExistsError, match="has gone on since"):
        ended.log(auc=0.6)


def test_a_run_that_was_killed_before_its_summary_gets_one(folder):
    summary = json.loads((folder / "summary.json").read_text())
    (folder / "summary.json").unlink()
    with pytest.raises(FileExistsError, match=r"an unfinished run.*resume=True"):
        train(folder, resume=False)
    assert train(folder, epochs=2).summary == summary


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again(folder, whole):
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(FileExistsError, match="has no checkpoint to resume from"):
        train(folder)
    (folder / "summary.json").unlink()
    with pytest.raises(FileExistsError, match="of other work"):  # its checkpoints were removed
        train(folder)
    (folder / "checkpoints").mkdir()
    with pytest.raises(ValueError, match="another model"):
        train(folder, model=SMOOTH)
    assert_same(train(folder), whole)


def test_changed_settings_are_said_and_a_lost_network_comes_back(folder, capsys, monkeypatch):
    (folder / "network.npz").unlink()
    monkeypatch.chdir(folder)
    run = train(".", epochs=2, batch_size=4)
    assert "batch_size is now 4, and was 8" in capsys.readouterr().err
    assert_close(pt.load(folder).get_weights(), run.network.get_weights(), 0)
    assert train(".", on_epoch=lambda run: os.chdir("..")).epoch == 3


def test_other_work_is_not_taken_for_a_run(whole, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("another program's")
    with pytest.raises(FileExistsError, match=r"metrics\.jsonl of other work"):
        train(tmp_path)
    whole.network.save(tmp_path)
    with pytest.raises(FileExistsError, match=r"network\.npz of other work"):
        train(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": SMOOTH}, "was saved for another model: it has BatchNorm|batch_norm"),
        ({"loss": lambda net, batch: 0.0}, "one value for each example"),
        ({"seed": 1}, "seed is 1, but it was 0"),
        ({"data": (X[1:], Y[1:])}, "training examples is 43, but it was 44"),
        ({"trainable": "conv"}, r"trainable is \['conv'\]"),
        ({"optimizer": optax.adagrad(0.1)}, "saved with another optimiser"),
        ({"optimizer": None, "strategy": pt.Sandblaster(1)}, "the method is 'L-BFGS'"),
    ],
)
def test_another_run_is_refused_and_nothing_changes(folder, options, message):
    before = contents(folder)
    with pytest.raises(ValueError, match=message):
        train(folder, **options)
    assert contents(folder) == before


@pytest.mark.parametrize("options", [{"resume": True}, {"checkpoint_every": 5}])
def test_checkpoints_need_a_folder(options):
    with pytest.raises(ValueError, match="needs the run's folder"):
        train(None, **options)


def test_two_runs_cannot_share_a_folder(tmp_path):
    def on_epoch(run):
        for resume in (True, False):
            with pytest.raises(FileExistsError, match="in use by a run that is still going"):
                train(tmp_path, resume=resume)

    assert train(tmp_path, epochs=1, on_epoch=on_epoch).epoch == 1


@pytest.mark.parametrize("signalled", [False, True])
def test_an_error_in_on_epoch_loses_no_step(whole, tmp_path, signalled):
    def on_epoch(run):
        if run.epoch == 2:
            run.network.set_weights({"conv": {"bias": np.zeros(3)}})
            if signalled:  # which may have ended a worker of the user's
                terminate()
            raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        train(tmp_path, on_epoch=on_epoch)
    data, called = Data(), []
    assert_same(train(tmp_path, data, on_epoch=lambda run: called.append(run.epoch)), whole)
    assert (called, len(data.reads) - 1) == ([2, 3], 6)


@pytest.mark.parametrize(
    ("options", "period", "steps"),
    [({}, 600, [6, 12]), ({"checkpoint_every": 5}, 0, [5, 10, 12]), ({}, 0, [*range(1, 13)])],
)
def test_when_checkpoints_are_taken(tmp_path, monkeypatch, options, period, steps):
    monkeypatch.setattr(checkpoints, "_KEPT", 99)
    monkeypatch.setattr(saving, "PERIOD_SECONDS", period)
    train(tmp_path, epochs=2, **options)
    assert sorted(int(name.split("-")[1]) for name in names(tmp_path)) == steps


def test_training_goes_on_while_a_checkpoint_is_written(whole, tmp_path, monkeypatch):
    went_on, write = threading.Event(), Checkpoints.write

    def slow(*arguments):
        assert went_on.wait(60)
        write(*arguments)

    monkeypatch.setattr(Checkpoints, "write", slow)
    train(tmp_path, Data(11, went_on.set), epochs=2)
    shutil.rmtree(tmp_path / "checkpoints/step-12-epoch-2")
    assert_same(train(tmp_path), whole)  # so the arrays were those of step 6


def test_without_room_for_a_copy_arrays_are_written_a_few_at_a_time(whole, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "has_room_for_a_copy", lambda size: False)
    monkeypatch.setattr(checkpoints, "_BUNDLE_BYTES", 400)
    train(tmp_path, epochs=2)
    assert len([*tmp_path.glob("checkpoints/step-12-epoch-2/arrays-*")]) > 2
    assert_same(train(tmp_path), whole)


def test_a_second_ctrl_c_or_a_step_that_never_ends_does_not_wait(tmp_path, monkeypatch):
    def twice():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the second did not raise")

    def stuck():
        terminate()
        threading.Event().wait(60)
        pytest.fail("the deadline did not raise")

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path, Data(4, twice))
    finally:
        signal.signal(signal.SIGINT, previous)
    monkeypatch.setattr(interrupts, "STEP_SECONDS", 0.2)
    with pytest.raises(SystemExit):
        train(tmp_path, Data(4, stuck))


def test_the_deadline_after_a_signal_does_not_cut_a_save_short(tmp_path, monkeypatch):
    write = Checkpoints.write

    def slow(*arguments):
        terminate()
        time.sleep(2)
        write(*arguments)

    monkeypatch.setattr(interrupts, "STEP_SECONDS", 1)
    monkeypatch.setattr(saving, "has_room_for_a_copy", lambda size: False)
    monkeypatch.setattr(Checkpoints, "write", slow)
    with pytest.raises(SystemExit):
        train(tmp_path)
    assert names(tmp_path) == ["step-6-epoch-1"]


def test_a_forked_worker_can_still_be_terminated():
    script = """
import multiprocessing, time
from partition.training.driver.interrupts import Interrupts

with Interrupts(wanted=True) as interrupts:
    interrupts.deferring = True
    forking = multiprocessing.get_context("fork")
    ready = forking.Event()
    worker = forking.Process(target=lambda: (ready.set(), time.sleep(30)))
    worker.start()
    ready.wait(30)
    worker.terminate()
    worker.join(60)
    assert worker.exitcode == -15
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_the_result_keeps_neither_the_data_nor_the_trainer(tmp_path):
    data = Data()
    run, kept = train(tmp_path, data, model=SMOOTH, epochs=1), weakref.ref(data)
    del data
    gc.collect()
    assert (kept(), run.epoch) == (None, 1)


def test_a_damaged_newest_checkpoint_is_named_and_passed_over(folder, whole, caplog):
    for path in folder.glob("checkpoints/step-12*/arrays-0/**/d/*"):
        path.write_bytes(path.read_bytes()[:100])
    assert_same(train(folder), whole)
    assert "step-12-epoch-2 is damaged" in caplog.text
    assert "goes on from step-6-epoch-1" in caplog.text


def test_if_every_checkpoint_is_damaged_the_run_does_not_start_again(folder):
    for record in folder.glob("checkpoints/*/checkpoint.json"):
        record.write_text("")
    before = contents(folder)
    with pytest.raises(ValueError, match=r"every checkpoint in .* is damaged"):
        train(folder)
    assert contents(folder) == before


@contextmanager
def no_file_larger_than(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(("every", "what"), [(None, "the network"), (1, "a checkpoint")])
def test_a_full_disk_is_explained_and_leaves_the_last_checkpoint(
    tmp_path, monkeypatch, every, what
):
    model = pt.sequential((7, 2), pt.Dense(2000), pt.Dense(3))
    train(tmp_path, model=model, epochs=1)
    reason = "No space left on device" if every else "File too large"
    message = rf"^{what} could not be written in .*\({reason}\); .*step-6-epoch-1 is whole"
    with monkeypatch.context() as patch, no_file_larger_than(50_000):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
        with pytest.raises(RuntimeError, match=message):
            train(tmp_path, model=model, checkpoint_every=every)
    assert not [*tmp_path.rglob(".*")]
    assert_same(train(tmp_path, model=model), train(None, model=model))


@pytest.mark.slow
def test_a_quota_that_is_met_within_orbax_is_explained_too(tmp_path):
    script = """
import resource, sys, partition.cli
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
sys.argv[1:] = "train digits --data digits --out . --checkpoint-every 1".split()
partition.cli.main()
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, [*tmp_path.iterdir()]) == (1, [])
    assert "(File too large); there is no checkpoint yet, so make room" in done.stderr
    assert "site-packages/orbax" not in done.stderr


def test_a_run_outside_the_main_thread(whole, tmp_path):
    runs = []
    thread = threading.Thread(target=lambda: runs.append(train(tmp_path, epochs=2)))
    thread.start()
    thread.join(120)
    assert [line["loss"] for line in runs[0].history] == [x["loss"] for x in whole.history[:2]]
    assert names(tmp_path) == ["step-12-epoch-2", "step-6-epoch-1"]
    assert_same(train(tmp_path), whole)
