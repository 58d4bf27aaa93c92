"""The portable kernel's blocks, and what they cost."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from partition.hardware.chips import CHIPS, Chip
from partition.kernels.protocol import ProductSizes, Workspace

_MOST_SPARE = 2.5  # parts of unlike shapes, as on three devices, need a box of twice their size


def graph_block(chip: Chip, connections: int, channels: int, features: int, batch: int) -> int:
    """The connections in a block, so that a hub costs no more than its own."""
    return chip.block(connections, channels + features, max(batch, features))


def propagation_block(chip: Chip, connections: int, features: int, batch: int) -> int:
    return chip.block(connections, 2 * features, batch)


@dataclass(frozen=True)
class PortableCosts:
    chip: Chip
    window_passes = 2.0  # patches are written out, and read again

    def convolves(self, product: ProductSizes, axes: int, spare: float) -> bool:
        """On a CPU it was measured to win only for few examples with many features."""
        suits_cpu = axes <= 2 and product.features >= 32 and product.batch * spare < 4
        return spare <= _MOST_SPARE and (suits_cpu or self.chip != CHIPS["cpu"])

    def schedules(self, product: ProductSizes) -> dict[str, tuple[int, Callable[..., Any]]]:
        return {}

    def workspace(self, product: ProductSizes) -> Workspace:
        """One block: its patches, and their weights or those weights' gradient."""
        chip, (sites, _, connections, channels, features, batch, *_) = self.chip, product
        columns = max(batch, features)
        if product.ragged:
            size = graph_block(chip, connections, channels, features, batch)
            values = size * chip.values(channels + features, columns)
            return Workspace(values, looped=size < connections)
        taps = connections // sites
        size = chip.block(sites, taps, channels, columns)
        weights = (size < sites and not product.shared) * chip.values(taps, channels, features)
        return Workspace(size * (chip.values(taps, channels, batch) + weights), looped=size < sites)
