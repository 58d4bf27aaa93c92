import random
import re

import pytest

from partition import Hardware
from partition.workers.ray.placement import Demand, divide


@pytest.mark.parametrize(
    ("nodes", "replicas", "devices", "hardware", "expected"),
    [
        ([{"CPU": 8}], 2, 4, "cpu", (1, 4, "CPU", 4)),
        ([{"CPU": 2}], 2, 2, "cpu", (1, 2, "CPU", 1)),
        ([{"CPU": 8}], 1, 4, "cpu,devices_per_host=1", (4, 1, "CPU", 1)),
        ([{}, {"CPU": 1}, {"CPU": 1}], 1, 2, "cpu", (2, 1, "CPU", 1)),
        ([{"CPU": 64}] + [{"GPU": 8, "CPU": 64}] * 4, 2, 16, "cpu", (2, 8, "GPU", 8)),
        ([{"GPU": 8}] * 3, 4, 6, "h100", (3, 2, "GPU", 2)),
        ([{"TPU": 4, "CPU": 100}] * 4, 1, 16, "cpu", (4, 4, "TPU", 4)),
    ],
)
def test_a_replica_is_as_few_processes_as_fit(nodes, replicas, devices, hardware, expected):
    assert divide(nodes, replicas, devices, Hardware(hardware)) == Demand(*expected)


def test_what_is_demanded_can_always_be_placed():
    rng = random.Random(0)
    for _ in range(500):
        kind, replicas, devices = rng.choice(["CPU", "GPU"]), rng.randint(1, 5), rng.randint(1, 12)
        free = [rng.randint(1, 9) for _ in range(rng.randint(1, 6))]
        nodes = [{kind: count} for count in free]
        if kind == "GPU" and sum(free) < replicas * devices:
            with pytest.raises(ValueError, match=f"the Ray cluster has {sum(free)} GPUs"):
                divide(nodes, replicas, devices, Hardware())
            continue
        demand = divide(nodes, replicas, devices, Hardware())
        assert demand.processes * demand.devices == devices
        for _ in range(replicas * demand.processes):
            free[free.index(max(free))] -= demand.amount
        assert min(free) > -1e-9


POD = [{"TPU": 4, "TPU-v4-16-head": 1}, {"TPU": 4}]
HOSTS = [{"TPU": 8, "TPU-v5litepod-8-head": 1}] * 2


@pytest.mark.parametrize(
    ("nodes", "possible"), [(POD, {1: 1, 2: 1, 8: 2}), (HOSTS, {1: 1, 2: 1, 4: 1, 8: 1})]
)
def test_a_replica_has_part_of_a_tpu_host_or_a_whole_slice(nodes, possible):
    for devices in range(1, 1 + sum(node["TPU"] for node in nodes)):
        if devices in possible:
            assert divide(nodes, 1, devices, Hardware()).processes == possible[devices]
        else:
            with pytest.raises(ValueError, match=re.escape(f"only one of {[*possible]}")):
                divide(nodes, 1, devices, Hardware())
