"""Any layer's sites as a flat picture: a line in rows, a volume in slices, a graph by parts."""

import math
from functools import cached_property

import numpy as np

from partition.ir.nodes import Node
from partition.ir.parts import Parts
from partition.ir.placement import Placement, Split
from partition.planning.plans import Plan

_MOST_SLICES, _SLICES_A_ROW = 9, 3


def drawn(plan: Plan) -> list[Placement]:
    """The layers that lie in parts. Connections and sequences lie with sites, and get no map."""
    places = (plan.placements[layer.name] for layer in plan.dataflow.layers if layer.index.plain)
    return [place for place in places if place.result_parts and place.split is not Split.BATCH]


class Maps:
    def __init__(self, plan: Plan) -> None:
        self._flow, self._placements = plan.dataflow, plan.placements

    def arrange(self, node: Node, values: np.ndarray) -> np.ndarray:
        """[row, column]: a value for each site, with -1 where there is no site."""
        if (places := self.places.get(node.name)) is not None:
            return _by_place(values, places, self._placements[node.name].choice.parts)
        if len(node.grid) == 1:
            return _in_rows(values, max(math.isqrt(2 * len(values)), min(len(values), 16)))
        if len(node.grid) == 2:
            return values.reshape(node.grid)
        slices = values.reshape(-1, *node.grid[-2:])[_slices(node)]
        gap = max(min(node.grid[-2:]) // 8, 1)
        across = min(len(slices), _SLICES_A_ROW)
        apart = np.pad(slices, [(0, -len(slices) % across), (0, gap), (0, gap)], constant_values=-1)
        rows = [np.hstack(list(row)) for row in np.split(apart, len(apart) // across)]
        return np.vstack(rows)[:-gap, :-gap]

    def owners(self, place: Placement) -> np.ndarray:
        """A site that is split by features is a block of cells, one for each group."""
        groups = [self.arrange(place.node, owners) for owners in place.unit_owners.T]
        if len(groups) == 1:
            return groups[0]
        high = max(n for n in range(1, math.isqrt(len(groups)) + 1) if len(groups) % n == 0)
        blocks = np.stack(groups).reshape(high, -1, *groups[0].shape)
        return blocks.transpose(2, 0, 3, 1).reshape(high * len(groups[0]), -1)

    def note(self, place: Placement, drawing: str = "") -> str:
        """How to read the picture, or another `drawing`, to follow the layer's name."""
        node, notes = place.node, []
        if drawing:
            notes.append(drawing)
        elif node.name in self.places:
            notes.append("a graph, part by part")
        elif len(node.grid) == 1:
            notes.append("a line, in rows")
        elif len(node.grid) > 2:
            notes.append(f"slices {', '.join(map(str, _slices(node)))}")
        if (groups := place.unit_owners.shape[1]) > 1:
            notes.append(f"{groups} groups of features a site")
        return f" ({'; '.join(notes)})" if notes else ""

    @cached_property
    def places(self) -> dict[str, np.ndarray]:
        if not self._flow.edges:
            return {}
        from partition.report.layout import place_sites  # imports SciPy

        return place_sites(self._flow)


def shrink(picture: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """The middle of each of that many cells."""
    sizes = zip(picture.shape, (rows, columns), strict=True)
    return picture[np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for old, new in sizes))]


def _slices(node: Node) -> np.ndarray:
    depth = math.prod(node.grid[:-2])
    return shrink(np.arange(depth)[None], 1, min(depth, _MOST_SLICES))[0]


def _in_rows(values: np.ndarray, width: int) -> np.ndarray:
    return np.pad(values, (0, -len(values) % width), constant_values=-1).reshape(-1, width)


def _by_place(values: np.ndarray, places: np.ndarray, parts: Parts) -> np.ndarray:
    """A block for each part, near its neighbours. In a block, sites keep the order of their places.

    Drawn at the places themselves, the parts of a graph that is not flat would hide one another.
    """
    owners, counts = parts.owners, np.maximum(parts.counts, 1)
    x, y = (np.bincount(owners, along, len(counts)) / counts for along in places.T)
    slabs = np.argsort(np.argsort(x)) * math.isqrt(len(counts)) // len(counts)
    by_part, across = np.lexsort((places[:, 0], owners)), np.empty(len(values))
    across[by_part] = np.arange(len(values)) - np.searchsorted(owners[by_part], owners[by_part])
    height, column = math.isqrt(len(values)), np.empty(len(values), int)
    column[np.lexsort((across / counts[owners], slabs[owners]))] = np.arange(len(values)) // height
    return _in_rows(values[np.lexsort((places[:, 1], owners, y[owners], column))], height).T
