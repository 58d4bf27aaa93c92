"""How many processes a replica is, and what each reserves."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from partition.errors import UsageError
from partition.hardware.presets import Hardware


class Demand(NamedTuple):
    """Of one actor."""

    processes: int = 1
    devices: int = 1  # in each process,
    kind: str = "CPU"
    amount: float = 0  # which reserves this much of that kind
    node: str | None = None  # where one that reserves nothing should be


def divide(
    nodes: Sequence[Mapping[str, float]], actors: int, devices: int, hardware: Hardware
) -> Demand:
    """The fewest equal processes for an actor of `devices`, such that the nodes hold all `actors`.

    They take accelerators if the cluster has any. CPU devices share cores if there are too few.
    """
    totals = {kind: sum(node.get(kind, 0) for node in nodes) for kind in ("GPU", "TPU", "CPU")}
    kind, needed = next((kind for kind in totals if totals[kind] >= 1), "CPU"), actors * devices
    counts = [int(node.get(kind, 0)) for node in nodes]
    if sum(counts) < (1 if kind == "CPU" else needed):
        raise UsageError(
            f"replicas × devices is {needed}, but the Ray cluster has {sum(counts)} {kind}s; use "
            "fewer, or start more nodes first (on one machine, JAX_PLATFORMS=cpu takes its CPU)"
        )
    sharing = math.ceil(needed / sum(counts))
    # The "cpu" preset stands for whatever there is, unless this was changed.
    stated = hardware.name != "cpu" or hardware.devices_per_host != Hardware().devices_per_host
    sizes = [
        each
        for each in range(1, (hardware.devices_per_host if stated else devices) + 1)
        if devices % each == 0 and sum(n * sharing // each for n in counts) * each >= needed
    ]
    each = _tpu_chips(nodes, devices, sizes) if kind == "TPU" else sizes[-1]
    return Demand(devices // each, each, kind, math.floor(each / sharing * 1000) / 1000)


def _tpu_chips(nodes: Sequence[Mapping[str, float]], devices: int, sizes: list[int]) -> int:
    """Of a process. With a whole host, it waits for all other hosts of its slice. With less, it is
    a slice by itself, and can join no other."""
    hosts = [int(node["TPU"]) for node in nodes if node.get("TPU")]
    # Ray marks the first host of each slice.
    slices = max(sum(bool(re.fullmatch("TPU-.*-head", name)) for x in nodes for name in x), 1)
    possible = {
        n: n for n in (1, 2, 4, 8) if n < hosts[0] or (n == hosts[0] and slices == len(hosts))
    }
    if slices == 1:
        possible[sum(hosts)] = hosts[0]
    if possible.get(devices) not in sizes:
        raise UsageError(
            f"a replica (or under Sync, all together) would have {devices} TPU chips, but on this "
            f"Ray cluster it can have only one of {sorted(possible)}: part of a host, or a whole "
            "slice; use that many, or run Sync under jax.distributed"
        )
    return possible[devices]
