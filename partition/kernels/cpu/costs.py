"""What the products cost on a CPU."""

from partition.kernels.portable.costs import PortableCosts
from partition.kernels.protocol import ProductSizes, Workspace

_LEAST_BATCH = 4  # with which the native kernel is as quick as XLA's convolution


class NativeCosts(PortableCosts):
    window_passes = 0.05  # fitted to measured steps: caches serve most reads

    def convolves(self, product: ProductSizes) -> bool:
        return product.batch < _LEAST_BATCH

    def workspace(self, product: ProductSizes) -> Workspace:
        """Each thread's fits its cache."""
        return Workspace()
