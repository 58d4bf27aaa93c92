"""A layer's placement as index tables. They are data, so that every device runs one program.

Every table is int32, has one shape on all devices, and is padded with -1.

    sites  [part]        the global number of each site that this device owns
    taps   [part, taps]  where each of them finds its inputs in the device's buffer
    take   [buffer]      the sites of a whole input that make up the buffer
    send   [halo]        the slots of the input's part that go out, round after round
    order  [sites]       where each site lies when all parts are put end to end
    rows   [input part]  `sites` of the layer's input
    gather [inputs]      `order` of the layer's input
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from partition.dsl.connectivity import Everything
from partition.planning.parts import Parts
from partition.planning.placement import Placement, Route, Split
from partition.runtime.devices import PART, along, from_parts


@dataclass(frozen=True)
class Recipe:
    """A table's shape on one device, and how to make its filled rows for a given device."""

    shape: tuple[int, ...]
    rows: Callable[[int], np.ndarray]
    axis: str | None = PART  # None for a table that is the same on all devices

    def make(self, device: int) -> np.ndarray:
        return _pad(self.rows(int(device)), self.shape[0])

    def now(self, mesh: Mesh | AbstractMesh) -> jax.Array:
        if self.axis:
            return from_parts(mesh, self.shape, self.make)
        return jax.device_put(self.make(0), along(mesh, None))

    def when_run(self, mesh: Mesh | AbstractMesh) -> jax.Array:
        """For a network that is being traced: an abstract one then never makes its tables."""
        spec = along(mesh, self.axis).spec

        def body() -> jax.Array:
            result = jax.ShapeDtypeStruct(self.shape, np.int32)
            device = jax.lax.axis_index(PART) if spec else jnp.int32(0)
            return jax.pure_callback(self.make, result, device, vmap_method="sequential")

        return jax.shard_map(body, mesh=mesh, in_specs=(), out_specs=spec)()


def recipes(place: Placement, is_output: bool) -> dict[str, Recipe]:
    """The tables that a layer needs."""
    if place.split is Split.NONE:
        return {}
    connectivity, above = place.node.connectivity, place.source_parts
    tables = {"sites": _sites(place.parts)}
    if place.route in (Route.TAKE, Route.HALO):
        assert not isinstance(connectivity, Everything)
        tables["taps"] = Recipe((place.parts.size, connectivity.size), partial(_taps, place))
    if above is not None and place.split is Split.INPUTS:
        tables["rows"] = _sites(above)
    if place.devices == 1:
        return tables
    if place.route is Route.TAKE:
        tables["take"] = Recipe((place.buffer_size,), place.taken)
    if above is not None and place.rounds:
        tables["send"] = Recipe((place.buffer_size - above.size,), partial(_send, place, above))
    if above is not None and place.route is Route.GATHER:
        tables["gather"] = _order(above)
    if is_output and place.split is Split.OUTPUTS:
        tables["order"] = _order(place.parts)
    return tables


_NONE = np.empty(0, np.int32)


def _pad(rows: np.ndarray, size: int) -> np.ndarray:
    padded = np.full((size, *rows.shape[1:]), -1, np.int32)
    padded[: len(rows)] = rows
    return padded


def _sites(parts: Parts) -> Recipe:
    return Recipe((parts.size,), parts.sites)


def _order(parts: Parts) -> Recipe:
    return Recipe(parts.owners.shape, lambda _: parts.owners * parts.size + parts.slots, axis=None)


def _send(place: Placement, above: Parts, device: int) -> np.ndarray:
    return np.concatenate(
        [_pad(above.slots[r.by_source.get(device, _NONE)], r.size) for r in place.rounds]
    )


def _buffer(place: Placement, device: int) -> np.ndarray:
    """The global site in each slot of a device's buffer: its part, then each round's message."""
    if place.source_parts is None:
        return place.taken(device)
    own = _pad(place.source_parts.sites(device), place.source_parts.size)
    return np.concatenate(
        [own, *(_pad(r.by_target.get(device, _NONE), r.size) for r in place.rounds)]
    )


def _taps(place: Placement, device: int) -> np.ndarray:
    assert not isinstance(place.node.connectivity, Everything)
    taps = place.node.connectivity.taps(place.parts.sites(device))
    buffer = np.append(_buffer(place, device), -1)  # never empty, and -1 is always found
    by_site = np.argsort(buffer, kind="stable")
    return np.where(taps < 0, -1, by_site[np.searchsorted(buffer[by_site], taps)])
