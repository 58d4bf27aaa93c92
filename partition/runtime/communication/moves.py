"""Carries out a step's moves on one device. JAX derives the backward messages from these."""

from functools import singledispatch
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from partition.ir.moves import (
    AllGather,
    Exchange,
    FromBatch,
    Move,
    Scatter,
    SendBack,
    Sum,
    Take,
    ToBatch,
)
from partition.ir.tables import Tables
from partition.kernels.buffers import Buffer, Haloed, add_at, joined, take
from partition.kernels.choice import KernelBackend
from partition.kernels.forms import linear
from partition.kernels.operations import transpose
from partition.kernels.varying import vary_like
from partition.runtime.communication.collectives import all_gather, all_to_all, permute
from partition.runtime.execution.batches import BatchSlice
from partition.runtime.mesh.devices import PART

KEPT = "kept"  # the name of what is never recomputed, such as all that comes from other devices


class Mover(NamedTuple):
    """For the moves of one primitive."""

    backend: KernelBackend
    batch: BatchSlice
    tables: Tables

    def __call__(self, move: Move, x: Array) -> Any:
        """The padding of the result may hold anything."""
        if move.source.learned or not move.result.layout.batch_first:  # gradients add in float32
            x = x.astype(jnp.float32)
        y = _move(move, self, self.tables["links"].get(move.key), x)
        # An exchange marks only its halo.
        marked = type(move) in (Take, Exchange) or move.devices == 1
        return y if marked else checkpoint_name(y, KEPT)


@singledispatch
def _move(move: Move, mover: Mover, tables: Tables, x: Array) -> Buffer:
    raise NotImplementedError(type(move).__name__)


@_move.register
def _take(move: Take, mover: Mover, tables: Tables, x: Array) -> Array:
    if move.link is None:
        share = move.result.layout.examples(len(x))
        own = lax.axis_index(PART) * share + lax.iota(jnp.int32, share)
        return x.at[own].get(mode="clip") if len(x) else x
    if move.result.layout.batch_first:  # its readers' gradients are then summed only once
        return vary_like(x, mover.tables["sites"]) if move.source.learned else x
    batch, rows, features = len(x), move.source.rows, move.source.node.features
    if not move.link.picks:
        return transpose(mover.backend, x, 1).reshape(rows, features, batch)
    x, sites = x.reshape(batch, rows, features), jnp.maximum(tables["take"], 0)
    return transpose(mover.backend, x.at[:, sites].get(mode="promise_in_bounds"), 1)


@_move.register
def _exchange(move: Exchange, _: Mover, tables: Tables, part: Array) -> Buffer:
    if not (rounds := tables["rounds"].each if "rounds" in tables else move.link.rounds):
        return part
    part, sent = linear(_and_some, _add_some, part, tables["send"])
    outgoing = zip(lax.split(sent, [round.size for round in rounds]), rounds, strict=True)
    halo = jnp.concatenate([permute(x, r.pairs, move.dtype) for x, r in outgoing])
    buffer = Haloed(part, checkpoint_name(halo, KEPT))
    return buffer if move.link.apart else joined(buffer)


def _and_some(part: Array, slots: Array) -> tuple[Array, Array]:
    return part, take(part, slots)


def _add_some(gradients: Any, slots: Array) -> Array:
    """JAX's own transpose would add the slots' to zeros of the part's size, and then add those."""
    return add_at(gradients[0], slots, gradients[1])


@_move.register
def _send_back(move: SendBack, _: Mover, tables: Tables, buffer: Array) -> Array:
    if not (rounds := move.link.rounds):
        return buffer
    part, *outgoing = lax.split(buffer, [move.result.rows, *(round.size for round in rounds)])
    incoming = [
        lax.ppermute(sums, PART, round.reversed().pairs)
        for sums, round in zip(outgoing, rounds, strict=True)
    ]
    return add_at(part, tables["send"], jnp.concatenate(incoming))


@_move.register
def _gather(move: AllGather, _: Mover, tables: Tables, part: Array) -> Array:
    to = "invarying" if move.final else "varying"
    if not move.parts.mostly_padding:
        return take(all_gather(part, to, move.dtype), tables["gather"])
    zeros = jnp.zeros((move.result.rows, *part.shape[1:]), part.dtype)
    whole = lax.psum(add_at(zeros, tables["gather"], part), PART)
    return whole if move.final else lax.pcast(whole, PART, to=to)


@_move.register
def _sum(move: Sum, _: Mover, tables: Tables, x: Array) -> Array:
    return (lax.pmax if move.largest else lax.psum)(x, PART) if move.devices > 1 else x


@_move.register
def _scatter(move: Scatter, _: Mover, tables: Tables, sums: Array) -> Array:
    return lax.psum_scatter(take(sums, tables["scatter"]), PART, tiled=True)


@_move.register
def _to_batch(move: ToBatch, _: Mover, tables: Tables, part: Array) -> Array:
    # The padding is copies of a real example, since zeros may have no finite gradient.
    if extra := -part.shape[2] % move.devices:
        part = jnp.pad(part, [(0, 0), (0, 0), (0, extra)], mode="edge")
    return take(all_to_all(part, 2, 0, move.dtype), tables["gather"])


@_move.register
def _from_batch(move: FromBatch, mover: Mover, tables: Tables, x: Array) -> Array:
    return all_to_all(take(x, tables["scatter"]), 0, 2, move.dtype)[:, :, : mover.batch.size]
