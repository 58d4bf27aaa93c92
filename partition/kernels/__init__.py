"""The arithmetic of one device, on arrays `[site, feature, batch]`. Nothing here knows of plans.

A table `[sites, taps]` gives the input site under each tap of each output site, or -1 for none.
"""

from partition.kernels.choice import Kernel, choose_kernel
from partition.kernels.operations import local_product, max_pool, sum_pool, transpose
from partition.kernels.portable import add_at, take

__all__ = [
    "Kernel",
    "add_at",
    "choose_kernel",
    "local_product",
    "max_pool",
    "sum_pool",
    "take",
    "transpose",
]
