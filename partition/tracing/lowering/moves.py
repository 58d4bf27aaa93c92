"""The moves of traced code, on one device. They work along any axis, and on every dtype."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from partition.ir.halos import Rounds
from partition.kernels.varying import vary_alike
from partition.runtime.communication import collectives
from partition.runtime.mesh.devices import PART
from partition.tracing.lowering.operations import replaced

Run = tuple[int, int, int]  # a piece, and the start and end of a slice of it


def take(axis: int, positions: Array, *pieces: Array) -> Array:
    return jnp.take(jnp.concatenate(pieces, axis), positions, axis, mode="clip")


def join(axis: int, runs: Sequence[Run], *pieces: Array) -> Array:
    slices = [lax.slice_in_dim(pieces[i], start, end, axis=axis) for i, start, end in runs]
    return lax.concatenate(slices, axis)


def runs_of(positions: np.ndarray, lengths: Sequence[int], most: int = 8) -> list[Run] | None:
    """Slices that take those positions of pieces that are put end to end, if a few do so on all
    devices. A position of -1 may take anything."""
    common = positions.max(0)
    if ((positions != common) & (positions >= 0)).any():
        return None
    steps = np.arange(len(common))
    last = np.maximum.accumulate(np.where(common >= 0, steps, 0))
    ends = np.cumsum(lengths)
    common = (np.maximum(common[last], 0) + steps - last) % ends[-1]
    pieces = np.searchsorted(ends, common, side="right")
    breaks = np.flatnonzero((np.diff(common) != 1) | (np.diff(pieces) != 0)) + 1
    if len(breaks) >= most:
        return None
    within = common - (ends - lengths)[pieces]
    bounds = zip([0, *breaks], [*breaks, len(common)], strict=True)
    return [(int(pieces[a]), int(within[a]), int(within[b - 1]) + 1) for a, b in bounds]


def mask(axis: int, real: Array, x: Array, fill: Any) -> Array:
    return jnp.where(lax.broadcast_in_dim(real, x.shape, [axis]), x, jnp.asarray(fill, x.dtype))


def varying(x: Array) -> Array:
    """Typed as a value that differs between devices, even if it is only zeros."""
    return x if PART in jax.typeof(x).manual_axis_type.varying else lax.pcast(x, PART, to="varying")


def all_to_all(split: int, concat: int, x: Array) -> Array:
    return collectives.all_to_all(x, split, concat, "float32")


def exchange(rounds: Rounds, axis: int, backwards: bool, x: Array) -> Array:
    if rounds.together:
        return all_to_all(axis, axis, x)
    pieces = lax.split(x, [each.size for each in rounds.each], axis)
    pairs = ([pair[:: -1 if backwards else 1] for pair in each.pairs] for each in rounds.each)
    arrived = [lax.ppermute(y, PART, to) for y, to in zip(pieces, pairs, strict=True)]
    return lax.concatenate(arrived, axis)


def combine_at(how: str, axis: int, slots: Array, x: Array, rows: Array) -> Array:
    """`x[slots] += rows` along an axis, or the like, except where a slot is -1."""
    x, rows = vary_alike(x, rows, slots)[:2]
    at = x.at[(*[slice(None)] * axis, slots)]
    return getattr(at, how)(rows, mode="drop", wrap_negative_indices=False)


def all_gather(axis: int, x: Array) -> Array:
    """Along the first axis: XLA for CPUs gives any other a layout that its FFT fails on."""
    rows = lax.all_gather(jnp.moveaxis(varying(x), axis, 0), PART, tiled=True, to="invarying")
    return jnp.moveaxis(rows, 0, axis)


def gather_by_sum(axis: int, length: int, rows: Array, x: Array) -> Array:
    """For a value that few devices hold."""
    zeros = jnp.zeros(replaced(x.shape, axis, length), x.dtype)
    return total(combine_at("set", axis, rows, zeros, x))


def total(x: Array) -> Array:
    narrow = x.dtype == bool or (x.dtype.itemsize < 4 and jnp.issubdtype(x.dtype, jnp.floating))
    return lax.psum(x.astype(jnp.float32) if narrow else x, PART).astype(x.dtype)


def combined(reduce: Callable[..., Any], *xs: Array) -> Any:
    """`reduce` along a new first axis, of all devices' arrays. Unlike `pmax`, it keeps a NaN."""
    return reduce(*(all_gather(0, x[None]) for x in xs))
