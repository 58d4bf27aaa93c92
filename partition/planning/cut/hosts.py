"""Numbers the devices so that parts which talk most share a host, whose numbers are consecutive."""

from collections import Counter
from typing import Any

import numpy as np

from partition.ir.steps import Step

# Numbers are kept unless others take this share off the traffic between hosts.
_WORTHWHILE = 0.02


def number_devices(step: Step, devices: int, per_host: int) -> np.ndarray | None:
    """A new number for each device, or None if the present ones are as good for the halos."""
    if not 1 < per_host < devices:
        return None
    links = [x for compute in step.computes.values() for x in compute.all_links if x.rounds]
    if not links:
        return None
    from scipy import sparse

    sources = np.concatenate([link.messages.sources for link in links])
    targets = np.concatenate([link.messages.targets for link in links])
    values = np.concatenate([link.messages.sizes * link.source.features for link in links])
    traffic = sparse.csr_array((values, (sources, targets)), (devices, devices))
    numbers = _fill_hosts(traffic + traffic.T, per_host)

    def between_hosts(numbers: np.ndarray) -> int:
        return values[numbers[sources] // per_host != numbers[targets] // per_host].sum()

    better = between_hosts(numbers) < (1 - _WORTHWHILE) * between_hosts(np.arange(devices))
    return numbers if better else None


def _fill_hosts(traffic: Any, per_host: int) -> np.ndarray:
    """A host starts with the first free part, and takes the part that talks most to those it has.

    Talk with other free parts counts slightly against a part, so that few are left stranded.
    """
    numbers, outside = np.full(traffic.shape[0], -1), traffic.sum(1).tolist()
    free = (part for part in range(len(numbers)) if numbers[part] < 0)
    inside: Counter[int] = Counter()
    for number in range(len(numbers)):
        if number % per_host == 0:
            inside.clear()
        part = max(inside, key=lambda p: (8 * inside[p] - outside[p], -p)) if inside else next(free)
        numbers[part] = number
        del inside[part]
        row = slice(traffic.indptr[part], traffic.indptr[part + 1])
        for peer, values in zip(
            traffic.indices[row].tolist(), traffic.data[row].tolist(), strict=True
        ):
            outside[peer] -= values
            if numbers[peer] < 0:
                inside[peer] += values
    return numbers
