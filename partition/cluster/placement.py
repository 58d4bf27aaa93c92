"""How many processes a replica is, and what each reserves."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from partition.errors import UsageError
from partition.planning import Hardware


class Demand(NamedTuple):
    """Of one actor."""

    processes: int = 1
    devices: int = 1  # in each process,
    kind: str = "CPU"
    amount: float = 0  # which reserves this much of that kind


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
    each = max(
        each
        for each in range(1, (hardware.devices_per_host if stated else devices) + 1)
        if devices % each == 0 and sum(n * sharing // each for n in counts) * each >= needed
    )
    return Demand(devices // each, each, kind, math.floor(each / sharing * 1000) / 1000)
