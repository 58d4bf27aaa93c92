"""The owners of each space of sites: grids are cut by geometry, and then graphs to suit them."""

import math
from collections.abc import Mapping
from functools import cache

import numpy as np

from partition.ir.connectivity import Edges, Flat, Window
from partition.ir.dataflow import Dataflow, LayerNode
from partition.ir.parts import Parts, cut_line, cut_work
from partition.planning.cut.grids import COPIES_FOR_A_MESSAGE, Cuts, choose_cuts, cut_grid
from partition.planning.cut.pooling import find_pooling, graph_of
from partition.planning.cut.spaces import Space, find_spaces

# Given an earlier plan for other devices, a graph is cut anew only up to this many connections.
_QUICK_CONNECTIONS = 200_000


class Owners:
    """A pinned layer fixes its whole space. `before` has the parts of a plan to follow, if any."""

    def __init__(
        self, flow: Dataflow, devices: int, pinned: Mapping[str, Parts], before: Mapping[str, Parts]
    ) -> None:
        self._flow, self._devices = flow, devices
        self._spaces = spaces = find_spaces(flow)
        self._cuts, self._grid = cache(self._choose_cuts), cache(self._cut_grid)
        self._known = {spaces[n]: pinned[n] for n in reversed(spaces) if n in pinned}
        same = {name: x for name, x in before.items() if len(x.counts) == devices}
        self._on_graphs = self._find_graphs() if devices > 1 else []
        self._pooling = find_pooling(flow, spaces, devices, pinned)
        self._connections: dict[Edges, Parts] = {}
        self.has_slabs = False  # whose devices must keep their numbers
        for space in (x for x in self._on_graphs if x not in self._known):
            earlier = space.layers[0].name in same
            if not earlier and (slabs := self._in_slabs(space)) is not None:
                self._known[space], self.has_slabs = Parts(slabs, devices), True
        large = sum(len(edges.columns) for edges in flow.edges.values()) > _QUICK_CONNECTIONS
        while waiting := [space for space in self._on_graphs if space not in self._known]:
            # Onwards from owners that are settled. Otherwise from the last layer to the first, so
            # that a layer's inputs are put where they are read.
            space = next(filter(self._reads_settled, waiting), waiting[-1])
            names = [node.name for node in space.layers]
            follow = next(filter(None, map((before if large else same).get, names)), None)
            owners = self._follow(space, follow) if follow else self._cut_graph(space)
            self._known[space] = Parts(owners, devices)

    def of(self, node: LayerNode) -> Parts:
        space = self._spaces.get(node.name)
        return (space and self._known.get(space)) or self._grid(node.home_grid)

    def of_connections(self, node: LayerNode) -> Parts | None:
        """Of those that it works on, if they lie with their sources."""
        if (edges := graph_of(node)) not in self._pooling or not edges:
            return None
        if edges not in self._connections:
            sources = self.of(self._pooling[edges].sources.layers[0])
            self._connections[edges] = Parts(sources.owners[edges.columns], self._devices)
        return self._connections[edges]

    def is_cut(self, node: LayerNode) -> bool:
        return self._spaces.get(node.name) in self._known

    def _find_graphs(self) -> list[Space]:
        """The spaces to cut as graphs: those with a layer on a graph, and those that feed such a
        space and have no window, which would favour a geometric cut."""
        found: dict[Space, None] = {}
        for node in reversed(self._flow.layers):
            own = self._spaces.get(node.name)
            if own and (node.edges or own in found):
                found[own] = None
                if isinstance(node.connectivity, Edges | Flat):
                    above = filter(None, map(self._spaces.get, node.inputs))
                    found |= {space: None for space in above if not _has_window(space)}
        return list(found)[::-1]

    def _is_settled(self, space: Space) -> bool:
        flat = any(isinstance(node.connectivity, Flat) for node in space.layers)
        return space in self._known or not (space in self._on_graphs or flat)

    def _reads_settled(self, space: Space) -> bool:
        readers = (node for node in space.layers if isinstance(node.connectivity, Edges | Window))
        sources = filter(None, (self._spaces.get(node.inputs[0]) for node in readers))
        return any(map(self._is_settled, sources))

    def _in_slabs(self, space: Space) -> np.ndarray | None:
        from partition.planning.cut.graphs import Graphs, in_slabs  # imports SciPy

        return in_slabs(Graphs(self._flow, self._spaces, self._pooling), space, self._devices)

    def _cut_graph(self, space: Space) -> np.ndarray:
        from partition.planning.cut.graphs import Graphs, cut_space

        def owners_of(other: Space) -> np.ndarray | None:
            return self.of(other.layers[0]).owners if self._is_settled(other) else None

        graphs = Graphs(self._flow, self._spaces, self._pooling)
        return cut_space(graphs, space, owners_of, self._devices)

    def _follow(self, space: Space, before: Parts) -> np.ndarray:
        if len(before.counts) == self._devices:
            return before.owners
        graphs = [node.edges for node in space.layers if node.edges]
        work = sum((edges.degrees for edges in graphs), np.ones_like(before.owners))
        order, owners = np.argsort(before.owners, kind="stable"), np.empty_like(before.owners)
        owners[order] = cut_work(work[order], self._devices)
        return owners

    def _cut_grid(self, grid: tuple[int, ...]) -> Parts:
        cuts = self._cuts(len(grid))
        owners = cut_grid(grid, cuts) if cuts else cut_line(math.prod(grid), self._devices)
        return Parts(owners, self._devices)

    def _choose_cuts(self, rank: int) -> Cuts | None:
        """The cuts for all grids of that rank. Each window counts by the cost of a halo site."""
        windows: list[tuple[Window, float]] = []
        for node in self._flow.primitives:
            window, source = node.connectivity, node.source
            if isinstance(window, Window) and len(node.grid) == rank and node.index.plain:
                sent = node.writes or source.scope in self._spaces
                features = (node if node.writes else source).features
                windows.append((window, features / (1 if sent else COPIES_FOR_A_MESSAGE)))
        return choose_cuts(windows, self._devices) if windows else None


def _has_window(space: Space) -> bool:
    windows = (x.connectivity for layer in space.layers for x in layer.primitives)
    return any(isinstance(window, Window) and window.size > 1 for window in windows)
