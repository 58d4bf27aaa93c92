"""How long a training step is predicted to take, on its busiest device. Nothing overlaps."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from partition.dsl.connectivity import Edges, Everything, Window
from partition.hardware.presets import Hardware, platform_of, share_of_a_host, speed_in
from partition.ir.layouts import FLOAT_BYTES
from partition.ir.moves import Move, Transfer
from partition.ir.operations import Compute, Operation
from partition.ir.placement import Split, products
from partition.kernels.costs import costs_on
from partition.planning.cost.memory import untouched_bytes, weight_bytes
from partition.planning.cost.traffic import transfers


class Seconds(NamedTuple):
    """By what a device waits for."""

    arithmetic: float
    memory: float
    links: float
    latency: float
    overhead: float


class _Passes(NamedTuple):
    """How many bytes cross the memory bus in a step, for each byte of a kind."""

    weights: float  # with their gradients and their update
    packed: float  # a dense kernel, which XLA lays out anew for each product
    values: float  # a layer's buffers and result, in each of its forward and backward products
    moved: float  # a buffer that a move puts together
    fresh: float  # the step's temporary memory


# Counted from the program.
_ON_ACCELERATORS = _Passes(weights=8, packed=0, values=1, moved=4, fresh=0)
# Fitted to measured steps. Caches serve some reads, and the system must map fresh pages each step.
_ON_CPUS = _Passes(weights=8, packed=1, values=0.6, moved=3, fresh=5)
_IN_A_LOOP = 5  # each further step reads the weights twice, and adds to their gradient


class Clock:
    """Predicts times for a replica of that many `devices`, beside the other `replicas`."""

    def __init__(
        self, devices: int, batch: int, hardware: Hardware, dtype: str, replicas: int = 1
    ) -> None:
        self._devices, self._batch, self._hardware = devices, batch, hardware
        self._passes = _ON_CPUS if hardware.name == "cpu" else _ON_ACCELERATORS
        share = share_of_a_host(hardware, devices * replicas)
        self._speed = share * speed_in(hardware, dtype)
        self._bandwidth = share * hardware.memory_bandwidth

    def layer(self, operations: Sequence[Operation], recomputed: bool = False) -> Seconds:
        (compute,) = (op for op in operations if isinstance(op, Compute))
        node, batch = compute.place.node, self._batch
        flops, moved = self._work(compute, recomputed + bool(node.loop))
        moves = (op for op in dict.fromkeys([*operations, *compute.moves]) if isinstance(op, Move))
        moved += self._passes.moved * sum(x.copied(batch) * x.times for x in moves) * FLOAT_BYTES
        sent = Counter(transfers(operations, batch))
        waits = [(self._transfer(transfer), times) for transfer, times in sent.items()]
        return Seconds(
            flops / self._speed,
            moved / self._bandwidth,
            sum(links * times for (links, _), times in waits),
            sum(latency * times for (_, latency), times in waits),
            self._hardware.layer_latency * node.times,
        )

    def mapping(self, fresh_bytes: int) -> float:
        """What the system takes to map that much memory for a step."""
        return self._passes.fresh * fresh_bytes / self._bandwidth

    def _work(self, compute: Compute, again: int) -> tuple[float, float]:
        """The arithmetic, and the bytes that it reads and writes, if it is also run `again`."""
        place, node, passes = compute.place, compute.place.node, self._passes
        wiring, result = node.wiring, compute.result
        backward = any(x.learned for x in compute.inputs)
        scales = bool(wiring.graph) and sum(x.learned for x in compute.inputs) > 1
        runs = (1 + again + backward + bool(wiring.weights or scales)) * node.times
        part = place.load.imbalance / len(place.load.counts)
        part = result.rows / node.sites if place.split is Split.NONE else part
        rows = [
            min(x.rows, x.node.sites * part) if link.in_place else x.rows
            for x, link in zip(compute.inputs, compute.links, strict=True)
        ]
        values = sum(n * x.node.features for n, x in zip(rows, compute.inputs, strict=True))
        values += sum(x.rows * x.node.features for x in (result, compute.scratch) if x)
        values *= passes.values
        if isinstance(node.connectivity, Window | Edges):
            readers, read = (place.source, node) if wiring.writes else (node, place.source)
            sites = readers.homes if wiring.graph else readers.sites
            taps = sites * place.groups * node.connectivity.size
            values += (
                costs_on(platform_of(self._hardware)).window_passes * taps * read.features * part
            )
        weights = passes.weights + _IN_A_LOOP * (node.times - 1)
        weights += runs * passes.packed * isinstance(node.connectivity, Everything)
        examples = result.examples(self._batch)
        touched = weight_bytes(place) - untouched_bytes(place, examples)
        moved = weights * touched + runs * values * examples * FLOAT_BYTES
        return 2 * runs * products(node, place.source) * part * examples, moved

    def _transfer(self, transfer: Transfer) -> tuple[float, float]:
        round, hardware, per_host = transfer.round, self._hardware, self._hardware.devices_per_host
        if round is None:
            given = transfer.received, transfer.phases, self._devices, per_host, hardware
            return collective_seconds(*given, transfer.personal)
        # A round is as slow as its slowest pair.
        if (round.sources // per_host == round.targets // per_host).all():
            return transfer.received / hardware.link_bandwidth, hardware.link_latency
        return transfer.received / hardware.network_bandwidth, hardware.network_latency


def collective_seconds(
    received: float,
    phases: int,
    devices: int,
    on_a_host: int,
    hardware: Hardware,
    personal: bool = False,
) -> tuple[float, float]:
    """On the links, and in latency: within each host, and then between hosts on all their ports.

    What reaches a host serves all of its devices, unless the messages are `personal`.
    """
    near = min(devices, on_a_host)
    hosts = math.ceil(devices / near)
    within = received * (1 - 1 / near) / hardware.link_bandwidth
    between = received / (1 if personal else near) * (1 - 1 / hosts) / hardware.network_bandwidth
    latency = math.log2(near) * hardware.link_latency + math.log2(hosts) * hardware.network_latency
    return within + between, phases * latency
