"""Every check passes on a sound plan, and fails when what it checks is broken."""

from collections import defaultdict

import jax
import pytest
from partition.models import all_tnn, fashion

import partition as pt
from partition.planning.cost import totals as costs
from partition.runtime.communication import moves as exchange
from partition.runtime.mesh import absent
from partition.verification import checks, findings


def verdicts(plan):
    return {check.name: check.passed for check in checks(plan)}


def chain(sites):
    """Each test has its own size, so that no broken program is found in the compiler's cache."""
    return pt.plan(pt.sequential((sites, 8), *[pt.Local(8, 5)] * 2, pt.Dense(1)), 2, 64)


SOUND = {"bytes": True, "memory": True, "outputs": True, "gradients": True}


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("model", "devices"), [(fashion.model, 1), (all_tnn.build(50, (16, 25), 10), 3)]
)
def test_sound_plans(model, devices):
    plan = pt.plan(model, devices, 256)
    assert plan.summary()["memory_bytes"][0] > 10e6  # so that the limit is the relative one
    assert verdicts(plan) == SOUND


def test_wrong_predictions(monkeypatch):
    right = findings.memory
    monkeypatch.setattr(findings, "memory", lambda *a, **k: right(*a, **k)._replace(tables=10**7))
    monkeypatch.setattr(costs.Costs, "transfers", defaultdict(list))
    assert verdicts(chain(500)) == SOUND | {"bytes": False, "memory": False}


def test_a_wrong_halo(monkeypatch):
    right = exchange.take
    monkeypatch.setattr(exchange, "take", lambda x, table: right(x, table[::-1]))
    assert verdicts(chain(12)) == SOUND | {"outputs": False, "gradients": False}


def test_a_halo_whose_gradient_is_lost(monkeypatch):
    monkeypatch.setattr(exchange, "add_at", lambda own, *_: own)
    assert verdicts(chain(13)) == SOUND | {"bytes": False, "gradients": False}


def test_a_model_too_large_to_run_is_still_compiled(monkeypatch):
    monkeypatch.setattr(findings, "device_memory", lambda: 1000)
    assert verdicts(chain(14)) == SOUND | {"outputs": None, "gradients": None}


def for_tpus(devices):
    return pt.plan(pt.sequential((600, 2), *[pt.Local(2, 3)] * 2), devices, 4, hardware="tpu-v5e")


def test_without_an_accelerators_compiler_its_checks_are_not_run(monkeypatch):
    monkeypatch.setattr(absent, "find_spec", lambda _: None)
    assert verdicts(for_tpus(2)) == SOUND | {"compile": None, "memory": None}
    assert "[tpu]" in next(checks(for_tpus(2))).finding
    assert set(verdicts(for_tpus(257)).values()) == {None}


def test_a_step_that_the_compiler_refuses(monkeypatch):
    def refuse(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room\nand much more")

    monkeypatch.setattr(findings, "absent_mesh", lambda *_: "a mesh")
    monkeypatch.setattr(findings, "compile_step", refuse)
    found = next(checks(for_tpus(2)))
    assert found == ("compile", False, "for 2 × tpu-v5e: RESOURCE_EXHAUSTED: no room")


@pytest.mark.parametrize(
    ("hardware", "devices", "name"),
    [
        ("tpu-v5e", 1, "v5e:2x2"),
        ("tpu-v5e", 8, "v5e:2x4"),
        ("tpu-v5e", 100, "v5e:8x16"),
        ("tpu-v4", 3, "v4:2x2x1"),
        ("tpu-v4", 8, "v4:2x2x2"),
        ("tpu-v5p", 32, "v5:2x4x4"),
        ("tpu-v5p", 1024, "v5:8x8x16"),
    ],
)
def test_the_slice_that_holds_a_plan(hardware, devices, name):
    assert absent._slice(pt.Hardware(hardware), devices)["topology_name"] == name


def test_more_chips_than_a_slice_has():
    with pytest.raises(ValueError, match=r"devices is 257.*at most 256 chips"):
        absent._slice(pt.Hardware("tpu-v5e"), 257)
