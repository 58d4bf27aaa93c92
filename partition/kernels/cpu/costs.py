"""What the products cost on a CPU."""

from partition.kernels.portable.costs import PortableCosts
from partition.kernels.protocol import ProductSizes, Workspace

_LEAST_BATCH = 4  # with which the native kernel is as quick as XLA's convolution


class NativeCosts(PortableCosts):
    window_passes = 0.05  # fitted to measured steps: caches serve most reads

    def convolves(self, batch: int, spare: float) -> bool:
        return batch * spare < _LEAST_BATCH and super().convolves(batch, spare)

    def workspace(self, product: ProductSizes) -> Workspace:
        """Each thread's fits its cache."""
        return Workspace()
