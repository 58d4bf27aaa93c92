"""FTRL-Proximal, as an Optax transformation."""

import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from partition.errors import UsageError


class FtrlState(NamedTuple):
    z: Any
    n: Any  # the sums of the gradients' squares


def ftrl(learning_rate: float, *, l1: float = 0, l2: float = 0) -> optax.GradientTransformation:
    """FTRL-Proximal (McMahan et al. 2013, Algorithm 1, with β = 0). For each weight w:

        z += g − (√(n + g²) − √n) / learning_rate × w
        n += g²
        w = 0 if |z| ≤ l1, and otherwise −(z − sign(z) l1) / (√n / learning_rate + l2)

    A weight keeps its value while its gradient is zero. Without penalties it is Adagrad.
    """
    for name, value in {"learning_rate": learning_rate, "l1": l1, "l2": l2}.items():
        least = 1e-30 * (name == "learning_rate")
        if isinstance(value, jax.core.Tracer):  # from `optax.inject_hyperparams`
            continue
        value = value.item() if isinstance(value, jax.Array) and not value.ndim else value
        if not (isinstance(value, numbers.Real) and least <= value < math.inf):
            raise UsageError(
                f"ftrl: {name} is {value!r}; give a number, {'over 0' if least else '0 or more'}"
            )

    def init(weights: Any) -> FtrlState:
        return FtrlState(*(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)))

    def step(g: Any, z: Any, n: Any, w: Any) -> tuple[Any, Any, Any]:
        moves, total = g * g > 0, n + g * g
        root = jnp.sqrt(jnp.where(moves, total, 1))
        growth = g * g / (root + jnp.sqrt(n))  # the difference of the roots would cancel
        z = jnp.where(moves, z + g - growth / learning_rate * w, z)
        new = (jnp.clip(z, -l1, l1) - z) / (root / learning_rate + l2)
        return jnp.where(moves, new - w, g * 0), z, total

    def update(gradient: Any, state: FtrlState, params: Any = None) -> tuple[Any, FtrlState]:
        if params is None:
            raise UsageError("ftrl needs the weights; call update(gradient, state, params)")
        structure: Any = jax.tree.structure(gradient)
        results = [*map(step, *map(structure.flatten_up_to, (gradient, *state, params)))]
        updates, z, n = (structure.unflatten([each[i] for each in results]) for i in range(3))
        return updates, FtrlState(z, n)

    return optax.GradientTransformation(init, update)
