"""Compares `pt.split` with `jax.jit`."""

import jax
import jax.numpy as jnp
import numpy as np

import partition as pt


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def graph(sites=150, degree=4, seed=0):
    """A ring with near neighbours, renumbered, and with its edges shuffled and some repeated."""
    random = np.random.default_rng(seed)
    targets = np.arange(sites).repeat(degree)
    sources = (targets + random.integers(-5, 6, len(targets))) % sites
    names, order = random.permutation(sites), random.permutation(len(targets))
    return names[sources[order]].astype(np.int32), names[targets[order]].astype(np.int32)


def graph_step(weights, senders, receivers):
    """Of gradient descent on a weight for each site."""

    def loss(w):
        return jnp.sin(jax.ops.segment_sum(w[senders], receivers, len(w))).sum()

    return weights - 0.1 * jax.grad(loss)(weights)


def train_traced(devices, strategy, **options):
    senders, receivers = graph(200)

    def apply(w, x):
        return jnp.zeros_like(x).at[:, receivers].add(jnp.tanh(x * w[None])[:, senders]).mean(1)

    x = normal(8, 200, 4)
    options |= {"devices": devices, "strategy": strategy, "batch_size": 4, "epochs": 2}
    run = pt.train(pt.trace(apply, normal(200, 4), x), (x, np.arange(8) % 4), **options)
    return run.network.get_params()


def assert_same(found, expected, tolerance=2e-5):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        if jnp.issubdtype(y.dtype, jax.dtypes.prng_key):
            x, y = map(jax.random.key_data, (x, y))
        if not jnp.issubdtype(y.dtype, jnp.inexact):
            np.testing.assert_array_equal(x, y)
            continue
        x, y = (np.asarray(z).astype(np.complex128) for z in (x, y))
        scale = np.abs(y[np.isfinite(y)]).max(initial=0)
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * scale)


def with_gradients(function):
    """Its results, and the gradients of a weighted sum of them by all floating arguments."""

    def both(*arguments):
        leaves, tree = jax.tree.flatten(arguments)
        moving = [i for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.floating)]

        def loss(own):
            given = dict(enumerate(leaves)) | dict(zip(moving, own, strict=True))
            results = function(*tree.unflatten(given.values()))
            real = [y for y in jax.tree.leaves(results) if jnp.issubdtype(y.dtype, jnp.floating)]
            return sum((jnp.sin(y.astype(jnp.float32))).sum() for y in real) + 0.0, results

        return jax.grad(loss, has_aux=True)([leaves[i] for i in moving])

    return both


def check(function, *arguments, devices=(3,), whole=(), tolerance=2e-5, divides=True):
    """`whole` names the operations that cannot be split, or is None if any may."""
    expected = jax.jit(function)(*arguments)
    for count in devices:
        split = pt.split(function, count)
        assert_same(split(*arguments), expected, tolerance)
        summary = split.plan(*arguments).summary()
        if count > 1 and whole is not None:
            assert {x["operation"] for x in summary["whole"]} == set(whole), summary["whole"]
            assert bool(summary["axes"]) == divides
    return summary
