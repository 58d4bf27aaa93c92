import json
import re

import numpy as np
import pytest
from partition.models import digits, distbelief_image
from scipy import sparse

import partition as pt
from partition.planning.cut import owners
from partition.report.terminal import as_text, plan_view

UNSHARED = pt.sequential((256, 256, 8), *[pt.Local(8, 9)] * 3, pt.Dense(1))
SHARED = pt.sequential((24, 24, 64), *[pt.Conv(64, 5)] * 3, pt.Dense(1))


def division(way):
    return way["parts"], way["replicas"]


def test_every_division_is_compared_with_its_own_plans_figures():
    advice = pt.plan(UNSHARED, 12, 32, hardware="h100").advice()
    assert json.loads(json.dumps(advice)) == advice
    assert [*map(division, advice["options"])] == [(n, 12 // n) for n in (1, 2, 3, 4, 6, 12)]
    one = pt.plan(UNSHARED, 1, 32, hardware="h100").summary()["step_seconds"]
    for point in advice["curve"]:
        own = pt.plan(UNSHARED, point["devices"], 32, hardware="h100").summary()
        assert point["parts_only"]["speedup"] == pytest.approx(one / own["step_seconds"])
        assert point["parts_only"]["memory_bytes"] == own["memory_bytes"][0]


def test_many_weights_call_for_parts_and_few_for_replicas():
    def best(model):
        return division(pt.plan(model, 8, 32, hardware="h100").advice()["recommended"])

    assert (best(UNSHARED), best(SHARED)) == ((8, 1), (1, 8))


def test_what_does_not_fit_is_never_recommended():
    plan = pt.plan(distbelief_image.model, 8, 32, hardware="h100,memory=8e9,link_latency=1")
    assert [way["fits"] for way in plan.advice()["options"]] == [False, False, True, True]
    assert division(plan.advice()["recommended"]) == (4, 2)
    assert pt.plan(plan.model, 2, 32, hardware=plan.hardware).advice()["recommended"] is None


def test_a_plan_that_does_not_fit_names_the_fewest_devices_that_do():
    def planned(devices):
        return pt.plan(UNSHARED, devices, 32, hardware="h100,memory=1e9")

    enough = int(re.search(r"does not fit; (\d+) devices would do", str(planned(2)))[1])
    assert (planned(enough - 1).fits, planned(enough).fits) == (False, True)
    too_large = pt.plan(SHARED, 2, 32, hardware="h100,memory=1e6")  # its kernels are on all
    assert "no number of devices was found" in str(too_large)


@pytest.mark.parametrize("devices", [1, 128])
def test_a_number_that_fits_is_found_though_larger_ones_do_not(devices):
    plan = pt.plan(digits.model, devices, 32, hardware="h100,memory=1.6e5")
    enough = int(re.search(r"(\d+) devices would do", str(plan))[1])
    assert enough <= 16
    assert pt.plan(digits.model, enough, 32, hardware=plan.hardware).fits


def test_a_large_graph_is_really_cut_to_find_how_many_devices_it_needs(monkeypatch):
    monkeypatch.setattr(owners, "_QUICK_CONNECTIONS", 0)
    ring = np.random.default_rng(0).permutation(2000)
    ends = np.tile(ring, 5), np.concatenate([np.roll(ring, step) for step in range(-2, 3)])
    mask = sparse.csr_array((np.ones(10_000), ends))
    model = pt.sequential((2000, 1), *[pt.Sparse(16, mask)] * 3, pt.Dense(2))
    memory = pt.plan(model, 4, 512, hardware="h100").summary()["memory_bytes"][0] / 0.75 + 1
    assert "4 devices would do" in str(pt.plan(model, 1, 512, hardware=f"h100,memory={memory}"))


def test_pins_are_named_if_they_alone_are_why_a_plan_does_not_fit():
    model = pt.sequential((64, 64, 8), pt.Local(8, 5, name="a"), pt.Dense(1))
    memory = pt.plan(model, 4, 32, hardware="h100").summary()["memory_bytes"][0] / 0.75 + 1
    hardware = pt.Hardware("h100", memory=memory)
    pinned = pt.plan(model, 4, 32, hardware=hardware, owners={"a": 0})
    assert "without pinned owners it would" in str(pinned)


def test_a_step_costs_the_host_a_time_for_each_of_its_devices():
    def seconds(devices, latency):
        hardware = pt.Hardware("h100", step_latency=latency, devices_per_host=4)
        return pt.plan(digits.model, devices, 32, hardware=hardware).summary()["step_seconds"]

    assert [seconds(n, 1) - seconds(n, 0) for n in (1, 2, 8)] == pytest.approx([1, 2, 4])


def test_replicas_that_share_the_batch_are_compared_too():
    plan = pt.plan(SHARED, 8, 4, hardware="h100")
    same = plan.advice()["same_batch"]
    assert [(*division(x), x["batch_size"]) for x in same["options"]] == [
        (2, 4, 1),
        (4, 2, 2),
        (8, 1, 4),
    ]
    for way in same["options"]:
        own = pt.plan(SHARED, way["parts"], way["batch_size"], hardware="h100")
        assert way["step_seconds"] == pytest.approx(own.costs.step_seconds(way["replicas"]))
        assert way["examples_per_second"] == pytest.approx(4 / way["step_seconds"])
    assert same["recommended"] in same["options"]


def test_all_shared_weights_wait_for_one_sum():
    def latency(depth):
        model = pt.sequential((4096, 8), *[pt.Linear(8)] * depth)
        layers = pt.plan(model, 8, 1, hardware="h100").summary()["layers"]
        return sum(x["seconds"]["latency"] for x in layers)

    # One all-reduce for the loss and one for the weights, each of two phases of three rounds.
    assert latency(1) == pytest.approx(latency(20)) == pytest.approx(2 * 2 * 3 * 5e-6)


def over(latency, bandwidth):
    network = {"network_latency": latency, "network_bandwidth": bandwidth}
    return pt.plan(SHARED, 4, 64, hardware=pt.Hardware("cpu", devices_per_host=1, **network))


def test_a_slower_network_calls_for_diloco_with_more_inner_steps():
    plans = [over(*network) for network in [(1e-5, 1e10), (0.02, 1e8), (0.1, 1e7)]]
    best = [plan.advice()["strategies"]["recommended"] for plan in plans]
    assert [x["strategy"] for x in best] == ["sync", "diloco", "diloco"]
    assert best[0]["inner_steps"] is None and best[1]["inner_steps"] < best[2]["inner_steps"]
    alone = 64 / pt.plan(SHARED, 1, 64, hardware=plans[0].hardware).summary()["step_seconds"]
    assert all(3.6 * alone <= x["examples_per_second"] <= 4 * alone for x in best)
    printed = as_text(plan_view(plans[2], advice=True))
    assert f"Use DiLoCo with {best[2]['inner_steps']} inner steps and 4 replicas of 1" in printed
    assert f"epochs of at least {best[2]['inner_steps'] * 4 * 64:,} examples" in printed
    assert printed.count("recommended") == 1 and " 0.0 " not in printed
    assert "over a network of 10.0 MB/s and 100 ms each way" in printed


def test_no_strategy_is_predicted_to_beat_the_networks_limits():
    size = 4 * SHARED.num_parameters
    far, narrow = (over(*x).advice()["options"][0] for x in [(1e4, 1e12), (0, 1e3)])
    # In steps of one replica: a round trip, or the weights through the shard's port, for each push.
    for name, steps in {"downpour": 1, "sandblaster": 8, "diloco": far["inner_steps"]}.items():
        assert 0.15 < far["strategies"][name] / (4 * 64 * steps / 2e4) <= 1
        assert 0.45 < narrow["strategies"][name] / (64 * steps * 1e3 / size) <= 1.0001
