"""Moves rows between the devices that hold them and equal slabs, on one device.

Its routes are worked out from the rows' numbers as it runs. So it needs no table, and costs nothing
in the many programs that never use it.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from partition.ir.layouts import Cover
from partition.ir.messages import Messages, schedule
from partition.ir.parts import Parts
from partition.ir.slabs import Slabs
from partition.kernels.buffers import add_at, take
from partition.kernels.varying import vary_like
from partition.runtime.mesh.devices import PART


def to_slabs(slabs: Slabs, held: Parts | Cover, numbers: Array, rows: Array) -> Array:
    """This device's slab, row by row. `numbers` are the places of its `rows` in the grid, or -1.

    Rows of one number add up.
    """
    devices, me = slabs.devices, lax.axis_index(PART)
    inner, thickness = math.prod(slabs.grid[slabs.axis + 1 :]), slabs.thickness

    def locate(numbers: Array | np.ndarray) -> tuple[Array, Array]:
        outer, along = divmod(numbers // inner, slabs.length)
        return along // thickness, (outer * thickness + along % thickness) * inner + numbers % inner

    targets, slots = (jnp.where(numbers >= 0, x, -1) for x in locate(numbers))
    order = jnp.argsort(targets).astype(jnp.int32)
    slab = vary_like(jnp.zeros((math.prod(slabs.shape), *rows.shape[1:]), rows.dtype), rows, slots)
    slab = add_at(slab, jnp.where(targets == me, slots, -1), rows)
    ends = [np.unique(locate(held.sites(d))[0], return_counts=True) for d in range(devices)]
    sources = np.arange(devices).repeat([len(peers) for peers, _ in ends])
    peers, sizes = (np.concatenate(each) for each in zip(*ends, strict=True))
    messages = Messages(sources, peers, sizes, sizes, sizes[:0])[sources != peers]
    for round in schedule(messages, devices):
        peer, size = (np.zeros(devices, np.int32) for _ in range(2))
        peer[round.sources], size[round.sources] = round.targets, round.sizes
        own = lax.iota(jnp.int32, round.size)
        first = jnp.searchsorted(targets[order], jnp.asarray(peer)[me]).astype(jnp.int32)
        chosen = jnp.where(own < jnp.asarray(size)[me], take(order, first + own), -1)
        # A device that is sent nothing gets zeros, and so adds zeros to its first row.
        where, what = lax.ppermute((take(slots, chosen), take(rows, chosen)), PART, round.pairs)
        slab = add_at(slab, where, what)
    return slab


def from_slabs(slabs: Slabs, held: Cover, numbers: Array, slab: Array) -> Array:
    """The rows with those `numbers`."""
    like = vary_like(jnp.zeros((held.size, *slab.shape[1:]), slab.dtype), slab)
    return jax.vjp(partial(to_slabs, slabs, held, numbers), like)[1](slab)[0]
