"""Owners for layers on graphs, with the least halo for what they read and for what reads them."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from partition.errors import UsageError
from partition.ir.connectivity import Edges, Everything, Incoming, SameSite, Selective
from partition.ir.dataflow import Dataflow
from partition.ir.parts import Parts, cut_work
from partition.ir.slabs import Slabs
from partition.planning.cut.balance import excess, rebalance
from partition.planning.cut.grids import COPIES_FOR_A_MESSAGE
from partition.planning.cut.hypergraphs import CutError, Hypergraph, cuts_of, one_hot
from partition.planning.cut.neighbours import follow_anchors
from partition.planning.cut.pooling import Pooling, moves_targets
from partition.planning.cut.propagation import cut_without_structure
from partition.planning.cut.spaces import Space

MOST_CONNECTIONS = 100_000_000
_SLAB_EXCESS = 0.05  # of a mean part, by which slabs may be less even than a cut


class _Read(NamedTuple):
    """A connectivity between two spaces. None stands for a value that every device has."""

    connectivity: Selective
    inputs: int
    source: Space | None
    readers: Space


class Graphs(NamedTuple):
    flow: Dataflow
    spaces: dict[str, Space]
    pooling: dict[Edges, Pooling]


def in_slabs(graphs: Graphs, space: Space, devices: int) -> np.ndarray | None:
    """The owners under which an output lies where a loss wants it. It gives them only if the
    largest halo that they could have is less than it would take to move the output."""
    ends = [x for x in space.layers if x.name in graphs.flow.output_names and x.index.plain]
    if not ends or (output := max(ends, key=lambda x: x.features)).is_vector:
        return None
    slabs = Slabs(output.grid, devices)
    parts = Parts(slabs.unpadded(slabs.parts.owners.reshape(slabs.window.grid), 0), devices)
    spared = output.sites * output.features * COPIES_FOR_A_MESSAGE * (1 - 1 / devices)
    for read, cost in _costs(graphs, space).items():
        if read.source in (space, None):  # then its own cut matters more
            return None
        spared -= cost * sum(len(read.connectivity.sources(parts.sites(d))) for d in range(devices))
    even = excess(parts.owners, _loads(graphs, space), devices) <= _SLAB_EXCESS
    return parts.owners if spared > 0 and even else None


def _costs(graphs: Graphs, space: Space) -> Counter[_Read]:
    costs: Counter[_Read] = Counter()
    for read, cost in _reads(graphs):
        if space in (read.source, read.readers):
            costs[read] += cost
    return costs


def cut_space(
    graphs: Graphs, space: Space, owners_of: Callable[[Space], np.ndarray | None], devices: int
) -> np.ndarray:
    """The owner of each site, given the owners of those other spaces that have them already."""
    loads = _loads(graphs, space)
    weights = _weights(loads)
    if devices >= len(weights):
        return cut_work(np.ones_like(weights), devices)
    costs = _costs(graphs, space)
    inside = {read.connectivity for read in costs if read.source is read.readers}
    reads = [read for read in costs if read.source or read.connectivity not in inside]
    size = sum(np.prod(read.readers.grid) * read.connectivity.size for read in reads)
    if size > MOST_CONNECTIONS:
        raise UsageError(
            f"layer {space.layers[0].name!r} and its neighbours have {size:,.0f} connections to "
            f"cut; the limit is {MOST_CONNECTIONS:,}, so give its owners with owners="
        )
    pieces = [(*_nets(read, space, owners_of, devices), costs[read]) for read in reads]
    pieces = [piece for piece in pieces if piece[0].nnz]
    if not pieces:
        return cut_work(weights, devices)
    hypergraph = Hypergraph(
        sparse.vstack([nets for nets, _, _ in pieces], format="csr"),
        sparse.vstack([anchors for _, anchors, _ in pieces], format="csr"),
        np.concatenate([np.full(nets.shape[0], cost) for nets, _, cost in pieces]),
    )
    try:
        return best_cut(hypergraph, loads)
    except CutError as error:
        raise UsageError(
            f"Mt-KaHyPar could not cut layer {space.layers[0].name!r} for {devices:,} devices "
            f"({error}); try another number of devices, or give its owners with owners="
        ) from None


def _weights(loads: np.ndarray) -> np.ndarray:
    """Each load counts alike, and a little more for each site keeps idle ones spread out."""
    return 1 + (loads * (32 * len(loads)) // loads.sum(0)).sum(1)


def best_cut(graph: Hypergraph, loads: np.ndarray) -> np.ndarray:
    """Owners under which each of the `loads`, [site, kind], is in balance."""
    weights, devices = _weights(loads), graph.anchors.shape[1]
    found = [follow_anchors(graph, weights)] if graph.anchors.nnz else []
    if not found or np.diff(graph.nets.indptr).max() > 1:  # sites depend on one another
        quick = cut_without_structure(graph, weights)
        found += cuts_of(graph, weights) if quick is None else [quick]
    found = [rebalance(graph, owners, loads) for owners in found]
    return min(found, key=lambda owners: (excess(owners, loads, devices), graph.cut(owners)))


def _loads(within: Graphs, space: Space) -> np.ndarray:
    """[site, kind]: the work of each kind of layer in the space."""
    flow, _, pooling = within
    own = (node.edges or node.index.edges for node in space.layers)
    graphs = dict.fromkeys(x if x and x.size and x not in pooling else None for x in own)
    graphs |= {x.reverse: None for x in pooling.values() if x.sources is space}
    names = {node.name for node in space.layers}
    if any(isinstance(x.connectivity, Everything) and x.inputs[0] in names for x in flow.layers):
        graphs[None] = None
    alike = np.ones(space.layers[0].homes, np.int64)
    return np.stack([edges.degrees if edges else alike for edges in graphs], 1).astype(np.int64)


def _reads(graphs: Graphs) -> Iterator[tuple[_Read, int]]:
    """Each way in which sites read other sites, with the cost of sending one site."""
    flow, spaces, pooling = graphs
    for node in flow.primitives:
        if not (own := spaces.get(node.scope)) or not (node.index.plain or node.along):
            continue
        if node.along and node.along in pooling:
            sources, reverse = pooling[node.along]
            if moves_targets(node):
                cost = node.features * COPIES_FOR_A_MESSAGE
                yield _Read(reverse, reverse.inputs, own, sources), cost
            continue
        for connectivity, source in zip(node.reads, node.operands, strict=True):
            above = spaces.get(source.scope) if source.index.plain else None
            if node.writes and above:
                cost = node.features * COPIES_FOR_A_MESSAGE
                yield _Read(node.writes, node.sites, own, above), cost
            elif not isinstance(connectivity, Everything | SameSite | Incoming):
                cost = source.features * (COPIES_FOR_A_MESSAGE if above else 1)
                yield _Read(connectivity, source.sites, above, own), cost


def _nets(
    read: _Read, space: Space, owners_of: Callable[[Space], np.ndarray | None], devices: int
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Each input site becomes a hyperedge that joins it to the sites that read it. It gives each
    hyperedge's sites in this space, and the devices of those that have owners already."""
    matrix = _matrix(read)
    readers = matrix.T.tocsr()
    itself = sparse.eye_array(read.inputs, dtype=np.int32, format="csr")
    nowhere = sparse.csr_array((read.inputs, devices), dtype=np.int32)
    if read.readers is not space:
        owners = owners_of(read.readers)
        if owners is None:  # what one site reads had best lie together
            return matrix, sparse.csr_array((readers.shape[1], devices), dtype=np.int32)
        return itself, _ones(readers @ one_hot(owners, devices))
    if read.source is space:
        return _ones(readers + itself), nowhere
    owners = owners_of(read.source) if read.source else None
    return readers, nowhere if owners is None else one_hot(owners, devices)


def _matrix(read: _Read) -> sparse.csr_array:
    """[output site, input site]"""
    connectivity, sites = read.connectivity, read.readers.layers[0].homes
    if isinstance(connectivity, Edges):
        rows, columns = connectivity.rows(), connectivity.columns
    else:
        taps = connectivity.taps(np.arange(sites))
        rows, columns = np.nonzero(taps >= 0)[0], taps[taps >= 0]
    ones = np.ones(len(rows), np.int32)
    return _ones(sparse.csr_array((ones, (rows, columns)), (sites, read.inputs)))


def _ones(matrix: sparse.csr_array) -> sparse.csr_array:
    return (matrix > 0).astype(np.int32)
