"""How the page draws a layer's sites: as cells of a grid, as a strip, or as a graph's dots."""

from typing import Any, NamedTuple

import numpy as np

from partition.ir.placement import Placement
from partition.planning.plans import Plan
from partition.report.maps import Maps, shrink

_STEPS = 1000  # of a dot's place, along the longer side
_MOST_LINES = 40_000
# A graph is drawn flat if this share of its sites lie among others of their own part.
_FLAT, _SITES_A_CELL = 0.8, 8


class Drawing(NamedTuple):
    picture: dict[str, Any]
    mark_of: np.ndarray  # for each site, its cell or dot; or -1 if it is not drawn
    note: str = ""


def distinct(values: np.ndarray) -> np.ndarray:
    values = np.sort(values)  # several times as fast as np.unique, which hashes
    return values[np.diff(values, prepend=-1) != 0]


def draw(plan: Plan, maps: Maps, place: Placement, side: int) -> Drawing:
    node = place.node
    sites = np.arange(node.sites, dtype=np.int32)
    if node.name in maps.places and place.unit_owners.shape[1] == 1:
        return _graph(plan, maps, place, side)
    if len(node.grid) == 1 and node.name not in maps.places:
        picture, mark_of, _ = _cells(place.unit_owners.T, sites[None], node.sites, side)
        return Drawing(picture | {"kind": "strip", "aspect": 6}, mark_of, "a line")
    return _cells(maps.owners(place), maps.arrange(node, sites), node.sites, side)


def _cells(owners: np.ndarray, sites: np.ndarray, total: int, side: int) -> Drawing:
    """A halo is given in cells of `markShape`, in which a site's groups of features are one."""
    rows, columns = (min(n, side) for n in sites.shape)
    down, across = (np.arange(n) * min(n, side) // n for n in sites.shape)
    mark_of = np.full(total + 1, -1)
    mark_of[sites] = down[:, None] * columns + across
    small = shrink(owners, *(min(n, side) for n in owners.shape))
    picture = {"kind": "grid", "shape": small.shape, "markShape": (rows, columns), "owners": small}
    return Drawing(picture | {"aspect": owners.shape[1] / len(owners)}, mark_of[:total])


def _graph(plan: Plan, maps: Maps, place: Placement, side: int) -> Drawing:
    """A part's sites that would be drawn on one another are one dot."""
    node, owners = place.node, place.unit_owners[:, 0]
    places, note = _scaled(maps.places[node.name]), "a graph"
    if not _is_flat(places, owners):
        places, note = _part_by_part(maps, place), "a graph, part by part"
    key = _cell(places, side // 4 if node.sites > 8 * side else _STEPS) * plan.devices + owners
    _, first, mark_of = np.unique(key, return_index=True, return_inverse=True)
    lines, marks = [np.zeros(0, int)], len(first)
    for name, edges in plan.dataflow.edges.items():
        theirs = maps.places.get(name)
        square = edges.grid == (edges.inputs,) == (node.sites,)
        if square and np.array_equal(theirs, maps.places[node.name]):  # type: ignore[arg-type]
            low, high = np.sort([mark_of[edges.rows()], mark_of[edges.columns]], 0)
            lines.append((low * marks + high)[low != high])
            break
    kept = distinct(np.concatenate(lines))
    starts, ends = divmod(kept[:: 1 + len(kept) * 512 // (side * _MOST_LINES)], marks)
    x, y = np.round(places[first] * _STEPS).astype(int).T
    picture = {"kind": "graph", "x": x, "y": y, "owners": owners[first], "starts": starts}
    extent = {"extent": (int(x.max()), int(y.max())), "aspect": (x.max() + 50) / (y.max() + 50)}
    return Drawing(picture | extent | {"ends": ends}, mark_of, note)


def _scaled(places: np.ndarray) -> np.ndarray:
    return (places - places.min(0)) / (np.ptp(places, axis=0).max() or 1)


def _cell(places: np.ndarray, side: int) -> np.ndarray:
    x, y = np.round(places * side).astype(np.int64).T
    return x * (side + 1) + y


def _is_flat(places: np.ndarray, owners: np.ndarray) -> bool:
    """Otherwise its parts would hide one another."""
    side = max(round(np.sqrt(len(places) / _SITES_A_CELL)), 8)
    cells, devices = _cell(places, side), int(owners.max()) + 1
    keys, counts = np.unique(cells * devices + owners, return_counts=True)
    most = np.zeros(cells.max() + 1, int)
    np.maximum.at(most, keys // devices, counts)
    return bool(most.sum() >= _FLAT * len(places))


def _part_by_part(maps: Maps, place: Placement) -> np.ndarray:
    sites = maps.arrange(place.node, np.arange(place.node.sites))
    places = np.empty((place.node.sites, 2))
    places[sites[sites >= 0]] = np.argwhere(sites >= 0)[:, ::-1]
    return _scaled(places)
