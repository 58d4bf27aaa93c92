"""Whole training steps, lowered for GPUs and TPUs that are not there."""

import re

import numpy as np
import pytest
from cases import tiered
from graph_nets import RandomGraphNet
from graphs import every_kind, with_splits
from jax.sharding import AbstractMesh

import partition as pt
from partition.dsl.calls import Layer
from partition.planning.making import changed
from partition.verification.compiled import trace_step

SHARES = 3


def models(share):
    if share < SHARES:
        return every_kind(share, SHARES)
    return RandomGraphNet(np.random.default_rng(1), ["attention", "messages", "gate", "scan"])


def lowered(plan):
    traced = trace_step(plan, AbstractMesh((plan.devices,), ("part",)))
    return [traced.lower(lowering_platforms=(name,)).as_text() for name in ("tpu", "cuda")]


def summed_types(text):
    return set(re.findall(r'"stablehlo\.(?:all_reduce|reduce_scatter)".*\n.*tensor<(\w+)>', text))


def test_the_models_hold_every_kind_of_layer():
    exported = (getattr(pt, name) for name in pt.__all__)
    kinds = {each for each in exported if isinstance(each, type) and issubclass(each, Layer)}
    assert {type(s.layer) for i in range(SHARES + 1) for s in models(i).steps} == {*kinds, pt.Scan}


@pytest.mark.parametrize("dtype", tiered(["float32", "bfloat16"], ["bfloat16"]))
@pytest.mark.parametrize("share", range(SHARES + 1))
def test_a_step_lowers_with_halos_and_float32_sums(share, dtype):
    plan = models(share).plan(4, batch=8, pinned=0.3)
    for text in lowered(changed(plan, 4, 8, plan.hardware, dtype)):
        assert "collective_permute" in text
        assert "custom_call @partition_" not in text and "callback" not in text
        assert summed_types(text) == {"f32"}


def test_the_gradient_of_a_whole_value_is_summed_in_float32():
    """XLA widens such a sum on CPUs, so no result there would show it."""
    model = pt.sequential((64, 8), pt.Local(8, 3), pt.Dense(16), pt.Dense(400))
    plan = with_splits(model, 4, 8, ["outputs", "inputs", "outputs"], "bfloat16")
    assert [summed_types(text) for text in lowered(plan)] == [{"f32"}] * 2
