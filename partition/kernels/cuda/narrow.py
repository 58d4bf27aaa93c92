"""Calls the kernel of narrow.cu."""

import math
from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from partition.hardware.chips import CHIPS
from partition.kernels.buffers import Buffer, Haloed
from partition.kernels.cuda import launch
from partition.kernels.cuda.card import Card
from partition.kernels.cuda.tiles import THREADS, Untiled
from partition.kernels.cuda.trial import check_same, tried
from partition.kernels.portable.backend import Portable
from partition.kernels.ragged import Ragged, Table

MOST_EXAMPLES = 16  # for more, the tensor cores repay widening a block of weights
_EXAMPLES = 4  # of a lane
_ENOUGH_WARPS, _WARP_FEATURES, _LEAST_CHANNELS = 132 * 32, 16, 128  # 32 for each of an H100's
_KERNEL = Untiled("narrow", "narrow_sums")


def slices(rows: int, channels: int, features: int) -> int:
    """Into how many a long sum is cut, so that a dense layer's few rows give each multiprocessor
    enough warps."""
    wanted = min(_ENOUGH_WARPS * _WARP_FEATURES // (rows * features), channels // _LEAST_CHANNELS)
    return next(n for n in range(max(wanted, 1), 0, -1) if channels % n == 0)


def _forward(card: Card, table: Table, x: Buffer, w: Array, bias: Array, rectify: bool) -> Array:
    (rows, features), channels = bias.shape, w.shape[-2]
    count = slices(rows, channels, features)
    if isinstance(table, Ragged) or table.shape[1] > 1 or count < 2:
        return _sums(card, table, x, w, bias, rectify)
    # Each slice of a site's channels counts as a site, which a row of its own reads.
    x = jax.tree.map(lambda x: x.reshape(len(x) * count, channels // count, x.shape[2]), x)
    table = jnp.where(table < 0, -1, table * count + jnp.arange(count, dtype=jnp.int32)[None])
    w = w.reshape(rows * count, 1, channels // count, features)
    y = _sums(card, table.reshape(-1, 1), x, w, jnp.zeros((len(w), features), bias.dtype), False)
    y = y.reshape(rows, count, *y.shape[1:]).sum(1) + bias[:, :, None]
    return jax.nn.relu(y) if rectify else y


def _sums(card: Card, table: Table, x: Buffer, w: Array, bias: Array, rectify: bool) -> Array:
    (part, halo), (rows, features), channels = launch.both(x), bias.shape, w.shape[-2]
    if isinstance(table, Ragged):
        starts, read = table.starts, table.sources
    else:
        starts, read = jnp.arange(rows + 1, dtype=jnp.int32) * table.shape[1], table.ravel()
    batch, size = part.shape[2], w.dtype.itemsize
    pack = 1 if features * size % 4 else 4 // size
    width = features // pack * math.ceil(batch / _EXAMPLES)
    threads, seat = launch.teams(rows, width, len(read) * channels)
    sizes = THREADS, *seat, channels, features, batch, len(part), rectify, size, pack
    blocks, shapes = math.ceil(threads / THREADS), [(rows, features, batch)]
    return launch.call(card, _KERNEL, blocks, shapes, sizes, starts, read, part, halo, w, bias)[0]


@cache
def narrow_on(card: Card) -> Callable[..., Array] | None:
    """None, after a warning, if the kernel cannot be trusted on that card."""
    return tried(card, "weights in int8 or bfloat16", partial(_checked, card))


def _checked(card: Card) -> Callable[..., Array]:
    """On small whole numbers, with a halo and taps that read nothing."""
    card.compile(_KERNEL)
    ours, rng = partial(_forward, card), np.random.default_rng(0)
    theirs = partial(Portable(CHIPS["gpu"]).forward, batch_first=False)
    for dtype in (jnp.int8, jnp.bfloat16) if card.device else ():
        for features in 3, 16:
            shapes = (9, 5, 6), (7, 4, 5, features), (7, features)
            x, w, bias = (rng.integers(-2, 3, shape).astype(np.float32) for shape in shapes)
            table = rng.integers(-1, 9, (7, 4), np.int32)
            given = table, Haloed(*jnp.split(x, [4])), w.astype(dtype), bias
            check_same(*(jax.jit(partial(f, rectify=True))(*given) for f in (ours, theirs)))
    return ours
