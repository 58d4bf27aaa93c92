"""Calls a kernel from JAX. Its code is part of the call, so compiled programs can be cached."""

import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from partition.kernels.buffers import Buffer, of_pieces, pieces
from partition.kernels.cuda.card import Card
from partition.kernels.cuda.schedule import connections_in
from partition.kernels.cuda.tiles import THREADS, Kernel, Tile
from partition.kernels.varying import vary_like

_WARP = 32


def sums(
    card: Card, tile: Tile, schedule: Array, x: Buffer, w: Array, bias: Array, rows: tuple[int, ...]
) -> Buffer:
    """`rows` are those of the result's part, and of its halo if it has one."""
    shapes = [(n, tile.features, tile.batch) for n in rows]
    sizes = sum(rows), connections_in(len(schedule), sum(rows)), len(pieces(x)[0]), rows[0]
    operands = schedule, *both(x), w, bias
    results = call(card, tile, tile.grid(sum(rows)), [*shapes, (1,)][:2], sizes, *operands)
    return of_pieces(results[: len(rows)])


def outer(
    card: Card, tile: Tile, schedule: Array, x: Buffer, dy: Array, shape: tuple[int, ...]
) -> Array:
    sizes = len(dy), connections_in(len(schedule), len(dy)), len(pieces(x)[0])
    return call(card, tile, tile.grid(len(dy)), [shape], sizes, schedule, *both(x), dy)[0]


def lanes(wanted: float, most: int = _WARP) -> int:
    return min(1 << (max(math.ceil(wanted), 1) - 1).bit_length(), most)


def teams(rows: int, width: int, count: int) -> tuple[int, tuple[int, ...]]:
    """The threads for rows that have `count` connections in all, and the sizes of a `Seat`."""
    columns = lanes(width)
    ways = lanes(count / rows / 2, _WARP // columns)
    return rows * math.ceil(width / columns) * columns * ways, (rows, width, columns, ways)


def both(x: Buffer) -> tuple[Array, Array]:
    """Without a halo, the part stands in its place."""
    return pieces(x)[0].astype(jnp.float32), pieces(x)[-1].astype(jnp.float32)


def call(
    card: Card,
    kernel: Kernel,
    blocks: int,
    shapes: list[Any],
    sizes: tuple[int, ...],
    *given: Array,
) -> list[Array]:
    """Floats are widened to float32, unless the kernel is the one for narrow weights."""
    if kernel.source != "narrow":
        given = tuple(x if x.dtype == jnp.int32 else x.astype(jnp.float32) for x in given)
    cubin, results = card.compile(kernel), [jax.ShapeDtypeStruct(s, np.float32) for s in shapes]
    name = f"{kernel.entry} {kernel.shared_bytes}".encode()
    outputs = jax.ffi.ffi_call(card.target, results, vmap_method="sequential")(
        *given,
        cubin=cubin,
        digest=hashlib.sha256(cubin + name).hexdigest(),
        entry=kernel.entry,
        shared_bytes=np.int32(kernel.shared_bytes),
        blocks=np.int32(blocks),
        threads=np.int32(THREADS),
        sizes=np.array(sizes, np.int32),
    )
    return [vary_like(output, *given) for output in outputs]
