"""Lets a step update its weights where they lie.

A layer's backward pass reads its weights for the input's gradient. XLA orders only what depends on
each other, so it would copy all weights in every step, to keep them from their own update.
"""

from typing import Any

import jax
from jax import Array

from partition.kernels.forms import linear
from partition.kernels.order import after
from partition.kernels.tangents import filled, moves, with_tangent

_LEAST_VALUES = 1 << 14  # a smaller copy costs less than the wait


def read_before_update(x: Array, weights: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
    """Both as they are, but such that the weights' gradients depend on that of x."""
    large = {name: w for name, w in weights.items() if w.size >= _LEAST_VALUES}
    if not large:
        return x, weights
    x, large = _ordered(x, large)
    return x, weights | large


def _tangent(_: Any, operands: Any, tangents: Any) -> Any:
    return (
        linear(lambda same: same, _backward, filled(tangents, operands))
        if moves(tangents[0])
        else tangents
    )


@with_tangent(_tangent)
def _ordered(x: Array, weights: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
    return x, weights


def _backward(gradients: Any) -> Any:
    dx, dw = gradients
    return dx, jax.tree.map(lambda g: after(dx, g), dw)
