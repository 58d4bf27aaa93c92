"""A primitive's placement as index tables. They are data, so that every device runs one program.

A table has one shape on all devices, and is padded with -1. Primitives share equal ones. Each has
some of

    sites        [part]         the global number of each site that this device owns
    work         [work]         the same for its units of work, if those are not its sites
    connections  [connections]  the same for a graph's connections
    degrees      [work]         of the target of each unit, if connections are divided
    graph        starts, targets   of those connections, as in a `Ragged`
    data         [part or connections, ...]  the rows of a constant, or a matrix's values

and each of its `links` (one for each operand, "inner" and "output") has some of

    taps    [readers, taps]  where each reader finds its inputs in the device's buffer
    graph   a `Ragged`       the same for a graph
    take    [buffer]         the rows of a device's copy that make up the buffer
    send    [halo]           the slots of the source's part that go out, round after round
    gather  [inputs]         where each site of the source lies when all parts are put end to end;
            or [part]        if the parts are mostly padding, the source's `sites`
    scatter [all buffers]    the sites that go to each device in turn

A primitive may add tables of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from partition.ir.connectivity import Edges
from partition.ir.hubs import Targets
from partition.ir.layouts import Cover
from partition.ir.links import Link, Route
from partition.ir.moves import AllGather, Exchange, FromBatch, Move, Scatter, Take, ToBatch
from partition.ir.operations import Compute, Operation, Output, Target
from partition.ir.parts import Parts
from partition.ir.placement import Placement, Split
from partition.ir.steps import Step

Tables = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """A table's shape on one device, whose filled rows are `rows(*arguments, device)`."""

    shape: tuple[int, ...]
    rows: Callable[..., np.ndarray]
    arguments: tuple[Any, ...]
    shared: bool = False  # whether it is the same on all devices
    dtype: Any = np.int32

    def make(self, device: int) -> np.ndarray:
        return _pad(self.rows(*self.arguments, int(device)), self.shape[0], self.dtype)


def recipes(step: Step, target: Target) -> Tables:
    """By the names of inputs and primitives."""
    covers = {name: sites_of(x.layout.cover) for name, x in step.inputs.items() if x.layout.cover}
    own = step.operations.items()
    return covers | {name: _of_primitive(step.computes[name], ops, target) for name, ops in own}


def each_recipe(tables: Tables) -> Iterator[Recipe]:
    for x in tables.values():
        yield from each_recipe(x) if isinstance(x, dict) else [x]


def _of_primitive(compute: Compute, operations: Sequence[Operation], target: Target) -> Tables:
    place, node, cover = compute.place, compute.node, compute.result.layout.cover
    if place.split is Split.NONE:
        return {"sites": sites_of(cover)} if cover and node.random else {}
    links = {str(i): _reading(link, place) for i, link in enumerate(compute.links)}
    links |= {"inner": _reading(compute.inner.link, place)} if compute.inner.link else {}
    tables: Tables = {"sites": sites_of(place.parts), "links": links}
    if place.split in (Split.INPUTS, Split.FEATURES):
        tables["work"] = sites_of(place.work)
    if isinstance(place.adds_to, Targets):
        given = node.edges, place.adds_to, place.work
        tables["degrees"] = Recipe((place.work.size,), _degrees, given)
    if place.along:
        tables["graph"] = _targets(place.along, place.work, place.connections.size)
    elif node.edges:
        tables["connections"] = sites_of(place.connections)
    if data := node.data:
        rows = place.connections if node.along else place.parts
        tables["data"] = Recipe((rows.size, *data.row_shape), _data, (data, rows), dtype=data.dtype)
    tables = node.tables(compute, target, tables)
    tables = _for_each_device(tables) if place.split is Split.BATCH else tables
    for op in (*operations, *compute.inner.moves):
        if isinstance(op, Move):
            tables["links"].setdefault(op.key, {}).update(_moving(op))
        elif isinstance(op, Output) and op.link:
            tables["links"].setdefault("output", {}).update(_reading(op.link, place))
    return tables


def _for_each_device(tables: Any) -> Any:
    """Of a primitive that is split by batch, and so planned as if there were one device."""
    if isinstance(tables, Recipe):
        return replace(tables, rows=_of_first, arguments=(tables,))
    return {name: _for_each_device(x) for name, x in tables.items()}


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
            return {"send": Recipe((move.halo,), _send, (link, above))}
        case AllGather(parts=parts) if parts.mostly_padding:
            return {"gather": sites_of(parts)}
        case AllGather(parts=parts) | ToBatch(parts=parts):
            return {"gather": Recipe(parts.owners.shape, _places, (parts,), shared=True)}
        case Scatter(parts=parts):
            return {"scatter": _end_to_end(move, Parts.sites, parts)}
        case FromBatch(link=link):
            return {"scatter": _end_to_end(move, Link.taken, link)}
    return {}


def _of_first(recipe: Recipe, _: int) -> np.ndarray:
    return recipe.make(0)


def _data(data: Any, rows: Parts, device: int) -> np.ndarray:
    return data.rows(rows.sites(device))


def _degrees(edges: Edges, targets: Targets, work: Parts, device: int) -> np.ndarray:
    return edges.degrees[targets.sites[work.sites(device)]]


def _places(parts: Parts, _: int) -> np.ndarray:
    return parts.owners * parts.size + parts.slots


def _end_to_end(move: Move, sites: Callable[..., np.ndarray], of: Parts | Link) -> Recipe:
    each = Recipe((move.result.rows,), sites, (of,))
    return Recipe((move.result.rows * move.devices,), _of_all, (each, move.devices), shared=True)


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
    return slots_in_buffer(link, link.selective.taps(link.readers.sites(device)), device)


def slots_in_buffer(link: Link, sites: np.ndarray, device: int) -> np.ndarray:
    """Of some sites of the link's source, with -1 for those that the device does not have."""
    if link.route in (Route.WHOLE, Route.GATHER) and not link.held:
        return sites
    buffer = np.append(_buffer(link, device), [-1])  # never empty, and -1 is always found
    by_site = np.argsort(buffer, kind="stable")
    slots = by_site[np.minimum(np.searchsorted(buffer[by_site], sites), len(buffer) - 1)]
    return np.where((sites < 0) | (buffer[slots] != sites), -1, slots)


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
