"""Cuts a hypergraph with Mt-KaHyPar. Each value to be sent is a net, so the cut is the halo."""

import math
import pickle
import subprocess
import sys
from array import array
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from partition.planning.cut import cutter

# The imbalance that a cut may use.
SLACK = 0.04
# A cut's effort is its pins times the logarithm of its devices. Small ones are tried several times,
# and large ones get quicker settings. No choice depends on the time taken, or on the machine.
_EFFORT_OF_TRIES, _MOST_TRIES, _QUALITY_EFFORT = 600_000, 4, 8_000_000
# A cut's time and memory grow with its sites times its parts, so many parts take two levels.
_MOST_AT_ONCE, _GROUP = 256, 64
# Its sums of weights are 32 bits wide.
_MOST_WEIGHT = 2**30
# In seconds, and then more for a large cut: dozens of times what two cores take.
_DEADLINE, _EFFORT_A_SECOND = 300, 10_000


class CutError(Exception):
    """Mt-KaHyPar gave no cut."""


@dataclass(frozen=True)
class Hypergraph:
    """A net costs its `costs` for each device that it touches beyond the first."""

    nets: sparse.csr_array  # [net, site]
    anchors: sparse.csr_array  # [net, device]: those that it touches however the sites are cut
    costs: np.ndarray

    @classmethod
    def of(cls, nets: sparse.csr_array, devices: int) -> "Hypergraph":
        """With equal costs, and no anchors."""
        count = nets.shape[0]
        anchors = sparse.csr_array((count, devices), dtype=np.int32)
        return cls(sparse.csr_array(nets > 0, dtype=np.int32), anchors, np.ones(count, np.int64))

    def touches(self, owners: np.ndarray) -> sparse.csr_array:
        """[net, device]: the number of its pins there."""
        return self.nets @ one_hot(owners, self.anchors.shape[1]) + self.anchors

    def cut(self, owners: np.ndarray) -> int:
        return int(np.maximum(np.diff(self.touches(owners).indptr) - 1, 0) @ self.costs)


class _Task(NamedTuple):
    graph: Hypergraph
    weights: np.ndarray
    slack: float


def one_hot(owners: np.ndarray, devices: int) -> sparse.csr_array:
    rows = np.arange(len(owners) + 1, dtype=np.int32)
    return sparse.csr_array((np.ones(len(owners), np.int32), owners, rows), (len(owners), devices))


def cuts_of(graph: Hypergraph, weights: np.ndarray) -> list[np.ndarray]:
    """One or more ways to give the sites owners, with nearly equal sums of `weights`."""
    sites, devices = len(weights), graph.anchors.shape[1]
    effort = max(graph.nets.nnz + graph.anchors.nnz, 1) * (devices - 1).bit_length()
    if devices > _MOST_AT_ONCE:
        return [_cut_in_groups(graph, weights, effort)]
    # The deterministic presets take no seed, but another numbering of the sites gives another cut.
    tries = min(max(_EFFORT_OF_TRIES // effort, 1), _MOST_TRIES)
    orders = [np.roll(np.arange(sites), i * sites // _MOST_TRIES) for i in range(tries)]
    tasks = [_Task(replace(graph, nets=graph.nets[:, x]), weights[x], SLACK) for x in orders]
    found = _solve(tasks, effort, "DETERMINISTIC")
    return [owners[np.argsort(order)] for owners, order in zip(found, orders, strict=True)]


def _cut_in_groups(graph: Hypergraph, weights: np.ndarray, effort: int) -> np.ndarray:
    """Cuts for groups of devices, and then within each. The halo is the sum of these cuts."""
    devices = graph.anchors.shape[1]
    count = min(devices // _GROUP, _GROUP)
    group_of_device = np.arange(devices) * count // devices
    grouped = replace(graph, anchors=graph.anchors @ one_hot(group_of_device, count))
    [group_of_site] = _solve([_Task(grouped, weights, SLACK / 4)], effort, "DETERMINISTIC")
    nets, anchors = graph.nets.tocsc(), graph.anchors.tocsc()
    owners, tasks, members = np.zeros(len(weights), np.int32), [], []
    for group in range(count):
        sites, own = (np.flatnonzero(x == group) for x in (group_of_site, group_of_device))
        if len(sites) <= len(own):
            owners[sites] = own[: len(sites)]
            continue
        pins = nets[:, sites]
        read = np.unique(pins.indices)
        inside = pins.tocsr()[read], anchors[:, own].tocsr()[read], graph.costs[read]
        fullness = weights[sites].sum() / len(own) / (weights.sum() / devices)
        slack = max((1 + SLACK) / fullness - 1, SLACK / 4)
        tasks.append(_Task(Hypergraph(*inside), weights[sites], slack))
        members.append((sites, own))
    for (sites, own), found in zip(members, _solve(tasks, effort, cutter.QUICK), strict=True):
        owners[sites] = own[found]
    return owners


def _solve(tasks: list[_Task], effort: int, quicker: str) -> list[np.ndarray]:
    preset = "DETERMINISTIC_QUALITY" if effort <= _QUALITY_EFFORT else quicker
    problems = [_problem(*task) for task in tasks]
    found = _call(_DEADLINE + effort / _EFFORT_A_SECOND, preset=preset, problems=problems)
    owners = []
    for task, problem in zip(tasks, problems, strict=True):
        parts, found = np.split(found, [len(problem.weights)])
        of_sites, of_devices = np.split(parts, [len(task.weights)])
        owners.append(_devices_of_parts(of_devices, problem.devices)[of_sites])
    return owners


def _problem(graph: Hypergraph, weights: np.ndarray, slack: float) -> cutter.Problem:
    devices = graph.anchors.shape[1]
    # Where there are anchors a device is a vertex too, so heavy that no part has room for two.
    # (Vertices that are fixed to a part crash or hang the deterministic presets.)
    extra = devices if graph.anchors.nnz else 0
    pins = sparse.hstack([graph.nets, graph.anchors[:, :extra]], format="csr")
    kept = np.diff(pins.indptr) > 1
    pins = pins[kept]
    weights = _scaled(weights, 3)
    heavy = math.ceil(1.25 * weights.sum() / devices)
    return cutter.Problem(
        devices=devices,
        slack=float(slack * weights.sum() / (weights.sum() + heavy * extra)),
        starts=_plain(pins.indptr),
        pins=_plain(pins.indices),
        costs=_plain(_scaled(graph.costs[kept], np.diff(pins.indptr) - 1)),
        weights=_plain(np.pad(weights, (0, extra), constant_values=heavy)),
    )


def _devices_of_parts(part_of_device: np.ndarray, devices: int) -> np.ndarray:
    """A part goes to the first device in it, and those with none to the devices that are left."""
    numbers = np.full(devices, -1, np.int32)
    parts, first = np.unique(part_of_device, return_index=True)
    numbers[parts] = first
    numbers[numbers < 0] = np.setdiff1d(np.arange(devices), first)
    return numbers


def _call(deadline: float, preset: str, problems: list[cutter.Problem]) -> np.ndarray:
    command = [sys.executable, "-I", "-S", cutter.__file__]
    given = pickle.dumps((sys.path, preset, [tuple(problem) for problem in problems]))
    try:
        done = subprocess.run(command, input=given, capture_output=True, timeout=deadline)
    except subprocess.TimeoutExpired:
        raise CutError(f"it had no result after {deadline:,.0f} s") from None
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
        raise CutError(": ".join([f"it ended with status {done.returncode}", *last]))
    return np.frombuffer(done.stdout, np.int32)


def _plain(values: np.ndarray) -> array:
    return array("i", values.astype(np.int32).tobytes())


def _scaled(values: np.ndarray, counts: np.ndarray | int) -> np.ndarray:
    values = values.astype(np.int64) // max(np.gcd.reduce(values), 1)
    return np.maximum(values // max(math.ceil((values * counts).sum() / _MOST_WEIGHT), 1), 1)
