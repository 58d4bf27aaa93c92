"""How each kind of processor lays out arrays. The kernels and the cost model both go by this."""

import math
from typing import NamedTuple

_MOST_PADDING = 1.15
_MOST_INDEX = 2**31 - 1


class Chip(NamedTuple):
    block_bytes: int  # of the portable kernel's patches, or of their weights where those are larger
    tile: tuple[int, int] = (1, 1)  # to which an array's last two axes are padded
    chain_bytes: int = 128 << 20  # of a block of the widest value on connections

    def values(self, *shape: int) -> int:
        """In an array of that shape, with padding. A vector fills whole tiles."""
        tile = self.tile if len(shape) > 1 else (math.prod(self.tile),)
        return math.prod(shape[:-2]) * math.prod(map(padded, shape[-2:], tile))

    def block(self, sites: int, *site: int) -> int:
        """The sites in a block, if each takes an array of the shape `site`."""
        return even_block(sites, self.block_bytes // max(4 * self.values(*site), 1))


# A CPU's block stays in its cache. A GPU's gives each multiprocessor several sites of a large
# window, and is a small share of its memory. A TPU has much less memory.
CHIPS = {
    "cpu": Chip(4 << 20, chain_bytes=2 << 20),
    "gpu": Chip(256 << 20),
    "tpu": Chip(64 << 20, (8, 128)),
}


def padded(size: int, step: int) -> int:
    return -(-size // step) * step


def even_block(sites: int, most: int) -> int:
    """The size of the fewest equal blocks of at most `most` sites, or of one."""
    return math.ceil(sites / math.ceil(sites / max(most, 1)))


def folded(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape in which weights `[rows, ...]` are kept: a matrix or a vector that fills a TPU's
    tiles. The values keep their order, so this costs nothing elsewhere, and all platforms share it.

    >>> folded((379, 81, 16, 16)), folded((56, 16, 4096)), folded((5000, 1, 1))
    ((30699, 256), (896, 4096), (5000,))
    """
    size, tpu = math.prod(shape), CHIPS["tpu"]
    matrices = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(1, len(shape))]
    options = [each for each in [*matrices[::-1], (size,)] if each[0] <= _MOST_INDEX]
    return min(options, key=lambda each: max(tpu.values(*each), _MOST_PADDING * size))
