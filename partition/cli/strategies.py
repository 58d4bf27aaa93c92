"""A strategy and an optimiser from the flags of `partition train`."""

import math
from dataclasses import fields
from typing import Any

import optax

from partition.errors import UsageError, check_name
from partition.training import Sandblaster, lazy
from partition.training.optimizer.named import named_optimizer
from partition.training.strategies import STRATEGIES, Strategy
from partition.training.strategies.diloco import nesterov

_EPOCHS, _ITERATIONS = 10, 100
_OUTER = {"outer_learning_rate": "rate", "outer_momentum": "momentum"}


def choose_strategy(name: str, replicas: int, **options: Any) -> Strategy:
    """An option that is None was not given."""
    check_name("--strategy", name, STRATEGIES)
    owners = {field.name: owner for owner, kind in STRATEGIES.items() for field in fields(kind)}
    owners |= dict.fromkeys(_OUTER, "diloco")
    given = {option: value for option, value in options.items() if value is not None}
    for option in given:
        if owners[option] != name:
            flag = ("--no-" if given[option] is False else "--") + option.replace("_", "-")
            raise UsageError(
                f"{flag} is an option of --strategy {owners[option]}, but the strategy is {name}; "
                "change one or the other"
            )
    if outer := {_OUTER[option]: given.pop(option) for option in _OUTER.keys() & given.keys()}:
        if not 0 < outer.get("rate", 1) < math.inf:
            raise UsageError(f"--outer-learning-rate is {outer['rate']}; give a positive one")
        if not 0 <= outer.get("momentum", 0) < 1:
            raise UsageError(f"--outer-momentum is {outer['momentum']}; give 0 or more, below 1")
        given["outer_optimizer"] = nesterov(**outer)
    return STRATEGIES[name](replicas, **given)


def optimizer_and_epochs(
    strategy: Strategy,
    name: str | None,
    rate: float | None,
    usual: dict[str, Any],
    *,
    is_lazy: bool = False,
    **penalties: float | None,
) -> tuple[optax.GradientTransformation | None, int]:
    """`usual` is what a zoo model trains well with. The epochs apply if --epochs is not given."""
    given = {flag: value for flag, value in penalties.items() if value is not None}
    if given and name != "ftrl":
        raise UsageError(
            f"--{min(given)} is an option of --optimizer ftrl; add that, or leave it out"
        )
    if isinstance(strategy, Sandblaster):
        flags = {"--optimizer": name, "--learning-rate": rate, "--lazy": is_lazy or None}
        if flag := next((flag for flag, value in flags.items() if value is not None), None):
            raise UsageError(
                f"--strategy sandblaster runs L-BFGS and takes no {flag}; leave it out"
            )
        return None, _ITERATIONS
    own = usual.get("optimizer", "adagrad")
    if name in (None, own) and rate is None:
        rate = usual.get("learning_rate")
    optimizer = named_optimizer(own if name is None else name, rate, **given)
    return lazy(optimizer) if is_lazy else optimizer, usual.get("epochs", _EPOCHS)
