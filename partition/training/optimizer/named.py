"""Optimisers by name, each with a learning rate that is a fair first try."""

import math
from functools import partial

import optax

from partition.errors import UsageError, check_name
from partition.training.optimizer.ftrl import ftrl

_OPTIMIZERS = {
    # Optax's default accumulator, 0.1, dwarfs the small gradients of unshared weights.
    "adagrad": (partial(optax.adagrad, initial_accumulator_value=1e-6), 0.02),
    "adam": (optax.adam, 0.001),
    "adamw": (optax.adamw, 0.001),
    "ftrl": (ftrl, 0.1),
    "momentum": (partial(optax.sgd, momentum=0.9), 0.02),
    "rmsprop": (optax.rmsprop, 0.001),
    "sgd": (optax.sgd, 0.1),
}


def named_optimizer(
    name: str = "adagrad", learning_rate: float | None = None, **options: float
) -> optax.GradientTransformation:
    check_name("optimizer", name, _OPTIMIZERS)
    make, usual = _OPTIMIZERS[name]
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise UsageError(
            f"the learning rate is {learning_rate}; give a positive one, such as {usual}"
        )
    return make(learning_rate or usual, **options)
