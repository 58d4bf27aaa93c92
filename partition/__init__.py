"""Train locally connected networks fast, on one device or many.

The exports load on first use, so that describing and planning a model never waits for JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from partition.dsl import *  # noqa: F403
    from partition.interop import *  # noqa: F403
    from partition.planning import *  # noqa: F403
    from partition.runtime import *  # noqa: F403
    from partition.tracing import *  # noqa: F403
    from partition.training import *  # noqa: F403

_EXPORTS = {
    "dsl": """
        Activation Add Aggregate AvgPool BatchNorm Concat Constant Conv ConvTranspose Custom Dense
        Dropout EdgeSoftmax Flatten Gather GlobalPool GraphInput GroupNorm Input L2Pool LayerNorm
        Linear Local LocalContrastNorm LocalTranspose Map MaxPool Model Multiply Parameter Propagate
        Rescale Reshape Scan Sparse Upsample Weight edge_matrix sequential""",
    "interop": "from_flax from_keras read_graph to_flax",
    "planning": "Hardware Plan plan",
    "runtime": "Network load use_cpu_devices",
    "tracing": "split trace",
    "training": "ClusterError DiLoCo Downpour Sandblaster Sync ftrl lazy train",
}
_PACKAGES = {name: package for package, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_PACKAGES)


def __getattr__(name: str) -> object:
    if name not in _PACKAGES:
        raise AttributeError(f"module 'partition' has no attribute {name!r}")
    return getattr(import_module(f"partition.{_PACKAGES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
