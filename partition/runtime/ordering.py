"""Lets a step update its weights where they lie.

A layer's backward pass reads its weights for the input's gradient. XLA orders only what depends on
each other, so it would copy all weights in every step, to keep them from their own update.
"""

from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from partition.kernels.order import after

_LEAST_VALUES = 1 << 14  # a smaller copy costs less than the wait


def read_before_update(x: Array, weights: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
    """Both as they are, but such that the weights' gradients depend on that of x."""
    large = {name: w for name, w in weights.items() if w.size >= _LEAST_VALUES}
    if not large:
        return x, weights
    x, large = _ordered(x, large)
    return x, weights | large


@jax.custom_vjp
def _ordered(x: Array, weights: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
    return x, weights


def _forward(x: Any, weights: Any) -> tuple[Any, Any]:
    return custom_vjp_primal_tree_values((x, weights)), () if x.perturbed else None


def _backward(wanted: Any, gradients: Any) -> Any:
    dx, dw = jax.tree.map(lambda g: None if isinstance(g, SymbolicZero) else g, gradients)
    if wanted is None or dx is None:
        return None, dw
    return dx, jax.tree.map(lambda g: after(dx, g), dw)


_ordered.defvjp(_forward, _backward, symbolic_zeros=True)
