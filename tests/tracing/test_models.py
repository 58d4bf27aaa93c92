"""Models that other libraries' users write run unchanged."""

import runpy
import warnings
from functools import cache
from pathlib import Path

import jax
import pytest
from as_jit import assert_same, check, with_gradients

import partition as pt
from partition.verification.compiled import sent_bytes

MODELS = runpy.run_path(str(Path(__file__).parents[2] / "scripts/benchmarks/third_party.py"))
SIZES = {
    "unet": (24, (4, 8)),
    "local_net": (28, 3),
    "volume_net": (10,),
    "wave": (28, 8),
    "graph_network": (180, 4, 2),
    "attention_network": (180, 4),
    "nequix": (3,),
}
slow, sweep = pytest.mark.slow, pytest.mark.sweep


@pytest.fixture(autouse=True)
def as_their_libraries_expect():
    with jax.numpy_rank_promotion("allow"), warnings.catch_warnings(action="ignore"):
        yield


@cache
def case(name):
    precision = jax.config.values["jax_default_matmul_precision"]
    made = MODELS[name](*SIZES[name])
    jax.config.update("jax_default_matmul_precision", precision)  # which importing Nequix sets
    return made


def counts(name, usual):
    return [pytest.param(name, n, marks=[slow] + [sweep] * (n != usual)) for n in range(1, 8)]


@pytest.mark.parametrize(
    ("name", "devices"), [x for i, name in enumerate(SIZES) for x in counts(name, 2 + i % 6)]
)
def test_values_and_gradients(name, devices):
    apply, params, *inputs = case(name)
    finite = lambda *xs: jax.tree.map(jax.numpy.nan_to_num, apply(*xs))  # noqa: E731
    function = apply if name == "nequix" else with_gradients(finite)
    check(function, params, *inputs, devices=[devices], tolerance=2e-4)


@pytest.mark.parametrize(
    ("name", "devices"), [x for i, name in enumerate(SIZES) for x in counts(name, 7 - i % 6)]
)
def test_two_adam_steps(name, devices):
    apply, params, *inputs = case(name)
    step, state = MODELS["adam_step"](apply, params)
    found = []
    for compiled in jax.jit(step), pt.split(step, devices):
        found.append(compiled(*compiled(params, state, *inputs)[:2], *inputs)[::2])
    assert_same(*found, 2e-4)
    assert compiled.plan(params, state, *inputs).summary()["whole"] == []


def test_local_weights_and_their_state_stay_divided():
    apply, params, x = MODELS["local_net"](16, 2)
    step, state = MODELS["adam_step"](apply, params)
    split = pt.split(step, 4, donate_argnums=(0, 1))
    first = split(params, state, x)[:2]
    shardings = jax.tree.map(lambda x: x.sharding, first)
    for leaf in jax.tree.leaves(first):
        assert leaf.size <= 10 or leaf.addressable_shards[0].data.size == leaf.size // 4
    compiled = split.lower(*first, x).compile()
    halos = split.plan(*first, x).summary()["sent_bytes"]
    assert sent_bytes(compiled, 4) == halos < 20_000
    assert jax.tree.map(lambda x: x.sharding, split(*first, x)[:2]) == shardings
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(first))
