"""A layer norm of each row. The output and its gradient are kernels; other derivatives are JAX's.

XLA's CPU would make several arrays of the rows' size for this, and hold them all step long.
"""

from functools import partial
from typing import Any

import jax
from jax import Array

from partition.kernels.choice import KernelBackend
from partition.kernels.forms import linear
from partition.kernels.portable import norms as formulas
from partition.kernels.tangents import filled, with_tangent
from partition.kernels.varying import vary_alike


def row_norm(backend: KernelBackend, epsilon: float, x: Array, scale: Array, bias: Array) -> Array:
    """Of `x[row, feature]`."""
    return _forward(backend, epsilon, *vary_alike(x, scale, bias))


def _by_formula(formula: Any, epsilon: float, tangents: Any, *operands: Array) -> Any:
    return jax.jvp(partial(formula, epsilon=epsilon), operands, tangents)[1]


def _tangent(backend: KernelBackend, epsilon: float, y: Array, operands: Any, tangents: Any) -> Any:
    def back(dy: Array, x: Array, scale: Array, _: Array) -> Any:
        return _backward(backend, epsilon, x, scale, dy)

    there = partial(_by_formula, formulas.row_norm, epsilon)
    return linear(there, back, filled(tangents, operands), *operands)


@with_tangent(_tangent, static=2)
def _forward(backend: KernelBackend, epsilon: float, *operands: Array) -> Array:
    return backend.run("row_norm", *operands, epsilon=epsilon)


def _second(_: KernelBackend, epsilon: float, results: Any, operands: Any, tangents: Any) -> Any:
    return _by_formula(formulas.row_norm_gradient, epsilon, filled(tangents, operands), *operands)


@with_tangent(_second, static=2)
def _backward(backend: KernelBackend, epsilon: float, *operands: Array) -> tuple[Array, ...]:
    return backend.run("row_norm_gradient", *operands, epsilon=epsilon)
