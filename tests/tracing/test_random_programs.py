"""Seeded chains of JAX's operations, on any axes, give what `jax.jit` gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from as_jit import check, normal, with_gradients
from jax import lax


def an_operation(random, x, earlier):
    """Of an array with up to four axes. Each keeps the values near one."""
    a, n = (a := int(random.integers(x.ndim))), x.shape[a]

    def number(low, high):
        return int(random.integers(low, high))

    def on_axis(value, others):
        return [value if i == a else others for i in range(x.ndim)]

    def convolve():
        rows = jnp.moveaxis(x, a, -1)
        size, gap = number(1, 5), number(1, 3)
        pads = [(number(0, 4), size * 2)]
        kernel = jnp.sin(jnp.arange(size) + x.mean()).reshape(1, 1, -1) / 2
        y = lax.conv_general_dilated(
            rows.reshape(-1, 1, n), kernel, [number(1, 4)], pads, [gap], [number(1, 3)]
        )
        return jnp.moveaxis(y.reshape(*rows.shape[:-1], -1), -1, a)

    def pool():
        start, how = [(-np.inf, lax.max), (0.0, lax.add)][number(0, 2)]
        return (
            lax.reduce_window(
                x, start, how, on_axis(number(1, 4), 1), on_axis(number(1, 3), 1), "SAME"
            )
            / 2
        )

    def scatter():
        count = number(1, 200)
        at = jnp.zeros(np.where(np.arange(x.ndim) == a, count, x.shape)).at[
            (*[slice(None)] * a, random.integers(-2, count + 2, n))
        ]
        return jnp.tanh(getattr(at, random.choice(["add", "max", "min", "set"]))(x))

    def reshape():
        if x.ndim > 1 and a and number(0, 2):
            return lax.collapse(x, a - 1, a + 1)
        factor = next((k for k in (2, 3, 5) if n % k == 0 and x.ndim < 4), None)
        return (
            x.reshape(*x.shape[:a], *random.permutation([factor, n // factor]), *x.shape[a + 1 :])
            if factor
            else x.T
        )

    def loop():
        shift = number(1, 3)
        return lax.fori_loop(0, 2, lambda i, y: jnp.sin(jnp.roll(y, shift, a) + x + i), x)

    alike = [y for y in earlier if y.shape == x.shape]
    operations = [
        convolve,
        pool,
        scatter,
        reshape,
        loop,
        lambda: jnp.sin(x) * alike[number(0, len(alike))],
        lambda: x - x.mean(a, keepdims=True) + jax.nn.logsumexp(x, a, keepdims=True) / 9,
        lambda: x.transpose(random.permutation(x.ndim)),
        lambda: jnp.roll(x, number(-n, n), a),
        lambda: jnp.flip(x, a),
        lambda: lax.slice_in_dim(x, number(0, n // 4 + 1), n, number(1, 3), a),
        lambda: lax.pad(
            x, 0.5, on_axis((number(-(n // 4), 3), number(0, 3), number(0, 2)), (0, 0, 0))
        ),
        lambda: jnp.pad(
            x, on_axis((number(0, 3), number(0, 3)), (0, 0)), random.choice(["wrap", "edge"])
        ),
        lambda: jnp.concatenate([x, alike[0]], a),
        lambda: jnp.take(
            x, random.integers(-n, n + 2, number(1, 200)), a, mode="fill", fill_value=0.5
        ),
        lambda: jnp.take_along_axis(x, random.integers(0, n, x.shape), a),
        lambda: lax.dynamic_slice_in_dim(x, (earlier[0].ravel()[0] > 0) * 2, max(n - 2, 1), a),
        lambda: x.at[(*[slice(None)] * a, number(0, n))].set(0.3),
        lambda: jnp.moveaxis(jnp.tensordot(x, normal(n, number(2, 30)) / n**0.5, (a, 0)), -1, a),
        lambda: jnp.cumsum(x, a) / n,
        lambda: jnp.fft.fft(x, axis=a).real / n,
        lambda: jax.image.resize(
            x, np.where(np.arange(x.ndim) == a, number(2, 60), x.shape), "linear"
        ),
        lambda: x + jax.random.uniform(jax.random.key(number(0, 9)), x.shape),
        lambda: x * lax.broadcasted_iota(x.dtype, x.shape, a) / n,
        lambda: lax.cond(earlier[0].sum() > 0, lambda: jnp.flip(x, a), lambda: jnp.cos(x)),
    ]
    return operations[number(0, len(operations))]()


def a_program(seed):
    def program(x):
        random, values = np.random.default_rng(seed), [x]
        values.append(x + jnp.roll(x, 1, seed % x.ndim))
        while len(values) < 9:
            y = an_operation(random, values[-1], values)
            values += [y] * (y.size < 40_000)
        return values[-1], values[4]

    random = np.random.default_rng(seed)
    shape = [random.integers(130, 160), *random.integers(2, 12, seed % 3)]
    return program, normal(*random.permutation(shape), seed=seed, dtype=np.float64)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(
            seed, marks=[pytest.mark.slow] * (seed >= 6) + [pytest.mark.sweep] * (seed >= 24)
        )
        for seed in range(400)
    ],
)
def test_random_programs(seed):
    program, x = a_program(seed)
    with jax.enable_x64():
        check(with_gradients(program), x, devices=[2 + seed % 6], whole=None, tolerance=1e-6)
