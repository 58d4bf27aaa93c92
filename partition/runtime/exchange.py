"""Moves a layer's input to where it is read. JAX derives the backward messages from these.

A value is either in parts, `[site, feature, batch]` on each owner, or whole, `[batch, *shape]` on
every device.
"""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array, lax

from partition.dsl.graph import Node
from partition.kernels import Kernel, take, transpose
from partition.planning.messages import Round
from partition.planning.placement import Placement, Route
from partition.runtime.devices import PART

Tables = Mapping[str, Array]


def fetch(kernel: Kernel, place: Placement, tables: Tables, x: Array) -> Array:
    """The buffer that a layer computes on: whole for `Route.WHOLE`, and otherwise batch last."""
    match place.route:
        case Route.TAKE:
            return _take_sites(kernel, place.source, x, tables.get("take"))
        case Route.HALO if place.rounds:
            return _with_halo(x, place.rounds, tables["send"])
        case Route.GATHER if place.devices > 1:
            return take(lax.all_gather(x, PART, tiled=True), tables["gather"])
    return x


def make_whole(kernel: Kernel, place: Placement, tables: Tables, part: Array) -> Array:
    """A model's output, from its parts."""
    if place.devices > 1:
        part = take(lax.all_gather(part, PART, tiled=True, to="invarying"), tables["order"])
    node, batch = place.node, part.shape[2]
    rows = part.reshape(node.sites * node.features, batch)
    return transpose(kernel, rows).reshape(batch, *node.shape)


def _with_halo(part: Array, rounds: tuple[Round, ...], send: Array) -> Array:
    outgoing = lax.split(take(part, send), [round.size for round in rounds])
    incoming = [lax.ppermute(x, PART, r.pairs) for x, r in zip(outgoing, rounds, strict=True)]
    return jnp.concatenate([part, *incoming])


def _take_sites(kernel: Kernel, source: Node, whole: Array, sites: Array | None) -> Array:
    batch = len(whole)
    x = whole.reshape(batch, source.sites, source.features)
    if sites is not None:
        x = x.at[:, jnp.maximum(sites, 0)].get(mode="promise_in_bounds")
    shape = x.shape[1:]
    return transpose(kernel, x.reshape(batch, shape[0] * shape[1])).reshape(*shape, batch)
