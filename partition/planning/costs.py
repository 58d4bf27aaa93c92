"""What a plan costs in one training step. Bytes are counted; memory and time are predicted."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from partition.dsl.connectivity import Everything
from partition.dsl.graph import Graph, kind
from partition.planning.parts import Parts
from partition.planning.placement import Placement, Route, Split

FLOAT_BYTES = INDEX_BYTES = 4
WEIGHT_COPIES = 3  # the weight, its gradient, and one value of optimiser state


@dataclass(frozen=True)
class Hardware:
    """One device, and its link to the others."""

    flops: float
    memory_bandwidth: float
    link_bandwidth: float
    latency: float


# Round figures for one core of a recent server. They are not calibrated.
HARDWARE = {"cpu": Hardware(flops=50e9, memory_bandwidth=10e9, link_bandwidth=5e9, latency=50e-6)}


class Transfer(NamedTuple):
    """One collective, in values per example, summed over the devices."""

    needed: int
    sent: int


def summarise(
    graph: Graph, placements: Mapping[str, Placement], batch_size: int, hardware: Hardware
) -> dict[str, Any]:
    value_bytes = FLOAT_BYTES * batch_size
    memory = sum(math.prod(node.shape) for node in graph.inputs) * value_bytes
    learned: set[str] = set()  # the values that depend on weights, and so carry a gradient
    layers = []
    for name, place in placements.items():
        node, backward = place.node, place.source.name in learned
        if backward or node.weights:
            learned.add(name)
        transfers = _transfers(place, backward, name in graph.output_names)
        sent = sum(transfer.sent for transfer in transfers) * value_bytes
        weights = node.num_parameters * place.work.size // len(place.work.owners)
        results = place.parts.size if place.split is Split.OUTPUTS else node.sites
        values = (place.buffer_size * place.source.features + results * node.features) * value_bytes
        taps = 0 if isinstance(node.connectivity, Everything) else results * node.connectivity.size
        memory += WEIGHT_COPIES * weights * FLOAT_BYTES + 2 * values + taps * INDEX_BYTES
        passes = 1 + backward + bool(node.weights)
        arithmetic = 2 * (weights or taps * node.features) * batch_size / hardware.flops
        streaming = (weights * FLOAT_BYTES + values) / hardware.memory_bandwidth
        talking = sent / place.devices / hardware.link_bandwidth + len(transfers) * hardware.latency
        layers.append(
            {
                "name": name,
                "type": kind(type(node.layer)),
                "output_shape": list(node.shape),
                "split": place.split.value,
                "parameters": node.num_parameters,
                "needed_bytes": sum(transfer.needed for transfer in transfers) * value_bytes,
                "sent_bytes": sent,
                "imbalance": 1.0 if place.split is Split.NONE else place.work.imbalance,
                "step_seconds": passes * max(arithmetic, streaming) + talking,
            }
        )
    totals = ("parameters", "needed_bytes", "sent_bytes", "step_seconds")
    return {
        **{key: sum(layer[key] for layer in layers) for key in totals},
        "memory_bytes": [memory] * place.devices,  # parts are padded to one size
        "layers": layers,
    }


def _transfers(place: Placement, backward: bool, is_output: bool) -> list[Transfer]:
    """The collectives of one layer. `backward` says whether its input needs a gradient."""
    devices, node, source = place.devices, place.node, place.source
    if devices == 1:
        return []

    def pieces(parts: Parts, features: int, copies: int) -> Transfer:
        needed, sent = len(parts.owners), parts.size * devices
        return Transfer(needed * features * copies, sent * features * copies)

    def summed(shape: tuple[int, ...]) -> Transfer:
        return Transfer(math.prod(shape) * devices, math.prod(shape) * devices)

    transfers = [
        Transfer(
            sum(len(message.sites) for message in round.messages) * source.features,
            round.size * len(round.messages) * source.features,
        )
        for round in place.rounds
    ] * (1 + backward)
    if place.source_parts is None:
        if backward and place.split is not Split.NONE:
            transfers.append(summed(source.shape))
    elif place.route is Route.GATHER:
        transfers.append(pieces(place.source_parts, source.features, devices))
        if backward:
            transfers.append(pieces(place.source_parts, source.features, 1))
    if place.split is Split.INPUTS:
        transfers.append(summed(node.shape))
    if is_output and place.split is Split.OUTPUTS:
        transfers.append(pieces(place.parts, node.features, devices))
    return transfers
