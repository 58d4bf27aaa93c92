"""Units of work for a graph whose connections do not all lie with their targets.

Each connection has an owner. A unit is those connections of one site that one device owns, and its
partial sum goes to the site's owner.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from partition.ir.connectivity import Edges
from partition.ir.parts import Parts

_LEAST_HUB = 0.25  # of a device's fair number of connections


@dataclass(frozen=True, eq=False)
class Targets:
    """The connectivity by which each unit adds to one site."""

    sites: np.ndarray
    size = 1

    def sources(self, units: np.ndarray) -> np.ndarray:
        return np.unique(self.sites[units])

    def taps(self, units: np.ndarray) -> np.ndarray:
        return self.sites[units, None]


class Units(NamedTuple):
    parts: Parts
    reads: Edges
    targets: Targets
    own: Edges  # by which each of a unit's connections reads its target


def units_of(edges: Edges, connections: Parts) -> Units:
    """The units, sorted by their sites, so that each device's connections keep their order."""
    if edges not in connections.known:
        devices = len(connections.counts)
        keys = edges.rows().astype(np.int64) * devices + connections.owners
        order = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        sites, owners = np.divmod(keys[order[starts]], devices)
        starts = np.append(starts, [len(keys)])
        reads = Edges(starts, edges.columns[order], edges.inputs)
        own = Edges(starts, edges.rows(), len(edges.degrees))
        connections.known[edges] = Units(Parts(owners, devices), reads, Targets(sites), own)
    return connections.known[edges]


def divide_hubs(edges: Edges, parts: Parts, inputs: Parts | None) -> Parts | None:
    """Owners for the connections, if there are hubs. A hub's connections fill up the emptiest
    devices, sorted by the owners of their inputs."""
    devices, owners = len(parts.counts), np.repeat(parts.owners, edges.degrees)
    hubs = edges.degrees > max(_LEAST_HUB * len(owners) / devices, 1)
    free = np.flatnonzero(np.repeat(hubs, edges.degrees))
    if not len(free):
        return None
    held = np.bincount(parts.owners, edges.degrees * ~hubs, devices)
    room = np.cumsum(np.maximum(len(owners) / devices - held, 0))
    if inputs:
        free = free[np.argsort(inputs.owners[edges.columns[free]], kind="stable")]
    owners[free] = np.searchsorted(room, (np.arange(len(free)) + 0.5) * room[-1] / len(free))
    return Parts(owners, devices)
