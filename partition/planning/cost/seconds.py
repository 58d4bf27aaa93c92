"""How long a training step is predicted to take, on its busiest device. Nothing overlaps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from partition.hardware.presets import Hardware, platform_of, share_of_a_host, speed_in
from partition.ir.connectivity import Edges, Everything, Window
from partition.ir.layouts import FLOAT_BYTES
from partition.ir.moves import Move, Transfer
from partition.ir.operations import Compute, Operation, Target
from partition.ir.placement import Split
from partition.kernels.costs import costs_on
from partition.planning.cost.memory import untouched_bytes, weight_bytes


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
    fed: float  # the inputs, which the host copies


# Counted from the program.
_ON_ACCELERATORS = _Passes(weights=8, packed=0, values=1, moved=4, fresh=0, fed=0)
# Fitted to measured steps. Caches serve some reads, and the system must map fresh pages each step.
_ON_CPUS = _Passes(weights=8, packed=3, values=1.8, moved=4, fresh=3, fed=1.5)
_IN_A_LOOP = 5  # each further step reads the weights twice, and adds to their gradient


class Clock:
    """Predicts times for a replica of that many `devices`, beside the other `replicas`."""

    def __init__(
        self, devices: int, batch: int, hardware: Hardware, dtype: str, replicas: int = 1
    ) -> None:
        self._devices, self._batch, self._hardware = devices, batch, hardware
        self._passes = _ON_CPUS if hardware.name == "cpu" else _ON_ACCELERATORS
        share = share_of_a_host(hardware, devices * replicas)
        self._target = Target(costs_on(platform_of(hardware)), batch)
        self._speed = share * speed_in(hardware, dtype)
        self._bandwidth = share * hardware.memory_bandwidth

    def layer(self, operations: Sequence[Operation], recomputed: bool = False) -> Seconds:
        computes, batch = [op for op in operations if isinstance(op, Compute)], self._batch
        node = computes[-1].node
        work = [self._work(op, recomputed + bool(node.loop)) for op in computes]
        inner = (move for op in computes for move in op.inner.moves)
        moves = (op for op in (*operations, *inner) if isinstance(op, Move))
        copied = self._passes.moved * sum(x.copied(batch) * x.times for x in moves) * FLOAT_BYTES
        transfers = (x for op in operations for x in op.transfers(batch))
        waits = [(*transfer_seconds(x, self._devices, self._hardware), x) for x in transfers]
        return Seconds(
            sum(flops for flops, _ in work) / self._speed,
            (copied + sum(moved for _, moved in work)) / self._bandwidth,
            sum(links * x.times for links, _, x in waits),
            sum(latency * x.times for _, latency, x in waits if not x.joined),
            self._hardware.layer_latency * node.times,
        )

    def preparing(self, fresh_bytes: int, fed_bytes: int) -> float:
        """What it takes to map that much memory for a step, and to copy its inputs."""
        return (self._passes.fresh * fresh_bytes + self._passes.fed * fed_bytes) / self._bandwidth

    def _work(self, compute: Compute, again: int) -> tuple[float, float]:
        """The arithmetic, and the bytes that it reads and writes, if it is also run `again`."""
        place, node, result, passes = compute.place, compute.node, compute.result, self._passes
        learned = sum(x.learned for x in compute.inputs)
        # A gradient for the operands, and one for the weights, which an operand may stand for.
        gradients = bool(learned) + bool(node.trains or (node.along and learned > 1))
        runs = (1 + again + gradients) * node.times
        part = place.load.imbalance / len(place.load.counts)
        part = result.rows / node.sites if place.split is Split.NONE else part
        rows = [
            (min(x.rows, x.node.sites * part) if link.batch_first else x.rows, x.node)
            for x, link in zip(compute.inputs, compute.links, strict=True)
        ]
        rows += [(x.rows, x.node) for x in (result, compute.inner.buffer) if x]
        values = passes.values * sum(n * x.features for n, x in rows if not x.fuses)
        spare = node.workspace(compute, self._target).spare
        if isinstance(node.connectivity, Window | Edges) and not spare:
            readers, read = (place.source, node) if node.writes else (node, place.source)
            taps = (readers.homes if node.along else readers.sites) * node.connectivity.size
            values += self._target.costs.window_passes * taps * place.groups * read.features * part
        weights = passes.weights + _IN_A_LOOP * (node.times - 1)
        weights += runs * passes.packed * isinstance(node.connectivity, Everything)
        examples = max(x.examples(self._batch) for x in (result, *compute.inputs))
        touched = weight_bytes(place) - untouched_bytes(place, examples)
        moved = weights * touched + runs * values * examples * FLOAT_BYTES
        return 2 * runs * node.multiply_adds * (spare or 1) * part * examples, moved


def transfer_seconds(transfer: Transfer, devices: int, hardware: Hardware) -> tuple[float, float]:
    """On the links, and in latency."""
    round, per_host = transfer.round, hardware.devices_per_host
    if round is None:
        given = transfer.received, transfer.phases, devices, per_host, hardware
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
