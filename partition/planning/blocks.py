"""What the portable kernel holds for a layer's product on an accelerator."""

from typing import NamedTuple

from partition.chips import Chip
from partition.dsl import Conv, Local, LocalTranspose, Sparse
from partition.planning.placement import Placement


class Blocks(NamedTuple):
    values: int = 0  # of one block: its patches, and their weights or those weights' gradient
    several: bool = False


def blocks(place: Placement, batch: int, chip: Chip) -> Blocks:
    node, link = place.node, place.links[0]
    channels, features = place.source.features, node.features // place.groups
    if isinstance(node.layer, Sparse):
        count, site = place.connections.size, (channels + features, max(batch, features))
        size = chip.block(count, *site)
        return Blocks(size * chip.values(*site), size < count)
    if isinstance(node.layer, LocalTranspose) and place.inner:
        link, channels, features = place.inner, features, channels
    elif not isinstance(node.layer, Local | Conv):
        return Blocks()
    count, taps = link.readers.size, int(link.selective.size)
    size = chip.block(count, taps, channels, max(batch, features))
    sliced = size < count and not isinstance(node.layer, Conv)
    each = chip.values(taps, channels, batch) + sliced * chip.values(taps, channels, features)
    return Blocks(size * each, size < count)
