"""Two real processes under jax.distributed, with gloo. Each has a folder that the other lacks."""

import json
import os
import pickle
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from as_jit import graph, graph_step, normal, train_traced
from batched_graphs import data_for, ring, train_on_graphs
from cases import assert_close, network, output_and_gradients
from distributed import FACTORED, MODEL, VALIDATED, X, train

import partition as pt

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("processes")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("two"), Path(__file__).with_name("in_each_process.py")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    with ExitStack() as stack:
        started = []
        for rank in "01":
            (folder / rank).mkdir()
            log = stack.enter_context((folder / f"log.{rank}").open("w"))
            process = subprocess.Popen(
                [sys.executable, script, rank, address],
                cwd=folder / rank,
                env=os.environ | {"PYTHONPATH": str(script.parents[1])},
                stderr=log,
            )
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        for rank, process in enumerate(started):
            assert process.wait(600) == 0, (folder / f"log.{rank}").read_text()
    return folder


@pytest.fixture(scope="module")
def outcomes(folder):
    first, second = (pickle.loads((folder / f"outcomes.{rank}").read_bytes()) for rank in "01")
    return {name: (first[name], second[name]) for name in first}


@pytest.fixture(scope="module")
def alone():
    return train(devices=1)


@pytest.mark.parametrize("devices", [2, 4])
def test_a_model_split_over_two_processes_has_the_one_device_gradients(outcomes, devices):
    net = network(pt.plan(MODEL, 1, 8))
    net.eval()
    expected = output_and_gradients(net, X[:8], X[:8, 0, :4, 0])
    for found in outcomes["gradients"]:
        *results, share = found[devices]
        assert_close(tuple(results), expected, 1e-5)
        assert share == 0.5


def test_ordinary_code_is_split_over_two_processes(outcomes):
    expected = normal(200, 4)
    for seed in range(3):
        expected = graph_step(expected, *graph(200, seed=seed))
    for found in outcomes["split"]:
        assert_close(found, np.asarray(expected), 1e-5)
    assert all("the indices differ" in error for error in outcomes["split_with_other_indices"])
    for found in outcomes["traced"]:
        assert_close(found, train_traced(1, pt.Sync(2)), 1e-5)


def test_a_graph_for_each_example(outcomes):
    net = train_on_graphs(1, pt.Sync(), norm=True, batch_size=4).network
    for found in outcomes["on_graphs"]:
        assert_close(found, net.predict(data_for([ring(300), ring(5)])), 1e-3)


def test_its_saved_network_loads_in_one_process(folder):
    saved = pt.load(folder / "0/saved").get_weights()
    assert_close(saved, network(pt.plan(MODEL, 1, 8)).get_weights(), 1e-6)


def test_it_trains_as_one_device_does(outcomes, alone):
    for run in outcomes["one_replica"]:
        assert_close(run["weights"], alone.network.get_weights())
        assert run["summary"]["test_accuracy"] == alone.summary["test_accuracy"]


def test_its_checkpoint_goes_on_in_one_process(folder):
    longer = train(devices=1, epochs=4, out=folder / "0/one", resume=True)
    assert_close(longer.network.get_weights(), train(devices=1, epochs=4).network.get_weights())
    assert [line.get("first") for line in longer.history] == [1, 1, 1, None]


def test_replicas_in_two_processes_read_only_their_own_rows(outcomes):
    expected = train(devices=1, strategy=pt.Sync(2))
    for run in outcomes["two_replicas"]:
        assert_close(run["weights"], expected.network.get_weights())
        assert run["summary"]["test_accuracy"] == expected.summary["test_accuracy"]
        assert run["sizes"] == [1] + ([16] * 6 + [11]) * 3  # 11 rows do not divide


def test_only_the_first_process_writes_and_prints(folder):
    assert not [*(folder / "1").iterdir()]
    assert "epoch 1/3" in (folder / "log.0").read_text()
    assert "epoch" not in (folder / "log.1").read_text()


def test_a_signal_to_one_halts_both_at_one_checkpoint(outcomes, folder):
    assert outcomes["signalled"] == ("SystemExit: 143",) * 2
    assert outcomes["resumed"][0]["kept"] == ["step-13-epoch-1", "step-18-epoch-1"]
    for run in outcomes["resumed"]:
        assert_close(run["weights"], outcomes["one_replica"][0]["weights"], 0)
    lines = (folder / "0/broken/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [13, 26, 39]


def test_one_process_may_stop_the_run(outcomes):
    assert outcomes["stopped_by_one"] == (1, 1)


@pytest.mark.parametrize(
    ("trial", "message"),
    [
        ("bad_callback", "ZeroDivisionError: division by zero"),
        ("bad_data", "ZeroDivisionError: division by zero"),
        ("bad_test_data", "ZeroDivisionError: division by zero"),
        ("random_data", "'x' differs between processes that read the same examples"),
        ("leaving", "SystemExit: 3"),
        ("signalled_last", "SystemExit: 143"),
        ("signalled_without_a_folder", "SystemExit: 143"),
        ("full_disk", "a checkpoint could not be written in"),
        ("occupied", "holds a finished run"),
        ("asynchronous", "under jax.distributed only pt.Sync runs"),
        ("uneven", "make replicas × devices a multiple of 2"),
    ],
)
def test_an_error_in_one_process_is_raised_in_both(outcomes, trial, message):
    assert all(message in error for error in outcomes[trial]), outcomes[trial]


def test_a_fault_in_one_callback_loses_no_step(folder):
    assert np.isfinite(pt.load(folder / "0/callback").predict(X)).all()
    assert (folder / "0/callback/checkpoints/step-13-epoch-0").is_dir()


def test_a_process_talks_only_to_the_shards_of_its_parts(outcomes):
    for calls, parts in zip(outcomes["shards_called"], [(0, 1), (2, 3)], strict=True):
        assert calls == {(method, part) for method in ("fetch", "push") for part in parts}


def test_an_optimiser_that_needs_whole_weights_spans_processes(outcomes):
    expected = train(devices=1, epochs=2, optimizer=FACTORED).network.get_weights()
    for run in outcomes["public_state"]:
        assert_close(run["weights"]["logits"], expected["logits"])


def test_both_validate_and_stop_as_one_process_does(outcomes):
    expected = train(devices=1, **VALIDATED)
    for found in outcomes["validated"]:
        assert_close(found["weights"], expected.network.get_weights(), 1e-5)
        for key in ("epochs", "best_epoch", "validation_loss", "validation_auc"):
            assert found["summary"][key] == pytest.approx(expected.summary[key], 1e-3)
    assert all("have different validation data" in x for x in outcomes["validated_by_one"])
