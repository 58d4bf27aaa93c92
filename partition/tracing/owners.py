"""The owners of each divided axis, by its length. Grids lie in slabs, a graph's sites are cut as a
hypergraph, and every other axis follows those that it is linked to."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from scipy import sparse

from partition.errors import UsageError
from partition.planning.cut.graphs import best_cut
from partition.planning.cut.hypergraphs import CutError, Hypergraph, one_hot
from partition.planning.cut.neighbours import follow_anchors
from partition.tracing.axes import divided
from partition.tracing.lowering.slots import Slots, of_owners, slabs
from partition.tracing.reading.folding import Folder
from partition.tracing.ways.way import Link, Way

_MOST_IMBALANCE = 1.1
# A site counts as at most this many usual ones, since a hub's connections can lie elsewhere.
_HUB = 8
# Of a large graph whose sites are in more hyperedges than this, a sample is cut, which is quicker.
_MOST_NETS, _MANY_PINS = 12, 1_000_000


def find_owners(ways: Iterable[Way], fold: Folder, devices: int) -> dict[int, Slots]:
    ways = list(ways)
    links, lengths = _distinct(ways, fold), {x.shape[a] for way in ways for x, a in divided(way)}
    layouts = {
        x.shape[a]: slabs(x.shape[a], devices)
        for way in ways
        if way.windowed
        for x, a in divided(way)
    }
    while True:
        while found := _follower(links, layouts, devices):
            layouts[found[0]] = found[1]
        if not (rest := lengths - layouts.keys()):
            return {length: layouts[length] for length in lengths}
        graphs = [x for x in _graphs(links) if x[0] in rest and x[0] > devices]
        # A graph on one set of sites comes first, and of those the one with the most at each site.
        root = max(graphs, key=lambda x: (x[1], x[2].nnz / x[0] ** 0.5), default=(min(rest), False))
        nets = [x[2] for x in graphs if x[:2] == root[:2]]
        layouts[root[0]] = _cut(root[0], nets, links, devices) if nets else slabs(root[0], devices)


def _distinct(ways: list[Way], fold: Folder) -> list[Link]:
    """Those that write come first: a connection lies with its target."""
    found: dict[tuple[object, ...], Link] = {}
    keyed = {(getattr(way, "key", id(way)), way.e.name): way for way in ways}
    for link in (link for way in keyed.values() for link in way.links(fold)):
        content = (hashlib.sha1(np.ascontiguousarray(x, np.int32).data).digest() for x in link[2:4])
        key = *link[:2], link.nested, *content
        if len(link.rows) and not (key in found and (found[key].writes or not link.writes)):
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


def _cut(length: int, nets: list[sparse.csr_array], links: list[Link], devices: int) -> Slots:
    pins = (sparse.vstack(nets, format="csr") > 0).astype(np.int32)
    if (share := max(_MOST_NETS * length, _MANY_PINS) / pins.nnz) < 1:
        # NumPy never changes this generator's stream, so every process finds the same cut.
        pins = pins[np.random.RandomState(0).rand(pins.shape[0]) < share]
    graph = Hypergraph(
        pins,
        sparse.csr_array((pins.shape[0], devices), dtype=np.int32),
        np.ones(pins.shape[0], np.int64),
    )
    homes = {link.readers: link for link in reversed(links) if link.graph or link.nested}
    degrees = [
        np.bincount(x.columns, minlength=length)
        for x in homes.values()
        if x.source == length != x.readers
    ]
    loads = [
        np.minimum(x, _HUB * int(np.median(x[x > 0]))) for x in degrees if (x > 0).sum() > devices
    ]
    try:
        return of_owners(best_cut(graph, np.stack([np.ones(length, np.int64), *loads], 1)), devices)
    except CutError as error:
        raise UsageError(
            f"Mt-KaHyPar could not cut a graph of {length:,} sites for {devices:,} devices "
            f"({error}); try another number of devices"
        ) from None


def _follower(
    links: list[Link], layouts: dict[int, Slots], devices: int
) -> tuple[int, Slots] | None:
    """The next axis whose owners follow from known ones."""
    for link in links:
        if link.readers not in layouts and link.source in layouts:
            if link.nested:
                return link.readers, layouts[link.source].nested(*link.nested)
            return link.readers, _follow(link.readers, links, layouts, devices)
    behind = (x.source for x in links if x.source not in layouts and x.readers in layouts)
    return next(((n, _follow(n, links, layouts, devices)) for n in behind), None)


def _follow(length: int, links: list[Link], layouts: dict[int, Slots], devices: int) -> Slots:
    turned = [Link(x.source, x.readers, x.columns, x.rows, x.graph) for x in links]
    known = [x for x in (*links, *turned) if x.readers == length and x.source in layouts]
    first, owners = known[0], np.full(length, -1)
    owners[first.rows] = layouts[first.source].owners[first.columns]
    ordered = layouts[first.source].in_slabs and (np.diff(owners[owners >= 0]) >= 0).all()
    if ordered and (not first.graph or length % devices == 0):
        return slabs(length, devices)
    single = len(first.rows) == length and owners.min() >= 0
    if not single or np.bincount(owners).max() > _MOST_IMBALANCE * length / devices + 1:
        pulls = [_matrix(x) @ one_hot(layouts[x.source].owners, devices) for x in known]
        itself, ones = (
            sparse.eye_array(length, dtype=np.int32, format="csr"),
            np.ones(length, np.int64),
        )
        owners = follow_anchors(Hypergraph(itself, sum(pulls, pulls[0]), ones), ones)
    return of_owners(owners, devices)
