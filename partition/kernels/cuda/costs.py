"""What the CUDA kernels cost."""

from collections.abc import Callable
from typing import Any

from partition.kernels.cuda.schedule import schedule, schedule_size
from partition.kernels.portable.costs import PortableCosts
from partition.kernels.protocol import ProductSizes, Workspace


def suits_shared(features: int, batch: int) -> bool:
    """Whether a kernel that all sites share is cheaper to read for each than its patches are."""
    return batch >= features


class CudaCosts(PortableCosts):
    window_passes = 0  # shared memory and the cache serve them

    def schedules(self, product: ProductSizes) -> dict[str, tuple[int, Callable[..., Any]]]:
        return {
            "by_output": (schedule_size(product.sites, product.connections), schedule),
            "by_input": (schedule_size(product.inputs, product.connections), _by_input),
        }

    def workspace(self, product: ProductSizes) -> Workspace:
        """An input that is laid out anew, once. A shared kernel's gradient needs patches."""
        if product.shared:
            return super().workspace(product)
        return Workspace(product.batch_first * product.inputs * product.channels * product.batch)


def _by_input(targets: Any, sources: Any, sites: int, inputs: int) -> Any:
    return schedule(sources, targets, inputs, sites)
