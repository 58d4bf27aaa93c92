"""How a product is divided among blocks, as the constants with which a kernel is compiled."""

import math
from typing import NamedTuple

from partition.hardware.chips import even_block, padded
from partition.kernels.cuda.schedule import GROUP, groups

TF32, BFLOAT16, FLOAT32 = range(3)
THREADS = 32 * GROUP
_STAGE_FLOATS = 18 << 10  # three blocks then fit a multiprocessor of an H100, and two an A100's
_MOST_DEPTH = 16
_ENOUGH_BLOCKS = 132  # one for each multiprocessor of an H100


class Workload(NamedTuple):
    """A product as a kernel sees it. The input's gradient swaps both ends of each connection."""

    entry: str  # "sums" or "outer"
    rows: int
    connections: int
    channels: int
    features: int
    batch: int
    precision: int
    shared_taps: int = 0  # of one kernel that serves all sites
    transposed: bool = False
    rectify: bool = False


class Tile(NamedTuple):
    """In capitals, the names in the source."""

    entry: str
    channels: int
    features: int
    batch: int
    precision: int
    transposed: int
    biased: int
    rectify: int
    shared_taps: int
    width: int  # the examples that a warp takes at a time
    span: int  # likewise the features
    depth: int  # likewise the channels
    sites: int  # the inputs in a stage
    stride: int  # from line to line of a stage, such that lanes meet in no bank
    granule: int  # the floats in one copy
    ahead: int  # the steps whose weights a warp asks for at once

    @property
    def source(self) -> str:
        return self.entry

    @property
    def constants(self) -> dict[str, int]:
        return {name.upper(): n for name, n in self._asdict().items() if name != "entry"}

    @property
    def shared_bytes(self) -> int:
        return 4 * self.sites * self.depth * self.stride

    def grid(self, rows: int) -> int:
        other = self.batch / self.width if self.entry == "sums" else self.channels / self.depth
        return groups(rows) * math.ceil(self.features / self.span) * math.ceil(other)


class Untiled(NamedTuple):
    """A kernel that takes all its sizes as it runs."""

    source: str
    entry: str
    shared_bytes: int = 0

    @property
    def constants(self) -> dict[str, int]:
        return {}


Kernel = Tile | Untiled


def tiles(workload: Workload) -> list[Tile]:
    """Those worth timing, after the one that the rule prefers. All give the same bits."""
    if workload.entry == "outer":  # whole batches, as far as registers go
        shapes, others = [(128, 16), (128, 8)], [(64, 32)]
    else:  # a narrower tile reads the weights again, and so only wins if they are in the cache
        shapes, others = [(64, 32), (64, 16), (64, 8)], [(32, 16)]
    found = [_tile(workload, *shape) for shape in shapes]
    best = next((tile for tile in found if tile.grid(workload.rows) >= _ENOUGH_BLOCKS), found[-1])
    if workload.entry == "sums" and best.grid(workload.rows) < _ENOUGH_BLOCKS:
        others += [(32, 8), (16, 8)]
    if workload.entry == "sums" and best.span == 8:  # few weights a step, so more steps at once
        found.append(best._replace(ahead=8))
    return [*dict.fromkeys([best, *found, *(_tile(workload, *shape) for shape in others)])]


def _width(batch: int, most: int) -> int:
    return padded(even_block(batch, most), 16 if batch > 8 else 2)


def _tile(workload: Workload, most_width: int, most_span: int) -> Tile:
    sums = workload.entry == "sums"
    width, span = (
        _width(workload.batch, most_width),
        padded(even_block(workload.features, most_span), 8),
    )
    depth = even_block(workload.channels, _MOST_DEPTH)
    stride = width + (4 if sums else 8)
    # Stages decide the order of a sum, so all tiles of sums have those of the widest.
    line = _width(workload.batch, 64) + 4 if sums else stride
    needed = 2 ** (GROUP * math.ceil(workload.connections / workload.rows) - 1).bit_length()
    return Tile(
        workload.entry,
        workload.channels,
        workload.features,
        workload.batch,
        workload.precision,
        transposed=int(workload.transposed),
        biased=int(sums and not workload.transposed),
        rectify=int(workload.rectify),
        shared_taps=workload.shared_taps,
        width=width,
        span=span,
        depth=depth,
        sites=min(_STAGE_FLOATS // (depth * line), max(needed, 32)),
        stride=stride,
        granule=math.gcd(workload.batch, width, 4),
        ahead=4 if span <= 16 else 2,
    )
