"""Networks on graphs and in time, against float64 formulas."""

import jax
import numpy as np
import pytest
from cases import KERNELS, pick, tiered
from derivatives import check
from graph_nets import KINDS, check_against_float64, random_graph_net
from graphs import with_random_splits
from moved import moved_bytes

import partition as pt


def some(seed, salt):
    rng = np.random.default_rng([salt, seed])
    return random_graph_net(rng, [KINDS[seed % len(KINDS)], pick(rng, *KINDS[:-1])])


@pytest.mark.parametrize("seed", tiered(range(24), range(8), [10]))
def test_any_owners(seed):
    graph = some(seed, 20)
    plan = graph.plan(1 + seed % 7, pick(graph.rng, 1, 2, 4, 5), pick(graph.rng, 0, 0.3, 0.8))
    check_against_float64(graph, plan, KERNELS[seed % len(KERNELS)])


@pytest.mark.parametrize("seed", tiered(range(16), [2], [3, 4, 15]))
def test_any_splits_and_their_bytes(seed, tmp_path):
    graph = some(seed, 21)
    prefer = ["batch"] * (seed % 3 == 0)
    plan = with_random_splits(graph.rng, graph.model, 2 + seed % 6, 3, prefer)
    check_against_float64(graph, plan, KERNELS[seed % len(KERNELS)])
    assert moved_bytes(plan) == plan.summary()["sent_bytes"]
    plan.save(tmp_path / "plan.json")
    assert pt.Plan.load(tmp_path / "plan.json", graph.model) == plan


@pytest.mark.parametrize("seed", tiered(range(8), [], [0, 1, 2, 3, 7]))
def test_higher_derivatives(seed):
    graph = random_graph_net(np.random.default_rng([22, seed]), [KINDS[seed]])
    check(graph, graph.plan(3 - seed % 3, 3), KERNELS[-seed % len(KERNELS)], training=False)


@pytest.mark.parametrize("seed", tiered([2, 3, 4, 7], []))
def test_the_cuda_kernels(seed, with_card):
    graph = some(seed, 23)
    devices = min(1 + seed % 3, jax.device_count())  # a machine may have one card
    check_against_float64(graph, graph.plan(devices, 2), "cuda")
