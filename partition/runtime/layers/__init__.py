"""What each kind of layer computes on one device, once its inputs have been fetched."""

# Each of these registers its layers with `compute`.
from partition.runtime.layers import (  # noqa: F401
    custom,
    graphs,
    loops,
    norms,
    pointwise,
    pools,
    products,
    values,
)
from partition.runtime.layers.context import LayerContext, compute

__all__ = ["LayerContext", "compute"]
