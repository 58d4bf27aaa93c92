"""Train locally connected networks fast, on one device or many.

The exports load on first use, so that describing and planning a model never waits for JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from partition.dsl import AvgPool, Dense, Input, Local, MaxPool, Model, Rescale, sequential
    from partition.planning import Plan, plan
    from partition.runtime import Network, load, use_cpu_devices
    from partition.training import Downpour, Sync, train

__all__ = [
    "AvgPool",
    "Dense",
    "Downpour",
    "Input",
    "Local",
    "MaxPool",
    "Model",
    "Network",
    "Plan",
    "Rescale",
    "Sync",
    "load",
    "plan",
    "sequential",
    "train",
    "use_cpu_devices",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'partition' has no attribute {name!r}")
    packages = (import_module(f"partition.{p}") for p in ("dsl", "planning", "runtime", "training"))
    return next(getattr(package, name) for package in packages if name in package.__all__)


def __dir__() -> list[str]:
    return __all__
