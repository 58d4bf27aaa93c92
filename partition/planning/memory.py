"""What one device holds during a training step. Parts are padded to one size, so all hold alike."""

import math
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from partition.dsl import AvgPool, L2Pool
from partition.dsl.connectivity import Edges
from partition.dsl.graph import Graph
from partition.planning.links import Link, Route
from partition.planning.placement import Placement, Split
from partition.planning.traffic import VALUE_BYTES

INDEX_BYTES = 4


class Memory(NamedTuple):
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    tables: int


def weight_bytes(place: Placement, trained: bool = False) -> int:
    """One device's, with padding: all of the layer's weights, or only those that are `trained`."""
    held = 0
    for name, shape in place.node.weights.items():
        if not (trained and name in place.node.wiring.running):
            size, parts = math.prod(shape), place.parts_of(name)
            held += size * parts.size // max(len(parts.owners), 1) if parts else size
    return held * VALUE_BYTES


def input_bytes(graph: Graph, batch: int) -> int:
    return sum(math.prod(node.shape) for node in graph.inputs) * batch * VALUE_BYTES


def undivided_bytes(graph: Graph, batch: int) -> int:
    """The least that a device holds, however many there are: the whole inputs and outputs."""
    outputs = sum(math.prod(graph.nodes[name].shape) for name in graph.output_names)
    return input_bytes(graph, batch) + outputs * batch * VALUE_BYTES


def result_values(place: Placement) -> int:
    """One device's, for one example."""
    return (place.parts.size if place.result_parts else place.node.sites) * place.node.features


def buffer_values(link: Link) -> int:
    return link.buffer_size * link.source.features


def halo_values(link: Link) -> int:
    return sum(round.size for round in link.rounds) * link.source.features


def table_bytes(place: Placement) -> int:
    if place.split is Split.NONE:
        return 0
    entries = place.parts.size + place.work.size * (place.split is not Split.OUTPUTS)
    for link in place.all_links:
        if isinstance(link.connectivity, Edges):
            entries += 5 * place.connections.size + link.readers.size + link.buffer_size
        elif link.needs_taps:
            entries += link.readers.size * int(link.selective.size)
        if link.devices > 1 and link.route in (Route.TAKE, Route.GATHER):
            entries += link.buffer_size
        entries += sum(round.size for round in link.rounds)
    return entries * INDEX_BYTES


def memory(
    graph: Graph,
    placements: Mapping[str, Placement],
    batch: int,
    slots: float = 1,
    frozen: Collection[str] = (),
    in_step: bool = True,
) -> Memory:
    """At a step's fullest, with `slots` values of optimiser state for each weight not `frozen`.

    A replica `in_step` applies each gradient soon after it is made. Any other holds them all.
    """
    places, size = placements.values(), batch * VALUE_BYTES
    trained = {p.node.name: weight_bytes(p, True) * (p.node.name not in frozen) for p in places}
    kept = list(accumulate(_kept_values(graph, placements)))
    peak = (kept[-1] + _output_values(graph, placements)) * size
    gradients = made = largest = 0
    for place, values in zip(reversed([*places]), reversed(kept), strict=True):
        own = trained[place.node.name]
        uses = 1 + (place.node.name in graph.tied)
        # A tied kernel has two gradients, and is copied for its update.
        made, largest = made + own * uses, max(largest, own * (2 * uses - 1))
        gradients = min(made, largest) if in_step else made
        peak = max(peak, gradients + (values + _passing_values(graph, place)) * size)
    return Memory(
        weights=sum(map(weight_bytes, places)),
        gradients=gradients,
        optimizer=int(slots * sum(trained.values())),
        activations=peak - gradients + input_bytes(graph, batch),
        tables=sum(map(table_bytes, places)),
    )


def _is_copied(link: Link) -> bool:
    """Whether the readers' buffer is another array than the source."""
    alone = link.route is Route.GATHER and link.devices == 1
    joined = bool(link.rounds) and not link.apart
    return joined or (link.route in (Route.TAKE, Route.GATHER) and not alone)


def _kept_values(graph: Graph, placements: Mapping[str, Placement]) -> Iterator[int]:
    """For each layer: the values of one example that wait for its backward pass."""
    held = {node.name for node in graph.inputs}
    for place in placements.values():
        layer, wiring, values = place.node.layer, place.node.wiring, 0
        # The compiler merges a pointwise layer with its neighbours, and works it out again.
        if wiring.pointwise or isinstance(layer, AvgPool):
            yield 0
            continue
        for link in place.links:
            if _is_copied(link):
                values += buffer_values(link)
            elif link.source.name not in held:
                values += buffer_values(link)
                held.add(link.source.name)
            else:
                values += halo_values(link)
        normalises = wiring.moments or wiring.running or wiring.surround
        if place.rectifies or isinstance(layer, L2Pool):  # its result, which its readers share
            values += result_values(place)
            held.add(place.node.name)
        elif normalises or getattr(layer, "activation", None):
            values += result_values(place)
        yield values


def _passing_values(graph: Graph, place: Placement) -> int:
    """Those that a layer holds only while it runs: the gradients of its result and its buffers."""
    if place.split is Split.NONE:
        return 0
    values = result_values(place)
    for link in place.all_links:
        if link is place.inner or link.source.name in graph.learned:
            values += buffer_values(link)
        elif link.route is Route.TAKE and (link.devices > 1 or link.source not in graph.inputs):
            values = max(values, buffer_values(link))  # taken first, and then transposed
    return values


def _output_values(graph: Graph, placements: Mapping[str, Placement]) -> int:
    """Every device has each output, a copy if it is gathered, and one's gradient at a time."""
    sizes = [math.prod(graph.nodes[name].shape) for name in graph.output_names]
    places = [placements[name] for name in graph.output_names]
    gathered = any(place.devices > 1 and place.result_parts for place in places)
    return (1 + gathered) * sum(sizes) + max(sizes)
