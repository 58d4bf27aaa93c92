"""Each kind of operation, with its gradient, beside `jax.jit`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from as_jit import check, graph, normal, with_gradients
from jax import lax, ops
from jax.experimental import sparse

N = 150
SENDERS, RECEIVERS = graph(N)
WILD = np.where(np.arange(4 * N) % 7, SENDERS, np.arange(4 * N) - 2 * N).astype(np.int32)
X, U = normal(N, 3), normal(2, 22, 13, 3)
COUNTS = np.array([40, 0, 70, 40], np.int32)


def smooth(u):
    return u + 0.1 * (jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1))


def passed(x, s, r):
    return ops.segment_sum(jnp.tanh(x[s]), r, len(x))


def attend(x, s, r):
    scores = (x[s] * x[r]).sum(1)
    scores = jnp.exp(scores - ops.segment_max(scores, r, N)[r])
    return ops.segment_sum(x[s] * (scores / ops.segment_sum(scores, r, N)[r])[:, None], r, N)


def with_loops(x, s, r):
    own = jnp.arange(N)
    return passed(x, jnp.concatenate([s, own]), jnp.concatenate([r, own]))


def by_graph(x, s, r):
    ids = jnp.repeat(jnp.arange(4), COUNTS, total_repeat_length=N)
    y = passed(x, s, r)
    return ops.segment_sum(y, ids, 4)[ids] * y, ops.segment_max(y, ids, 4)[jnp.array([0, 2, 3])]


def two_sets(x, s, r):
    fine = ops.segment_sum(x[s], s + r, 2 * N)
    return passed(ops.segment_sum(fine[2 * r], s, N), s, r)


def product(x, s, r):
    matrix = sparse.BCOO((x[s, 0], jnp.stack([r, s], 1)), shape=(N, N))
    return matrix @ x, matrix.T @ x[:, 0]


GRAPHS = {
    "sum": passed,
    "attention": attend,
    "self-loops": with_loops,
    "sums by graph": by_graph,
    "two sets": two_sets,
    "bcoo": product,
    "take": lambda x, s, r: jnp.take(x.T, s, axis=1) - jnp.take(x.T, r, axis=1),
    "minimum": lambda x, s, r: jnp.minimum(ops.segment_min(x[s], r, N + 9), 9),
    "neighbours": lambda x, s, _: (x[s.reshape(N, 4)] * x[:, None]).mean(1),
    "flat neighbours": lambda x, s, _: x[s].reshape(N, 4, 3).max(1) + x,
    "pairs": lambda x, s, r: x[jnp.stack([s, r], 1)].prod(1),
    "batched": lambda x, s, r: jax.vmap(passed, (0, None, None))(jnp.stack([x, -2 * x]), s, r),
    "two components": lambda x, s, r: jnp.zeros_like(x).at[r, s % 3].add(x[s, r % 3]),
    "set": lambda x, s, r: x.at[r].set(2 * x[s]),
    "subtract": lambda x, s, r: x.at[r].subtract(x[s]),
    "hub": lambda x, s, r: (
        passed(x, *(jnp.pad(i, (0, 900), constant_values=N - 1) for i in (s, r))) / 900
    ),
    "argmax": lambda x, s, r: [f(jnp.round(passed(x, s, r)), 0) for f in (jnp.argmax, jnp.argmin)],
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graphs(name):
    check(with_gradients(GRAPHS[name]), X, SENDERS, RECEIVERS, devices=[2 + len(name) % 6])


@pytest.mark.parametrize("mode", [None, "clip", "fill"])
def test_indices_out_of_range_mean_what_they_mean_in_jax(mode):
    def function(x, s, r):
        read = x.at[s].get(mode=mode)
        return read, x.at[s].add(x[r], mode=mode), x.at[s].set(x[r], mode=mode)

    check(function, X, WILD, RECEIVERS)
    check(lambda x, s, r: function(passed(x, r, r), s[:16], r[:16]), X, WILD, RECEIVERS)


def convolve(u, size=3, groups=1, **options):
    kernel = normal(size, 2, 3 // groups, 6)
    options = {"window_strides": (1, 1), "padding": "SAME"} | options
    numbers = "NHWC", "HWIO", "NHWC"

    def function(u, kernel):
        given = {"dimension_numbers": numbers, "feature_group_count": groups} | options
        return lax.conv_general_dilated(u, kernel, **given)

    return function, u[:1], kernel


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding": "VALID", "size": 4},
        {"window_strides": (2, 3), "groups": 3},
        {"window_strides": (3, 1), "size": 2, "padding": [(-2, 5), (0, 0)]},
        {"rhs_dilation": (3, 2)},
        {"lhs_dilation": (2, 2), "padding": [(2, 1), (1, 1)]},
        {"lhs_dilation": (3, 1), "window_strides": (2, 1), "padding": [(1, 4), (0, 0)], "size": 5},
    ],
)
def test_convolutions(options):
    function, *arguments = convolve(U, **options)
    check(with_gradients(function), *arguments, devices=[2 + len(str(options)) % 6])


def pool(start, how, size, stride, padding, u):
    return lax.reduce_window(u, start, how, (1, size, 2, 1), (1, stride, 1, 1), padding)


def flat_dense(u):
    return smooth(u).reshape(2, -1) @ normal(22 * 13 * 3, 5) / 30


def noisy(u):
    keep = jax.random.bernoulli(jax.random.key(1), 0.7, u.shape)
    return smooth(u) * keep + jax.random.normal(jax.random.key(2), u.shape)


GRIDS = {
    "maximum": partial(pool, -np.inf, lax.max, 3, 2, "SAME"),
    "minimum": partial(pool, np.inf, lax.min, 2, 2, "VALID"),
    "sum": partial(pool, 0.0, lax.add, 4, 3, "SAME"),
    "slices": lambda u: u[:, 2:, 1:-1] + u[:, :-2, 1:-1] - u[:, 1:-1, 2:],
    "strided": lambda u: smooth(u)[:, ::2] * u[:, ::-2],
    "update": lambda u: u.at[:, 1:-1, 1:].add(u[:, 2:, 1:]).at[:, 0].set(u[:, -1]),
    "one place": lambda u: smooth(u).at[0, 9, 3].add(smooth(u)[1, 20, 4]),
    "norm": lambda u: jax.nn.standardize(smooth(u), (1, 2)),
    "softmax": lambda u: jax.nn.softmax(smooth(u), 1) + jax.nn.logsumexp(u, 1, keepdims=True),
    "repeat": lambda u: jnp.repeat(smooth(u), 2, 1),
    "tile": lambda u: jnp.tile(smooth(u), (1, 2, 1, 1)),
    "flatten": flat_dense,
    "transposed": lambda u: smooth(smooth(u).transpose(3, 1, 0, 2)),
    "rows": lambda u: jnp.sort(jnp.cumsum(smooth(u), 2), 3) + jnp.fft.fft(u, axis=2).real,
    "random": noisy,
    **{
        f"{mode} padding": lambda u, mode=mode: smooth(
            jnp.pad(u, [(0, 0), (2, 3), (1, 1), (0, 0)], mode)
        )
        for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    },
    **{
        f"{method} resize": lambda u, method=method: jax.image.resize(
            smooth(u), (2, 51, 26, 3), method
        )
        for method in ("nearest", "linear", "cubic")
    },
}


@pytest.mark.parametrize("name", GRIDS)
def test_grids(name):
    check(with_gradients(GRIDS[name]), U, devices=[2 + len(name) % 6])


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda xs, ts: (rounded(*xs), 3 * ts[0]))


def scanned(x, s, r):
    def step(state, row):
        y = passed(state[0], s, r) * row / 4
        return (y, state[1] + y.sum()), y[s]

    return lax.scan(step, (x, 0.0), jnp.stack([x, x * x, -x]), reverse=True)


def branches(x, s, r):
    y = lax.cond(x.sum() > 0, lambda: passed(x, s, r), lambda: passed(x, r, s))
    return lax.switch(s[0] % 3, [jnp.zeros_like, jnp.sin, lambda y: y * y.mean()], y) + y


CONTROL = {
    "scan": scanned,
    "cond": branches,
    "fori": lambda x, s, r: lax.fori_loop(0, 3, lambda i, y: passed(y + x, s, r) / (i + 4), 0 * x),
    "jit": lambda x, s, r: jax.jit(passed)(jax.jit(passed)(x, s, r), r, s),
    "remat": lambda x, s, r: jax.checkpoint(passed)(jax.checkpoint(passed)(x, s, r), r, s),
    "custom": lambda x, s, r: passed(rounded(4 * clipped(x)), s, r),
}


@pytest.mark.parametrize("name", CONTROL)
def test_control(name):
    check(with_gradients(CONTROL[name]), X, SENDERS, RECEIVERS, devices=[2 + len(name) % 6])


def test_while_loops_and_a_solver():
    def settle(u):
        return lax.while_loop(lambda u: abs(u).max() < 50, smooth, u)

    check(settle, U)
    check(with_gradients(lambda u: jax.scipy.sparse.linalg.cg(smooth, u, maxiter=8)[0]), U)


@pytest.mark.parametrize(
    "dtype",
    [
        "float64",
        "complex64",
        "complex128",
        "bfloat16",
        "float16",
        "float8_e4m3fn",
        "int8",
        "uint64",
        "bool",
    ],
)
def test_dtypes(dtype):
    def function(x, s, r):
        x = x.astype(dtype)
        y = jnp.roll(x[s], 1, 0)
        most = y.real.max(0), ops.segment_max(y.real, r, N)[r], y[7]
        return y, most, y.sum(0) if y.dtype.itemsize > 2 else y.any()

    with jax.enable_x64():
        tolerance = 1e-12 if dtype in ("float64", "complex128") else 2e-5
        check(function, 3 * X.astype(np.float64), SENDERS, RECEIVERS, tolerance=tolerance)


def test_a_nan_wins_a_maximum():
    u = U.copy()
    u[0, 15, 2, 1] = u[0, 20, 2, 1] = np.nan
    check(lambda u: [f(smooth(u), 1) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin)], u)


@pytest.mark.parametrize(
    ("operation", "function"),
    [
        ("fft", lambda u: smooth(jnp.fft.fft(smooth(u)).real)),
        ("sort", lambda u: jnp.sort(smooth(u))),
        ("cumsum", lambda u: smooth(smooth(u).cumsum(1))),
        ("dot_general", lambda u: jnp.tanh(smooth(u).T @ smooth(u))),
        ("gather", lambda u: smooth(u)[:, (9 * u[0]).astype(int)]),
    ],
)
def test_what_cannot_be_split_runs_whole(operation, function):
    check(function, normal(1, 200), whole=[operation])
