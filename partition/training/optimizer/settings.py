"""An optimiser's settings as plain data, so that a resumed run can tell what has changed.

Optax keeps them in closures, so they are read from its traced step.
"""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from partition.training.optimizer.dependence import equations, outline, trace

Hyperparameters = dict[str, Any]


def settings_of(optimizer: optax.GradientTransformation, weights: Any) -> Hyperparameters:
    traced = trace(optimizer, weights)
    written = (v.val for each in equations(traced) for v in each.invars if hasattr(v, "val"))
    scalars = (x for x in (*written, *traced.consts) if np.size(x) == 1)
    plain = (x for x in scalars if jnp.issubdtype(jnp.result_type(x), jnp.number))
    return {
        "numbers": sorted({f"{abs(np.asarray(x).item()):.6g}" for x in plain}, key=float),
        "digest": hashlib.sha256(repr(outline(traced)).encode()).hexdigest(),
        "versions": [jax.__version__, optax.__version__],
        "injected": _injected(optimizer, weights),
    }


def changes(before: Hyperparameters, now: Hyperparameters, what: str = "optimiser") -> str | None:
    """In words. Other versions of the libraries may trace the same optimiser otherwise."""
    new, old = (
        ", ".join([x for x in a["numbers"] if x not in b["numbers"]][:5])
        for a, b in ((now, before), (before, now))
    )
    if not (new or old):
        same = before["digest"] == now["digest"] or before["versions"] != now["versions"]
        return None if same else f"the {what}'s settings have changed"
    numbers = [f"now has {new}"] * bool(new) + [f"had {old}"] * bool(old)
    return f"the {what}'s settings have changed: it {', and '.join(numbers)}"


def _injected(optimizer: optax.GradientTransformation, weights: Any) -> dict[str, Any]:
    """The first values of those that `optax.inject_hyperparams` keeps in the state, by name."""

    def chosen() -> dict[str, Any]:
        state = optimizer.init(jax.tree.map(jnp.zeros_like, weights))
        named = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(state)}
        return {name: x for name, x in named.items() if ".hyperparams[" in name}

    found = jax.jit(chosen)() if jax.eval_shape(chosen) else {}
    return {name: np.asarray(x).tolist() for name, x in found.items()}
