"""Tells a user's functions apart by their results on fixed inputs, since code is never saved."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np

from partition.dsl.arguments import JaxFunction
from partition.errors import UsageError
from partition.ir.connectivity import Edges, Window
from partition.ir.dataflow import LayerNode
from partition.primitives import EachRow, ReduceWith
from partition.primitives.deferred import jax, jnp

Draw = Callable[..., Any]  # gives an array of the shape that its arguments are
Trial = Callable[[Draw], Any]  # calls a function on drawn arrays

# Saved files depend on these, and on the order in which arrays are drawn.
_SIGNS = (1,), (-1,), (1, -1)  # not only mixed, or a sum of logarithms would always be NaN
_CASES = (0.0, (1,)), *product((1e-4, 1e-2, 0.3, 1.0, 3.0, 10.0, 1e2, 1e4), _SIGNS)
_TOLERANCE = 1e-4


def trials(node: LayerNode) -> dict[str, Trial]:
    """For each of a layer's arguments that is a function of the user's."""
    y, activation = node.result, getattr(node.layer, "activation", None)
    if y.code:
        return {"function": lambda _: y.code.behaviour}
    if isinstance(y, ReduceWith):
        return {"function": partial(_one_site, y)}
    if isinstance(y, EachRow):
        widths = [x.sites if i in y.vectors else x.features for i, x in enumerate(y.operands)]
        return {"function": lambda draw: y.function(*map(draw, widths))}
    own = callable(activation) and not isinstance(activation, JaxFunction)
    return {"activation": elementwise(activation)} if own else {}


def elementwise(function: Any) -> Trial:
    return lambda draw: function(draw(16, 1, 1))


def check_elementwise(activation: Any) -> None:
    """Refuses an activation whose result for some values changes with the others. Its argument
    holds one device's sites and all examples, in an order that only the plan knows."""

    def changes(draw: Draw) -> Any:
        x, kept = draw(3, 3, 3), np.indices((3, 3, 3)).max(0) < 2
        a, b = activation(x), activation(jnp.where(kept, x, draw(3, 3, 3)))
        return kept & (a != b) & ~(jnp.isnan(a) & jnp.isnan(b))

    own = callable(activation) and not isinstance(activation, JaxFunction)
    if own and np.any(_results(changes, np.float32) or ()):
        raise UsageError(
            "its activation is not elementwise, since one value's result depends on the others; "
            "put pt.Map(function) after the layer for a function of one site's features, or apply "
            "it to the network's output"
        )


def _one_site(y: ReduceWith, draw: Draw) -> Any:
    reads = y.connectivity
    assert isinstance(reads, Window | Edges)
    if isinstance(reads, Window):
        count = reads.size
    else:  # a graph's sites are padded to a power of two
        degree = max(reads.degrees.min(), min(reads.degrees.max(), 16), 1)
        count = 1 << int(degree - 1).bit_length()
    weights = {
        name: draw(*[count] * (param.per == "connection"), *param.shape)
        for name, param in sorted(y.params.items())
    }
    x = draw(count, y.source.features)
    mask = (abs(draw(count)) >= 0) & (np.arange(count) != 1)  # an array of JAX's, with a gap
    return y.function(weights, x * mask[:, None], mask)


def behaviour(trial: Trial) -> list[list[float]] | None:
    """Two numbers for each case: a weighted sum of the finite results, and a code of the others.
    None if the function fails, which is reported when it is run."""
    results = _results(trial, np.float32)
    return [[float(f"{_weighted(y):.8g}"), _code(y)] for y in results] if results else None


def difference(trial: Trial, saved: Sequence[Sequence[float]]) -> str | None:
    """In words, if a function does not have a saved behaviour to within its own rounding."""
    if not (results := _results(trial, np.float32)):
        return "it fails on inputs that the other took"
    sizes = np.array([_size(y) for y in results])
    usual = np.median(sizes[sizes > 0]) if sizes.any() else 0
    allowed = _TOLERANCE * (sizes + usual / 100)
    gaps = np.array([abs(_weighted(y) - x) for y, (x, _) in zip(results, saved, strict=True)])
    wrong = (gaps > allowed) | [_code(y) != x for y, (_, x) in zip(results, saved, strict=True)]
    # Where digits cancel, another JAX or CPU rounds differently. float64 shows by how much.
    if wrong.any() and (exact := _results(trial, np.float64)):
        pairs = [*zip(results, exact, strict=True)]
        errors = np.array([_size(_finite(y) - _finite(z)) for y, z in pairs])
        if (errors <= allowed).mean() > 1 / 3:  # or it is another function in float64
            unstable = (errors > allowed / 10) | [_code(y) != _code(z) for y, z in pairs]
            wrong &= ~unstable
    if not wrong.any():
        return None
    scale, signs = _CASES[min(np.flatnonzero(wrong), key=lambda i: abs(_CASES[i][0] - 1))]
    return f"their results differ for inputs of about {'±' * (len(signs) > 1)}{scale * signs[0]:g}"


def _results(trial: Trial, dtype: Any) -> list[np.ndarray] | None:
    def run() -> Iterator[np.ndarray]:
        def draw(scale: float, signs: Any, *shape: int) -> Any:
            values = scale * random.uniform(0.3, 1.7, shape) * random.choice(signs, shape)
            return jax.numpy.asarray(values.astype(np.float32).astype(dtype))

        random = np.random.RandomState(0)  # whose numbers NumPy never changes
        with (
            jax.default_device(_device()),
            jax.default_matmul_precision("highest"),
            jax.enable_x64(dtype == np.float64 or jax.config.values["jax_enable_x64"]),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            for case in _CASES:
                yield np.asarray(trial(partial(draw, *case)), np.float64).ravel()

    # A new thread is outside any trace or mesh that the caller is in.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(1) as pool:
        done = pool.submit(lambda: [*run()])
        return None if done.exception() else done.result()


@cache
def _device() -> Any:
    """Not one of JAX's own: once those have started, the CPU can no longer be divided."""
    from jaxlib import xla_client

    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]


def _finite(y: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(y), y, 0)


def _size(y: np.ndarray) -> float:
    return float(np.hypot.reduce(_finite(y), initial=0))


def _weighted(y: np.ndarray) -> float:
    return float(_finite(y) @ np.random.RandomState(1).uniform(-1, 1, len(y)))


def _code(y: np.ndarray) -> int:
    return int((np.isnan(y) + 2 * np.isposinf(y) + 3 * np.isneginf(y)) @ np.arange(1, len(y) + 1))
