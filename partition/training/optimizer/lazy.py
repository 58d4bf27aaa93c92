"""An optimiser that skips the rows of a sparse input's kernel that a batch does not touch."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.ad_checkpoint import checkpoint_name

from partition.errors import UsageError
from partition.training.optimizer.calling import check_optimizer, holds, taking_loss
from partition.training.optimizer.states import place_of


def lazy(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """In `pt.train`, updates only the rows of a sparse input's kernel that a batch touches, and
    only their state, like PyTorch's `SparseAdam`. All other weights get `optimizer` as it is.

    A step then costs what its batch touches, but momentum and weight decay pause for the other
    rows, so the result is not that of a dense input. SGD, Adagrad and FTRL do not need it.
    """
    check_optimizer("lazy: optimizer", optimizer)
    inner = taking_loss(optimizer)

    def init(weights: Any) -> Any:
        if holds(state := inner.init(weights), optax.MultiStepsState, optax.ApplyEvery):
            raise UsageError(
                "lazy: the optimiser saves up gradients for a later step, as optax.MultiSteps "
                "does, and would lose the rows that this step does not touch; raise the batch "
                "size instead, or leave out pt.lazy"
            )
        return state

    def update(gradient: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        result = inner.update(gradient, state, params, **extra)
        idle = jax.tree.map(jnp.zeros_like, result[0]), state
        return jax.tree.map_with_path(_where_touched, result, idle)

    return optax.GradientTransformationExtraArgs(init, update)


def mark_of(layer: str) -> str:
    return f"touched rows of {layer}"


def _where_touched(path: Any, new: Any, old: Any) -> Any:
    """Training shows the optimiser only touched rows, so this is always `new`. The mark tells
    `idle` what becomes of the others, whatever transformations surround this one."""
    layer, name = place_of(path)
    if name != "kernel" or jnp.ndim(new) != 2:
        return new
    return jnp.where(checkpoint_name(jnp.bool_(True), mark_of(layer)), new, old)
