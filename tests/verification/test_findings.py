"""Every check passes on a sound plan, and fails when what it checks is broken."""

import pytest
from partition.models import all_tnn, fashion

import partition as pt
from partition.planning import costs
from partition.runtime import exchange
from partition.verification import checks, findings


def verdicts(plan):
    return {check.name: check.passed for check in checks(plan)}


def chain(sites):
    """Each test has its own size, so that no broken program is found in the compiler's cache."""
    return pt.plan(pt.sequential((sites, 8), *[pt.Local(8, 5)] * 2, pt.Dense(1)), 2, 64)


SOUND = {"bytes": True, "memory": True, "outputs": True, "gradients": True}


@pytest.mark.parametrize(
    ("model", "devices"), [(fashion.model, 1), (all_tnn.build(50, (16, 25), 10), 3)]
)
def test_sound_plans(model, devices):
    plan = pt.plan(model, devices, 256)
    assert plan.summary()["memory_bytes"][0] > 10e6  # so that the limit is the relative one
    assert verdicts(plan) == SOUND


def test_wrong_predictions(monkeypatch):
    right = costs.memory
    monkeypatch.setattr(costs, "memory", lambda *given: right(*given)._replace(tables=10**7))
    monkeypatch.setattr(costs, "transfers", lambda _, places, *rest: {n: [] for n in places})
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
