"""Other indices of the same shapes are only other tables."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from as_jit import assert_same, graph, normal
from compiles import compilations
from scipy.spatial import KDTree

import partition as pt

N, E = 300, 1200
X = normal(N, 3)


def energy(x, senders, receivers):
    e = jnp.tanh(x[senders] - 0.5 * x[receivers])
    return jnp.hypot(1, jax.ops.segment_sum(e, receivers, len(x))).sum()


def mixed(x, senders, receivers):
    """With operations whose work has a size of its own, or that need whole values."""
    e = x[senders] * x[receivers]
    last = jnp.zeros_like(x).at[receivers].set(x[receivers] ** 2)
    largest = jax.ops.segment_max(e, senders, len(x))
    beside = x[senders.reshape(len(x), -1)].mean(1)
    return jnp.sort(last + beside, 0), jnp.concatenate([largest[1:], x[:1]]), e.argmax(0), e


def looped(x, senders, receivers):
    def step(h, _):
        h = jnp.tanh(jax.ops.segment_sum(h[senders], receivers, len(x)) / 4)
        return h, h.sum()

    return jax.lax.scan(step, x, length=3)


def random_graph(seed):
    return np.random.default_rng(seed).integers(0, N, (2, E), np.int32)


def padded_ring(seed):
    """As jraph pads: a changing number of connections join the last site to itself."""
    ends = np.array(graph(N, 4, seed))
    ends[:, E - 50 * (1 + seed % 5) :] = N - 1
    return ends


def dropped(seed):
    ends = np.array(graph(N, 4, seed))
    ends[1, E - 50 * (1 + seed % 5) :] = N
    return ends


@pytest.mark.parametrize(
    ("function", "make", "devices"),
    [
        (jax.grad(energy), random_graph, 4),
        (jax.grad(energy), padded_ring, 3),
        (jax.value_and_grad(energy), dropped, 7),
        (mixed, random_graph, 3),
        (looped, padded_ring, 2),
    ],
)
def test_unrelated_graphs_share_a_few_programs(function, make, devices):
    split, jitted = pt.split(function, devices), jax.jit(function)
    with compilations("split") as names:
        for seed in range(20):
            assert_same(split(X, *make(seed)), jitted(X, *make(seed)))
    assert 1 <= len(names) <= 4


def test_a_graph_that_outgrows_its_room_is_still_right():
    star, none = np.stack([np.arange(E) % N, np.zeros(E, int)]), np.full((2, E), N + 5)
    alone = np.stack([np.arange(E) // 4] * 2)
    for function in (jax.grad(energy), mixed):
        split, jitted = pt.split(function, 4), jax.jit(function)
        for ends in (alone, graph(N), star, star[::-1], none, random_graph(0), graph(N, seed=1)):
            assert_same(split(X, *ends), jitted(X, *ends))


def neighbours(points):
    return KDTree(points).query(points, 6)[1].ravel(), np.arange(len(points)).repeat(6)


def test_owners_are_kept_while_their_halo_stays_small():
    random = np.random.default_rng(0)
    points, split = random.random((1000, 2)), pt.split(jax.grad(energy), 4)
    first = split.plan(points, *neighbours(points))
    with compilations("split") as names:
        for _ in range(10):
            assert_same(
                split(points, *neighbours(points)), jax.grad(energy)(points, *neighbours(points))
            )
            points += random.normal(0, 0.001, points.shape)
    later = split.plan(points, *neighbours(points))
    assert len(names) <= 2 and np.array_equal(later.owners(1000), first.owners(1000))
    others = random.random((1000, 2))
    anew, fresh = (
        f.plan(others, *neighbours(others)) for f in (split, pt.split(jax.grad(energy), 4))
    )
    assert anew.summary()["needed_bytes"] < 1.3 * fresh.summary()["needed_bytes"]


def test_a_gradient_around_it_takes_other_graphs_too():
    split = pt.split(energy, 3)
    with compilations("split") as names:
        for seed in range(8):
            ends = graph(N, seed=seed)
            assert_same(jax.grad(split)(X, *ends), jax.grad(energy)(X, *ends))
    assert len(names) <= 6


def test_a_backward_pass_sees_the_arrays_of_its_own_call():
    def total(function, x):
        ends, found = np.zeros((2, E), np.int32), 0
        for seed in range(2):
            ends[:] = random_graph(seed)
            found += function(x, *ends)
        return found

    expected = sum(jax.grad(energy)(X, *random_graph(seed)) for seed in range(2))
    assert_same(jax.grad(total, 1)(pt.split(energy, 2), X), expected)


def test_owners_from_a_random_graph_are_not_kept_for_a_good_one():
    split = pt.split(energy, 4)
    for seed in range(2):
        split(X, *random_graph(seed))
    # The earlier owners would send more than all of X.
    assert split.plan(X, *graph(N)).summary()["needed_bytes"] < X.nbytes / 4


def test_looking_up_other_ids_needs_no_new_program():
    table, split = normal(500, 8), pt.split(lambda w, ids: jnp.tanh(w[ids]).sum(1), 4)
    with compilations("split") as names:
        for seed in range(12):
            ids = np.random.default_rng(seed).integers(0, 500, (64, 10))
            assert_same(split(table, ids), jnp.tanh(table[ids]).sum(1))
    assert len(names) <= 3


@pytest.mark.parametrize("function", [energy, looped])
def test_old_tables_are_let_go_at_once(function):
    split, tables = pt.split(function, 2), []
    gc.disable()
    try:
        for seed in range(12):
            split(X, *graph(N, seed=seed))
            tables.append(weakref.ref(split.plan(X, *graph(N, seed=seed))._program))
        assert sum(each() is not None for each in tables) <= 4 + 3  # with those that were compiled
    finally:
        gc.enable()
