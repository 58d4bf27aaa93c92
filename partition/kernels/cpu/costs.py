"""What the products cost on a CPU."""

from partition.kernels.portable.costs import PortableCosts
from partition.kernels.protocol import ProductSizes, Workspace


class NativeCosts(PortableCosts):
    window_passes = 0.05  # fitted to measured steps: caches serve most reads

    def convolves(self, product: ProductSizes, axes: int, spare: float) -> bool:
        return False

    def workspace(self, product: ProductSizes) -> Workspace:
        """Each thread's fits its cache."""
        return Workspace()
