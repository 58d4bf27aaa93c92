"""A plan's traffic as its views show it: halos apart from the rest, and device by device.

A halo is always counted on the layer whose result is fetched.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from partition.ir.links import Link
from partition.ir.moves import AllGather, AllToAll, Exchange, Move, Transfer
from partition.ir.operations import Compute, Operation
from partition.ir.placement import Split
from partition.planning.plans import Plan


@dataclass
class LayerTraffic:
    halo: list[Transfer] = field(default_factory=list)
    other: list[Transfer] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)  # of the other


class Pairs(NamedTuple):
    """The bytes of a step, for each two devices with messages of their own."""

    sources: np.ndarray
    targets: np.ndarray
    sizes: np.ndarray
    spread: float  # what each device sends, and receives, in collectives


def needed(every: list[Transfer]) -> int:
    return sum(transfer.needed for transfer in every)


def halo_links(plan: Plan) -> dict[str, list[Link]]:
    """For each layer, the links by which its sites are read."""
    links: dict[str, list[Link]] = {name: [] for name in plan.dataflow.nodes}
    for compute in plan.step.computes.values():
        for link in compute.links:
            links[link.source.scope].append(link)
        if compute.inner.link and compute.place.split is not Split.FEATURES:
            links[compute.node.scope].append(compute.inner.link)
    return links


def by_layer(plan: Plan) -> dict[str, LayerTraffic]:
    step, links = plan.step, halo_links(plan)
    found = {name: LayerTraffic() for name in step.layers}
    for name, operations in step.layers.items():
        for op in filter(step.used.__contains__, operations):
            every = op.transfers(plan.batch_size)
            pieces: list[tuple[Operation, list[Transfer]]] = []
            for move in op.inner.moves if isinstance(op, Compute) else ():
                pieces.append((move, move.transfers(plan.batch_size)))
            pieces.append((op, every[sum(len(own) for _, own in pieces) :]))
            for piece, own in pieces:
                if isinstance(piece, Move) and _is_halo(piece, links[piece.source.node.scope]):
                    found[piece.source.node.scope].halo += own
                elif needed(own):
                    found[name].other += own
                    found[name].kinds += {_kind(piece)} - {*found[name].kinds}
    return found


def _is_halo(move: Move, links: list[Link]) -> bool:
    if isinstance(move, AllGather):
        return not move.final
    return isinstance(move, Exchange) and move.link in links


def _kind(op: Operation) -> str:
    if isinstance(op, Exchange | AllGather):
        return "results"
    return "all-to-all" if isinstance(op, AllToAll) else "sums"


def pairs(every: list[Transfer], devices: int) -> Pairs:
    """In order of source and then target."""
    keys, sizes = [np.zeros(0, int)], [np.zeros(0)]
    for transfer in every:
        if (round := transfer.round) is not None:
            keys.append(round.sources.astype(np.int64) * devices + round.targets)
            sizes.append(transfer.needed * round.sizes.astype(float) / round.sizes.sum())
    distinct, which = np.unique(np.concatenate(keys), return_inverse=True)
    spread = needed([each for each in every if each.round is None]) / devices
    return Pairs(*divmod(distinct, devices), np.bincount(which, np.concatenate(sizes)), spread)


def matrix(between: Pairs, devices: int, bins: int) -> np.ndarray:
    """[from, to]: the bytes between ranges of devices. A collective's are spread evenly."""
    of = np.arange(devices) * bins // devices
    counts = np.bincount(of)
    found = (np.outer(counts, counts) - np.diag(counts)) * between.spread / max(devices - 1, 1)
    np.add.at(found, (of[between.sources], of[between.targets]), between.sizes)
    return found
