"""Units of work smaller than a site, for layers that have too few sites to balance.

A site's features are cut into equal groups. Group g of site s is unit `g * sites + s`.
"""

from dataclasses import dataclass

import numpy as np

from partition.ir.connectivity import Axis, Edges, SameSite, Selective, Window
from partition.ir.hubs import Targets
from partition.ir.parts import Parts, cut_work

# Each group has its own copy of a graph's connections.
MOST_COPIED = 100_000_000


@dataclass(frozen=True)
class Repeated:
    """Each unit reads what its site does."""

    connectivity: Window | SameSite
    sites: int

    @property
    def size(self) -> int:
        return self.connectivity.size

    def sources(self, units: np.ndarray) -> np.ndarray:
        return self.connectivity.sources(np.unique(units % self.sites))

    def taps(self, units: np.ndarray) -> np.ndarray:
        return self.connectivity.taps(units % self.sites)


Reads = Selective | Repeated | Targets


def most_groups(connectivity: object, features: int) -> int:
    copied = len(connectivity.columns) if isinstance(connectivity, Edges) else 0
    return min(features, max(MOST_COPIED // max(copied, 1), 1))


def repeat(connectivity: Window | SameSite | Edges, sites: int, groups: int) -> Reads:
    """The connectivity of the units."""
    if groups == 1:
        return connectivity
    if isinstance(connectivity, Edges):
        starts = np.cumsum(np.pad(np.tile(connectivity.degrees, groups), (1, 0)))
        return Edges(starts, np.tile(connectivity.columns, groups), connectivity.inputs)
    return Repeated(connectivity, sites)


def units_of_a_site(sites: int, groups: int) -> Window:
    """The connectivity by which each site collects its units' results."""
    return Window((Axis(groups * sites, groups, 1, sites, "VALID"),))


def spread(parts: Parts, work: np.ndarray, groups: int) -> Parts:
    """Owners for the units, given each site's work: balanced, and near the owners of the sites."""
    devices, order = len(parts.counts), np.argsort(parts.owners, kind="stable")
    owners = np.empty((groups, len(order)), np.int32)
    owners[:, order] = cut_work(np.repeat(work[order], groups), devices).reshape(-1, groups).T
    return Parts(owners, devices)
