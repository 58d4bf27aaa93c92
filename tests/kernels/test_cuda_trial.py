"""A new shape's trial, with the stand-in as the card."""

import logging
import threading

import jax
import numpy as np
import pytest
import stand_in
from cases import assert_close, network, output_and_gradients, random_weights, tiered

import partition as pt
from partition.kernels import choice
from partition.kernels.cuda import trial
from partition.kernels.cuda.graphs import graphs_on
from partition.kernels.cuda.nvrtc import CompileError
from partition.kernels.cuda.tiles import BFLOAT16, FLOAT32, TF32, Workload, tiles

TASKS = [
    Workload("sums", 20, 100, 3, 5, 7, TF32, rectify=True),
    Workload("outer", 20, 100, 3, 5, 7, BFLOAT16),
    Workload("sums", 1, 1, 1, 1, 1, FLOAT32, transposed=True),
    Workload("sums", 9, 45, 4, 2, 6, TF32, shared_taps=5, transposed=True),
]


@pytest.fixture(autouse=True)
def no_earlier_trials():
    stand_in.driver()
    trial.tile_for.cache_clear()


def card(compile=stand_in.HostCard.compile, **options):
    kind = type("Card", (stand_in.HostCard,), {"compile": compile})
    return kind(device=jax.devices()[0], **options)


def one_feature_short(self, tile):
    return stand_in.HostCard.compile(self, tile._replace(features=tile.features - 1))


def refused(self, tile):
    raise CompileError("no such instruction")


@pytest.mark.parametrize("task", tiered(TASKS, TASKS[:2]))
def test_a_sound_kernel_passes_once(task, caplog):
    sound, bench = card(timed=False), stand_in.bench()
    before = bench.launches
    assert trial.tile_for(sound, task) == trial.tile_for(sound, task) == tiles(task)[0]
    assert (bench.launches - before, caplog.text) == (1, "")


@pytest.mark.parametrize(
    ("compile", "reason"),
    [
        (one_feature_short, "results differ from the portable kernel's"),
        (refused, "no such instruction"),
        (lambda *_: bytes(300), "cuModuleLoadData failed"),
    ],
)
def test_a_faulty_kernel_fails(compile, reason, caplog):
    assert trial.tile_for(card(compile), TASKS[1]) is None
    assert reason in caplog.text


def test_a_fault_that_ruins_the_context_is_raised():
    def crash(*_):
        raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS")

    with pytest.raises(jax.errors.JaxRuntimeError, match="use kernel='auto'"):
        trial.tile_for(card(crash), TASKS[0])


def test_a_card_with_no_room_for_timing_takes_the_rules_tile(monkeypatch):
    def full(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(trial._Problem, "seconds", full)
    assert trial.tile_for(card(), TASKS[0]) == tiles(TASKS[0])[0]


def test_the_portable_kernel_takes_over_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(choice, "find_card", lambda _: card(one_feature_short, timed=False))
    model, rng = pt.sequential((9, 2), pt.Local(3, 3, activation="relu")), np.random.default_rng(0)
    plan, weights = pt.plan(model, 1, 4), random_weights(rng, model)
    x, dy = (rng.standard_normal((4, 9, n), np.float32) for n in (2, 3))
    found, expected = (
        output_and_gradients(network(plan, weights, kernel=name), x, dy) for name in ("cuda", "xla")
    )
    assert_close(found, expected)
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 3


def test_the_quickest_tile_is_chosen_unless_processes_must_agree(monkeypatch):
    task = Workload("sums", 4, 8, 2, 20, 3, TF32)
    first, *_, last = tiles(task)
    monkeypatch.setattr(trial._Problem, "seconds", lambda _, card, tile: 1 + (tile != last))
    assert trial.tile_for(card(), task) == last
    assert trial.tile_for(card(timed=False), task) == first


@pytest.mark.optimised
@pytest.mark.parametrize("task", TASKS[:2])
def test_no_timed_call_is_optimised_away(task):
    before = stand_in.bench().launches
    assert trial._Problem.like(task).seconds(card(), tiles(task)[0]) > 0
    assert stand_in.bench().launches - before == (1 + trial._TURNS) * trial._CALLS


def test_the_graphs_kernels_have_a_trial_too(caplog):
    def mixed_up(self, kernel):
        return stand_in.HostCard.compile(self, kernel._replace(entry="graph_gather"))

    assert graphs_on(card()) and not caplog.text
    assert graphs_on(card(mixed_up)) is None
    assert "the layers on graphs" in caplog.text


def test_a_trial_has_a_deadline(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(trial, "SECONDS", 0.05)
    with pytest.raises(TimeoutError, match="use kernel='auto'"):
        trial.tile_for(card(lambda *given: released.wait(60) and refused(*given)), TASKS[0])
    released.set()
