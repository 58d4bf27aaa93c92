"""Training calls every optimiser as `update(gradient, state, weights, value=loss)`."""

import inspect
from typing import Any

import jax
import optax

from partition.errors import UsageError


def check_optimizer(place: str, given: Any) -> None:
    if not (hasattr(given, "init") and hasattr(given, "update")):
        raise UsageError(f"{place} is {given!r}; give one from Optax, such as optax.adam(1e-3)")


def taking_loss(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Its signature decides, and not its type, which `optax.MultiSteps` does not have."""
    arguments = inspect.signature(optimizer.update).parameters
    if "value" in arguments or any(x.kind is x.VAR_KEYWORD for x in arguments.values()):
        return optimizer

    def update(gradient: Any, state: Any, params: Any = None, **_: Any) -> Any:
        return optimizer.update(gradient, state, params)

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def holds(state: Any, *kinds: type) -> bool:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds))
    return any(isinstance(node, kinds) for node in nodes)


def refusal(place: str, error: Exception) -> UsageError:
    """For an optimiser that raised the error when it was called so."""
    if isinstance(error, UsageError):
        return error
    fix = "give one that needs no more, and whose masks and labels follow get_weights()"
    if "value_fn" in str(error):
        fix = "for L-BFGS with a line search, use strategy=pt.Sandblaster(replicas)"
    elif "'fast'" in str(error):
        fix = "optax.lookahead needs two sets of weights, so give its inner optimiser alone"
    return UsageError(
        f"{place} cannot take a step from the gradient, the weights and the loss "
        f"({type(error).__name__}: {error}); {fix}"
    )
