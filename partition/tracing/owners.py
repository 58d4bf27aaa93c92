"""The owners of each divided axis, by its length. Grids lie in slabs, a graph's sites are cut as a
hypergraph, and every other axis follows those that it is linked to."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment

from partition.ir.parts import cut_line, stable_order
from partition.ir.slots import Slots, of_owners, slabs
from partition.planning.cut.balance import rebalance
from partition.planning.cut.hypergraphs import Hypergraph, one_hot
from partition.planning.cut.neighbours import follow_anchors
from partition.planning.cut.propagation import by_breadth
from partition.planning.cut.quick import sampled_cut, slabs_will_do
from partition.tracing.axes import divided
from partition.tracing.lowering.room import Room, most_rows
from partition.tracing.reading.folding import Folder
from partition.tracing.ways.way import Link, Way

# A site counts as at most this many usual ones, since a hub's connections can lie elsewhere.
_HUB = 8
_FIRST_PINS = 1_000_000  # of the sample for a function's first cut. Later ones must be quicker
# Owners are kept until this many times as many connections cross them as when they were cut.
_WORN = 1.3


class Owners:
    """The cuts from `before` are kept while they are nearly as good as they were."""

    def __init__(
        self, ways: Iterable[Way], fold: Folder, devices: int, before: "Owners | None"
    ) -> None:
        ways, self._devices, self._first = list(ways), devices, before is None
        self._links = _distinct(ways, fold) if devices > 1 else []
        self._lengths = {x.shape[a] for way in ways for x, a in divided(way)}
        self._grids = {x.shape[a] for way in ways if way.windowed for x, a in divided(way)}
        self._changing = _reached(self._links) - self._grids
        self._cuts: dict[int, Slots] = dict(before._cuts) if before else {}
        self._crossing = self._choose()
        chance = 0.8 * (1 - 1 / devices)  # nearly what random owners give
        if before and self._crossing <= min(_WORN * before._crossing + 0.01, chance):
            self._crossing = before._crossing
        elif before:
            self._cuts = {}
            self._crossing = self._choose()

    def layouts(self, room: Room) -> dict[int, Slots]:
        """With spare room for those that change."""
        found: dict[int, Slots] = {}
        for length, own in self._layouts.items():
            if (link := self._nested.get(length)) and link.nested:
                own = found[link.source].nested(*link.nested)
            elif own.changes:
                own = room.slots(length, own)
            found[length] = own
        return {length: found[length] for length in self._lengths}

    def _choose(self) -> float:
        """Gives the share of the changing connections that lead to another device."""
        self._layouts = layouts = {n: slabs(n, self._devices) for n in self._grids}
        self._nested: dict[int, Link] = {}
        while True:
            while self._add_follower():
                pass
            if not (rest := self._lengths - layouts.keys()):
                break
            if (root := next((n for n in self._cuts if n in rest), None)) is None:
                root = self._add_cut(rest)
            layouts[root] = self._cuts[root]
        changing = [x for x in self._links if x.changes and len(x.rows)]
        return max((_crossing(x, layouts) / len(x.rows) for x in changing), default=0)

    def _slots(self, owners: np.ndarray) -> Slots:
        slots = of_owners(owners, self._devices)
        return Slots(slots.table, slots.length, slots.length in self._changing)

    def _add_cut(self, rest: set[int]) -> int:
        links, devices = self._links, self._devices
        graphs = [x for x in _graphs(links) if x[0] in rest and x[0] > devices and x[2].nnz]
        # A graph on one set of sites comes first, and of those the one with the most at each site.
        root = max(graphs, key=lambda x: (x[1], x[2].nnz / x[0] ** 0.5), default=(min(rest), False))
        length, self._cuts[root[0]] = root[0], slabs(root[0], devices)
        if nets := [x[2] for x in graphs if x[:2] == root[:2]]:
            graph = Hypergraph.of(sparse.vstack(nets, format="csr"), devices)
            loads = _loads(length, links, devices)
            if self._first:
                owners = sampled_cut(graph, loads, _FIRST_PINS)
            elif slabs_will_do(graph, owners := by_breadth(graph, loads.sum(1))):
                owners = rebalance(graph, owners, loads)
            else:
                owners = sampled_cut(graph, loads)
            self._cuts[length] = self._slots(_like_shards(owners, devices))
        return length

    def _add_follower(self) -> bool:
        """The next axis whose owners follow from known ones."""
        known = self._layouts
        ahead = (x for x in self._links if x.readers not in known and x.source in known)
        behind = (x.source for x in self._links if x.source not in known and x.readers in known)
        if (link := next(ahead, None)) and link.nested:
            self._nested[link.readers] = link
            known[link.readers] = known[link.source].nested(*link.nested)
        elif length := link.readers if link else next(behind, 0):
            known[length] = self._follow(length)
        return bool(link or length)

    def _follow(self, length: int) -> Slots:
        layouts, devices, links = self._layouts, self._devices, self._links
        turned = [Link(x.source, x.readers, x.columns, x.rows, x.graph) for x in links]
        known = [x for x in (*links, *turned) if x.readers == length and x.source in layouts]
        first, above = known[0], layouts[known[0].source]
        if not above.changes and above.in_slabs and (not first.graph or length % devices == 0):
            owners = np.full(length, -1)
            owners[first.rows] = above.owners[first.columns]
            if (np.diff(owners[owners >= 0]) >= 0).all():
                return slabs(length, devices)
        if (np.diff(first.rows) > 0).all():
            single = [x for x in known if x is first or (np.diff(x.rows) > 0).all()]
            return self._slots(_with_ends(single, layouts, devices))
        pulls = [_matrix(x) @ one_hot(layouts[x.source].owners, devices) for x in known]
        itself = sparse.eye_array(length, dtype=np.int32, format="csr")
        ones = np.ones(length, np.int64)
        return self._slots(follow_anchors(Hypergraph(itself, sum(pulls, pulls[0]), ones), ones))


def _like_shards(owners: np.ndarray, devices: int) -> np.ndarray:
    """The same parts, numbered so that the fewest rows travel to and from a sharded array."""
    shared = one_hot(owners, devices).T @ one_hot(cut_line(len(owners), devices), devices)
    return linear_sum_assignment(shared.toarray(), maximize=True)[1][owners]


def _reached(links: list[Link]) -> set[int]:
    """The lengths that links join to one that changes."""
    found = {n for x in links if x.changes for n in x[:2]}
    while more := {n for x in links if found & {*x[:2]} for n in x[:2]} - found:
        found |= more
    return found


def _degrees(link: Link) -> tuple[np.ndarray, int]:
    """Of its source's rows, and the most that are not a hub's."""
    degrees = np.bincount(link.columns, minlength=link.source)
    return degrees, _HUB * int(np.median(degrees[degrees > 0])) if len(link.columns) else 0


def _crossing(link: Link, layouts: dict[int, Slots]) -> int:
    away = layouts[link.readers].owners[link.rows] != layouts[link.source].owners[link.columns]
    return int(np.minimum(np.bincount(link.columns[away]), _degrees(link)[1]).sum())


def _with_ends(links: list[Link], layouts: dict[int, Slots], devices: int) -> np.ndarray:
    """Each connection lies with its first end where there is room, or else with another. Those of
    hubs, such as padding, wait until the others have their places, and only fill gaps."""
    length = links[0].readers
    owners, held = np.full(length, -1, np.int32), np.zeros(devices, np.int64)
    even = -(-length // devices)

    def admit(link: Link, chosen: Any, most: int) -> None:
        rows, wishes = link.rows[chosen], layouts[link.source].owners[link.columns[chosen]]
        room, counts = np.maximum(most - held, 0), np.bincount(wishes, minlength=devices)
        if (counts > room).any():
            order = stable_order(wishes, devices)
            places = np.arange(len(rows)) - (np.cumsum(counts) - counts).repeat(counts)
            granted = order[places < room.repeat(counts)]
            rows, wishes = rows[granted], wishes[granted]
        owners[rows] = wishes
        held[:] += np.minimum(counts, room)

    degrees, most = _degrees(links[0])
    admit(links[0], degrees[links[0].columns] <= most, most_rows(length, devices) - 1)
    for link in links if held.sum() < length else ():
        admit(link, owners[link.rows] < 0, even)
    rest = np.flatnonzero(owners < 0)
    owners[rest] = np.arange(devices).repeat(np.maximum(even - held, 0))[: len(rest)]
    return owners


def _distinct(ways: list[Way], fold: Folder) -> list[Link]:
    """Those that write come first: a connection lies with its target."""
    found: dict[tuple[object, ...], Link] = {}
    keyed = {(getattr(way, "key", id(way)), way.e.name): way for way in ways}
    for link in (link for way in keyed.values() for link in way.links(fold)):
        content = (hashlib.sha1(np.ascontiguousarray(x, np.int32).data).digest() for x in link[2:4])
        key = *link[:2], link.nested, *content
        key += (link.changes,)
        known = key in found and (found[key].writes or not link.writes)
        if (len(link.rows) or link.changes) and not known:
            found.pop(key, None)
            found[key] = link
    return sorted(
        found.values(), key=lambda link: (not link.nested, not link.writes, not link.graph)
    )


def _matrix(link: Link) -> sparse.csr_array:
    ones = np.ones(len(link.rows), np.int32)
    return sparse.csr_array((ones, (link.rows, link.columns)), link[:2])


def _graphs(links: list[Link]) -> Iterator[tuple[int, bool, sparse.csr_array]]:
    """A length, whether its sites read one another, and the hyperedges [net, site] on them."""
    by_reader: dict[int, list[Link]] = defaultdict(list)
    for link in links:
        by_reader[link.readers] += [link] * bool(link.graph or link.nested)
    for readers, own in by_reader.items():
        for link in (x for x in own if x.graph and (np.diff(x.columns) < 0).any()):
            home = next((x for x in own if x is not link), None)
            if readers == link.source:
                nets, other = _matrix(link).T, readers
            elif home and (link is not own[0] or not (np.diff(home.columns) < 0).any()):
                nets, other = _matrix(link).T @ _matrix(home), home.source
            else:
                nets, other = _matrix(link).T, readers
                if len(link.rows) <= readers:
                    continue
            if other == link.source:
                yield other, True, nets + sparse.eye_array(other, dtype=np.int32)
            else:
                yield link.source, False, nets.T


def _loads(length: int, links: list[Link], devices: int) -> np.ndarray:
    """[site, kind]: the site itself, and its rows of each axis that follows it."""
    homes = {link.readers: link for link in reversed(links) if link.graph or link.nested}
    degrees = [_degrees(x) for x in homes.values() if x.source == length != x.readers]
    loads = [np.minimum(x, most) for x, most in degrees if (x > 0).sum() > devices]
    return np.stack([np.ones(length, np.int64), *loads], 1)
