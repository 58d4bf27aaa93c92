"""Work on connections in blocks gives what it gives at once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from as_jit import assert_same, check, graph, normal, with_gradients
from compiles import compilations

import partition as pt
from partition.verification.compiled import memory_bytes, sent_bytes

N, F = 150, 6
X, W = normal(N, F, dtype=np.float64), normal(F, 4 * F, dtype=np.float64) / 3


@pytest.fixture
def small_blocks(monkeypatch):
    for name, value in {
        "block_bytes": lambda _: 2500,
        "_LEAST_BLOCKS": 2,
        "_CROWDED": 0,
        "_SLOWER": 99,
    }.items():
        monkeypatch.setattr(f"partition.tracing.blocks.{name}", value)
    with jax.enable_x64():
        yield


def a_layer(random, h, e, w, s, r):
    """From values on sites and on connections to the next ones."""
    wide = jnp.tanh(h[s] @ w) * jnp.tile(h.at[r].get(mode="fill", fill_value=0.5) + e, (1, 4))
    message = wide @ w.T / 4
    changes = [
        lambda: message,
        lambda: message - message.mean(0)[None],
        lambda: message + e,
        lambda: message * (r < N - 3)[:, None],
        lambda: jnp.sin(wide.T[:F]).T,
        lambda: jnp.roll(message, 1, 0),
        lambda: message * jax.random.uniform(jax.random.key(0), (len(s), 1)),
        lambda: jax.checkpoint(lambda m: jnp.cos(m) * e)(message),
        lambda: message / (1 + jax.ops.segment_sum(message**2, r, N)[r]),
    ]
    e = changes[random.integers(len(changes))]()
    sums = [
        lambda: jax.ops.segment_sum(e, r, N) / 4,
        lambda: h.at[s].add(e) / 4,
        lambda: jnp.maximum(jax.ops.segment_max(e, r, N), -1),
        lambda: jax.ops.segment_sum(wide, r, N)[:, :F] + jax.ops.segment_sum(e, r % 3, 3)[:1] / 200,
        lambda: jnp.tanh(h[s.reshape(N, -1)] @ w).mean(1)[:, :F] + e.mean(),
    ]
    return jnp.tanh(sums[random.integers(len(sums))]()), e


def a_network(seed):
    def network(x, w, s, r):
        random, h, e = np.random.default_rng(seed), x, x[s] - x[r]
        for _ in range(1 + seed % 4):
            h, e = a_layer(random, h, e, w, s, r)
        return (h * x).sum()

    def on_forces(x, w, s, r):
        return (jax.grad(network)(x, w, s, r) ** 2).sum()

    return with_gradients(on_forces if seed % 3 == 1 else network)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(
            seed, marks=[pytest.mark.slow] * (seed >= 3) + [pytest.mark.sweep] * (seed >= 14)
        )
        for seed in range(100)
    ],
)
def test_random_networks(seed, small_blocks, monkeypatch):
    monkeypatch.setattr("partition.tracing.blocks._MOST_KEPT", 99)
    senders, receivers = graph(N, seed=seed)
    receivers[:: 50 - seed % 7] = N + 1
    options = {"devices": [1 + seed % 7], "whole": None, "tolerance": 1e-6}
    assert check(a_network(seed), X, W, senders, receivers, **options)["block_rows"]


def energy(x, w, s, r):
    for _ in range(2):
        x = jnp.tanh(jax.ops.segment_sum(jnp.sin((x[s] - x[r]) @ w) ** 2, r, len(x)) @ w.T)
    return x.sum()


def force_loss(x, w, s, r):
    return (jax.grad(energy)(x, w, s, r) ** 2).mean()


@pytest.mark.parametrize(
    ("function", "devices"), [(jax.grad(energy), 1), (jax.grad(force_loss, 1), 3)]
)
def test_no_value_on_all_connections_is_held(function, devices, small_blocks):
    arguments = X, normal(F, 100, dtype=np.float64) / 30, *graph(N, 40)
    split, one_value = pt.split(function, devices), 40 * N * 100 * 8 / devices
    assert_same(split(*arguments), jax.jit(function)(*arguments), 1e-9)
    compiled, summary = split.lower(*arguments).compile(), split.plan(*arguments).summary()
    assert summary["block_rows"] and memory_bytes(compiled) < one_value / 3
    assert summary["memory_bytes"][0] < one_value / 3
    assert sent_bytes(compiled, devices) == summary["sent_bytes"] or devices == 1


def test_one_device_takes_other_graphs_and_shapes_and_transformations(small_blocks):
    split = pt.split(energy, 1)
    with compilations("split") as names:
        for seed in range(4):
            assert_same(split(X, W, *graph(N, seed=seed)), energy(X, W, *graph(N, seed=seed)), 1e-9)
    assert len(names) == 1
    small, stack = (X[:5], W, *graph(5, 1)), np.stack([X, -X])
    assert_same(split(*small), energy(*small), 1e-9)
    found, expected = (
        jax.vmap(jax.grad(lambda x, f=f: f(x, W, *graph(N))))(stack) for f in (split, energy)
    )
    assert_same(found, expected, 1e-9)


def test_small_graphs_and_results_on_connections_stay_as_they_are():
    large = jax.ShapeDtypeStruct((20_000, 256), np.float32)
    plan = pt.split(lambda x, s, r: jnp.sin(x[s]) + x[r], 1).plan(large, *graph(20_000))
    assert not plan.summary()["block_rows"]
    assert not pt.split(jax.grad(energy), 1).plan(X, W, *graph(N)).summary()["block_rows"]


def test_a_branch_within_a_loop_reads_what_blocks_have_made(small_blocks):
    def function(x, w, s, r):
        forces = jax.grad(energy)(x, w, s, r)
        index = (forces[0, 0] > 0).astype(int)
        branches = jnp.sin, jnp.cos
        return jax.lax.fori_loop(0, 2, lambda _, h: jax.lax.switch(index, branches, h), forces)

    assert check(function, X, W, *graph(N), devices=[2], tolerance=1e-9)["block_rows"]


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_traced_model_trains_in_blocks_on_one_device(replicas, request):
    ends, x = graph(N), normal(4, N, F)

    def trained():
        def apply(w, x):
            return jax.vmap(lambda x: energy(x, w, *ends))(x) / N

        options = {"loss": "squared_error", "strategy": pt.Sync(replicas), "batch_size": 2}
        with jax.enable_x64(False):
            run = pt.train(pt.trace(apply, np.float32(W), x), (x, np.ones(4)), epochs=1, **options)
        return run.network.get_params(), run.network.plan.costs.traced.summary()["block_rows"]

    plain, none = trained()
    request.getfixturevalue("small_blocks")
    found, rows = trained()
    assert_same(found, plain, 1e-4)
    assert rows and not none


@pytest.mark.parametrize(
    "largest",
    [
        lambda e, r: jax.ops.segment_max(e, r, N),
        lambda e, r: jax.ops.segment_sum(e.max(1), r, N),
        lambda e, r: jax.ops.segment_sum(jnp.maximum(e[:, 0], e[:, 1]), r, N),
    ],
)
def test_a_maximum_is_never_compared_with_rows_that_are_computed_again(largest, small_blocks):
    """A second computation may round differently, and then no row would get the gradient."""

    def loss(x, w, s, r):
        return (largest(jnp.tanh(x[s] @ w) @ w.T, r) ** 2).sum()

    split, arguments = pt.split(jax.grad(loss), 1), (X, W, *graph(N))
    assert_same(split(*arguments), jax.grad(loss)(*arguments), 1e-9)
    loops = [x for x in split.plan(*arguments)._program.blocks.order if hasattr(x, "kept")]
    assert any(e.name == "eq" for loop in loops for e in loop.equations)
    first = {y for e in loops[0].equations for y in e.outputs}
    again = {y for loop in loops[1:] for e in loop.equations for y in e.outputs} & first
    assert not again & {
        x for loop in loops[1:] for e in loop.equations if e.name == "eq" for x in e.inputs
    }
