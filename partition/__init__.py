"""Train locally connected networks fast, on one device or many.

The exports load on first use, so that describing and planning a model never waits for JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from partition.dsl import (
        Activation,
        Add,
        Aggregate,
        AvgPool,
        BatchNorm,
        Concat,
        Constant,
        Conv,
        Custom,
        Dense,
        Dropout,
        EdgeSoftmax,
        Flatten,
        Gather,
        Input,
        L2Pool,
        LayerNorm,
        Linear,
        Local,
        LocalContrastNorm,
        LocalTranspose,
        Map,
        MaxPool,
        Model,
        Multiply,
        Parameter,
        Propagate,
        Rescale,
        Scan,
        Sparse,
        Weight,
        edge_matrix,
        sequential,
    )
    from partition.interop import from_flax, from_keras, read_graph, to_flax
    from partition.plans import Hardware, Plan, plan
    from partition.runtime import Network, load, use_cpu_devices
    from partition.training import ClusterError, Downpour, Sandblaster, Sync, ftrl, lazy, train

__all__ = [
    "Activation",
    "Add",
    "Aggregate",
    "AvgPool",
    "BatchNorm",
    "ClusterError",
    "Concat",
    "Constant",
    "Conv",
    "Custom",
    "Dense",
    "Downpour",
    "Dropout",
    "EdgeSoftmax",
    "Flatten",
    "Gather",
    "Hardware",
    "Input",
    "L2Pool",
    "LayerNorm",
    "Linear",
    "Local",
    "LocalContrastNorm",
    "LocalTranspose",
    "Map",
    "MaxPool",
    "Model",
    "Multiply",
    "Network",
    "Parameter",
    "Plan",
    "Propagate",
    "Rescale",
    "Sandblaster",
    "Scan",
    "Sparse",
    "Sync",
    "Weight",
    "edge_matrix",
    "from_flax",
    "from_keras",
    "ftrl",
    "lazy",
    "load",
    "plan",
    "read_graph",
    "sequential",
    "to_flax",
    "train",
    "use_cpu_devices",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'partition' has no attribute {name!r}")
    lightest_first = "dsl", "plans", "interop", "runtime", "training"
    packages = (import_module(f"partition.{package}") for package in lightest_first)
    return next(getattr(package, name) for package in packages if name in package.__all__)


def __dir__() -> list[str]:
    return __all__
