"""A layer's placement as index tables. They are data, so that every device runs one program.

A table has one shape on all devices, and is padded with -1. Layers share equal ones. A layer has

    sites        [part]         the global number of each site that this device owns
    work         [work]         the same for its units of work, if those are not its sites
    connections  [connections]  the same for a graph's connections
    graph        starts, targets   of those connections, as in a `Ragged`
    data         [part or connections, ...]  the rows of a constant, or a matrix's values
    degrees      [work]         if hubs are divided, the connections of each unit's whole site
    groups       {width: [n]}   a custom layer's slots, by their padded number of connections

and each of its `links` (one for each input, "inner" and "output") has some of

    taps    [readers, taps]  where each reader finds its inputs in the device's buffer
    graph   a `Ragged`       the same for a graph
    take    [buffer]         the rows of a device's copy that make up the buffer
    send    [halo]           the slots of the source's part that go out, round after round
    gather  [inputs]         where each site of the source lies when all parts are put end to end;
            or [part]        if the parts are mostly padding, the source's `sites`
    scatter [all buffers]    the sites that go to each device in turn
    schedules                for the CUDA kernel, `taps` or `graph` as in kernels/cuda/schedule.py
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from partition.dsl.arrays import Data
from partition.dsl.connectivity import Edges
from partition.ir.hubs import Targets
from partition.ir.layouts import Cover
from partition.ir.links import Link, Route
from partition.ir.moves import AllGather, Exchange, FromBatch, Move, Scatter, Take, ToBatch
from partition.ir.operations import Compute, Operation, Output
from partition.ir.parts import Parts
from partition.ir.placement import Placement, Split
from partition.kernels.cuda.schedule import schedule, schedule_size, window_ends
from partition.runtime.devices import PART, along, from_parts, on_every_device

Tables = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """A table's shape on one device, whose filled rows are `rows(*arguments, device)`."""

    shape: tuple[int, ...]
    rows: Callable[..., np.ndarray]
    arguments: tuple[Any, ...]
    axis: str | None = PART  # None for a table that is the same on all devices
    dtype: Any = np.int32

    def make(self, device: int) -> np.ndarray:
        return _pad(self.rows(*self.arguments, int(device)), self.shape[0], self.dtype)

    def now(self, mesh: Mesh | AbstractMesh) -> jax.Array:
        if self.axis:
            return from_parts(mesh, self.shape, self.make)
        return on_every_device(mesh, self.make(0))

    def when_run(self, mesh: Mesh | AbstractMesh) -> jax.Array:
        """For a network that is being traced: an abstract one then never makes its tables."""
        spec = along(mesh, self.axis).spec

        def body() -> jax.Array:
            result = jax.ShapeDtypeStruct(self.shape, self.dtype)
            device = jax.lax.axis_index(PART) if spec else jnp.int32(0)
            return jax.pure_callback(self.make, result, device, vmap_method="sequential")

        return jax.shard_map(body, mesh=mesh, in_specs=(), out_specs=spec)()


def recipes(operations: Sequence[Operation], cuda: bool = False) -> Tables:
    """The tables that a layer needs."""
    (compute,) = (op for op in operations if isinstance(op, Compute))
    place, cover = compute.place, compute.result.layout.cover
    if place.split is Split.NONE:
        return {"sites": sites_of(cover)} if cover and place.node.wiring.random else {}
    links = {str(i): _reading(link, place) for i, link in enumerate(compute.links)}
    links |= {"inner": _reading(compute.inner, place)} if compute.inner else {}
    tables: Tables = {"sites": sites_of(place.parts), "links": links}
    if place.split in (Split.INPUTS, Split.FEATURES):
        tables["work"] = sites_of(place.work)
    wiring = place.node.wiring
    if wiring.graph:
        tables["graph"] = _targets(wiring.graph, place.work, place.connections.size)
    elif edges := place.node.edges:
        tables["connections"] = sites_of(place.connections)
        if wiring.sitewise:
            tables["groups"] = _groups(edges, place.parts)
        if isinstance(targets := place.adds_to, Targets):
            tables["degrees"] = Recipe((place.work.size,), _degrees, (edges, targets, place.work))
    if data := wiring.data:
        rows = place.connections if wiring.graph else place.parts
        shape = rows.size, *data.shape[1:][-1:]
        tables["data"] = Recipe(shape, _data, (data, rows), dtype=data.array.dtype)
    if cuda and (link := compute.multiplied) and not place.whole_convolution:
        own = links["inner" if link is compute.inner else "0"]
        own["schedules"] = _schedules(link, own)
    if place.split is Split.BATCH:
        tables = jax.tree.map(lambda x: replace(x, rows=_of_first, arguments=(x,)), tables)
    for op in (*operations, *compute.moves):
        if isinstance(op, Move):
            tables["links"].setdefault(op.key, {}).update(_moving(op))
        elif isinstance(op, Output) and op.link:
            tables["links"].setdefault("output", {}).update(_reading(op.link, place))
    return tables


def _reading(link: Link, place: Placement) -> Tables:
    if isinstance(edges := link.connectivity, Edges):
        return {"graph": _graph(link, edges, place.connections.size)}
    if not link.needs_taps:
        return {}
    return {"taps": Recipe((link.readers.size, int(link.selective.size)), _taps, (link,))}


def _moving(move: Move) -> Tables:
    match move:
        case Take(link=Link(picks=True) as link):
            return {"take": Recipe((move.result.rows,), _take, (link,))}
        case Exchange(link=Link(source_parts=Parts() as above) as link) if link.rounds:
            return {"send": Recipe((move.indices,), _send, (link, above))}
        case AllGather(parts=parts) if parts.mostly_padding:
            return {"gather": sites_of(parts)}
        case AllGather(parts=parts) | ToBatch(parts=parts):
            return {"gather": Recipe(parts.owners.shape, _places, (parts,), axis=None)}
        case Scatter(parts=parts):
            return {"scatter": _end_to_end(move, Parts.sites, parts)}
        case FromBatch(link=link):
            return {"scatter": _end_to_end(move, Link.taken, link)}
    return {}


def _of_first(recipe: Recipe, _: int) -> np.ndarray:
    return recipe.make(0)


def _data(data: Data, rows: Parts, device: int) -> np.ndarray:
    return data.array.reshape(len(rows.owners), *data.shape[1:][-1:])[rows.sites(device)]


def _degrees(edges: Edges, targets: Targets, work: Parts, device: int) -> np.ndarray:
    return edges.degrees[targets.sites[work.sites(device)]]


def _places(parts: Parts, _: int) -> np.ndarray:
    return parts.owners * parts.size + parts.slots


def _end_to_end(move: Move, sites: Callable[..., np.ndarray], of: Parts | Link) -> Recipe:
    each = Recipe((move.result.rows,), sites, (of,))
    return Recipe((move.indices,), _of_all, (each, move.devices), axis=None)


def _of_all(recipe: Recipe, devices: int, _: int) -> np.ndarray:
    return np.concatenate([*map(recipe.make, range(devices))])


def _take(link: Link, device: int) -> np.ndarray:
    sites = link.taken(device)
    return np.searchsorted(link.held.sites(device), sites) if link.held else sites


def _pad(rows: np.ndarray, size: int, dtype: Any = np.int32) -> np.ndarray:
    padded = np.full((size, *rows.shape[1:]), -1, dtype)
    padded[: len(rows)] = rows
    return padded


def sites_of(held: Parts | Cover) -> Recipe:
    return Recipe((held.size,), type(held).sites, (held,))


def _send(link: Link, above: Parts, device: int) -> np.ndarray:
    return np.concatenate([_pad(above.slots[r.sent_by(device)], r.size) for r in link.rounds])


def _buffer(link: Link, device: int) -> np.ndarray:
    """The global site in each slot of a device's buffer: its part, then each round's message."""
    if link.source_parts is None:
        return link.taken(device)
    own = _pad(link.source_parts.sites(device), link.source_parts.size)
    return np.concatenate([own, *(_pad(r.received_by(device), r.size) for r in link.rounds)])


def _taps(link: Link, device: int) -> np.ndarray:
    taps = link.selective.taps(link.readers.sites(device))
    if link.route in (Route.WHOLE, Route.GATHER) and not link.held:
        return taps
    buffer = np.append(_buffer(link, device), [-1])  # never empty, and -1 is always found
    by_site = np.argsort(buffer, kind="stable")
    return np.where(taps < 0, -1, by_site[np.searchsorted(buffer[by_site], taps)])


def _targets(edges: Edges, readers: Parts, connections: int) -> dict[str, Recipe]:
    return {
        "starts": Recipe((readers.size + 1,), _row_starts, (edges, readers)),
        "targets": Recipe((connections,), _rows, (edges, readers)),
    }


def _starts(counts: np.ndarray, rows: int) -> np.ndarray:
    return np.cumsum(np.pad(counts, (1, rows - len(counts))))


def _row_starts(edges: Edges, readers: Parts, device: int) -> np.ndarray:
    return _starts(edges.degrees[readers.sites(device)], readers.size)


def _rows(edges: Edges, readers: Parts, device: int) -> np.ndarray:
    counts = edges.degrees[readers.sites(device)]
    return np.arange(len(counts)).repeat(counts)


def _graph(link: Link, edges: Edges, connections: int) -> dict[str, Recipe]:
    return _targets(edges, link.readers, connections) | {
        "sources": Recipe((connections,), _taps, (link,)),
        "by_source": Recipe((connections,), _by_source, (link,)),
        "readers": Recipe((connections,), _readers, (link, edges)),
        "source_starts": Recipe((link.buffer_size + 1,), _source_starts, (link,)),
    }


def _by_source(link: Link, device: int) -> np.ndarray:
    return np.argsort(_taps(link, device), kind="stable")


def _readers(link: Link, edges: Edges, device: int) -> np.ndarray:
    return _rows(edges, link.readers, device)[_by_source(link, device)]


def _source_starts(link: Link, device: int) -> np.ndarray:
    return _starts(np.bincount(_taps(link, device)), link.buffer_size)


def _schedules(link: Link, tables: Tables) -> dict[str, Recipe]:
    sites, inputs, graph = link.readers.size, link.buffer_size, tables.get("graph")
    ends = (graph["targets"], graph["sources"]) if graph else (tables["taps"],)

    def recipe(rows: int, read: int, way: int) -> Recipe:
        size = schedule_size(rows, math.prod(ends[-1].shape))
        return Recipe((size,), _schedule, (ends, rows, read, way))

    return {"by_output": recipe(sites, inputs, 1), "by_input": recipe(inputs, sites, -1)}


def _schedule(ends: tuple[Recipe, ...], rows: int, read: int, way: int, device: int) -> np.ndarray:
    made = [each.make(device) for each in ends]
    row, site = (made if len(made) > 1 else window_ends(made[0]))[::way]
    return schedule(row, site, rows, read)


def _widths(degrees: np.ndarray) -> np.ndarray:
    """Powers of two, so that padding at most doubles the connections."""
    return 2 ** np.ceil(np.log2(np.maximum(degrees, 1))).astype(np.int64)


def _groups(edges: Edges, parts: Parts) -> dict[str, Recipe]:
    widths = _widths(edges.degrees)
    return {
        str(w): Recipe(
            (int(np.bincount(parts.owners[widths == w]).max()),), _members, (edges, parts, w)
        )
        for w in np.unique(widths).tolist()
    }


def _members(edges: Edges, parts: Parts, width: int, device: int) -> np.ndarray:
    return np.flatnonzero(_widths(edges.degrees[parts.sites(device)]) == width)
