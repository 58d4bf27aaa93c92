"""Owners for a batch of graphs. Its sites are put in a line, example after example, and each device
gets a stretch of it. So small examples stay whole, and a halo mostly goes to the next device."""

import hashlib
from collections import OrderedDict
from threading import Lock
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from partition.dsl.listed import Graphs
from partition.ir.connectivity import reach_of_cut
from partition.ir.parts import cut_work, stable_order
from partition.planning.cut.hypergraphs import Hypergraph
from partition.planning.cut.quick import sampled_cut, slabs_will_do

_MOST_REMEMBERED = 256 << 20  # bytes


class Line(NamedTuple):
    order: np.ndarray  # of the sites
    ends: np.ndarray  # the places where it is best cut


class _Remembered:
    """The lines of the latest graphs, by their content, for all threads."""

    def __init__(self) -> None:
        self._lines, self._bytes, self._lock = OrderedDict[tuple[bytes, int], Line](), 0, Lock()

    def __call__(self, degrees: np.ndarray, columns: np.ndarray, devices: int) -> Line:
        content = np.concatenate([[len(degrees)], degrees, columns], dtype=np.int32)
        key = hashlib.sha256(content.data).digest(), devices
        line = self._lines.get(key) or _line(degrees, columns, devices)
        with self._lock:
            self._bytes += line.order.nbytes * (key not in self._lines)
            self._lines[key] = line
            self._lines.move_to_end(key)
            while self._bytes > _MOST_REMEMBERED:
                self._bytes -= self._lines.popitem(last=False)[1].order.nbytes
        return line


line_of = _Remembered()


def _line(degrees: np.ndarray, columns: np.ndarray, devices: int) -> Line:
    """Breadth first. Where slabs of that have a large halo, part by part of Mt-KaHyPar's cut."""
    sites, starts = len(degrees), np.cumsum(np.append([0], degrees))
    matrix = sparse.csr_array((np.ones(len(columns), np.int32), columns, starts), (sites, sites))
    order, owners = reverse_cuthill_mckee(matrix).astype(np.int32), np.empty(sites, np.int32)
    owners[order] = cut_work(_work(degrees)[order], devices)
    graph = Hypergraph.of(matrix.T + sparse.eye_array(sites, dtype=np.int32), devices)
    if sites <= devices or not len(columns) or slabs_will_do(graph, owners):
        return Line(order, np.array([0, sites]))
    owners = sampled_cut(graph, np.stack([np.ones(sites, np.int64), degrees], 1))
    ends = np.cumsum(np.append([0], np.bincount(owners)))
    return Line(order[stable_order(owners[order], devices)], ends)


def _work(degrees: np.ndarray) -> np.ndarray:
    """Sites and connections count alike."""
    return degrees.astype(np.int64) + max(round(degrees.sum() / max(len(degrees), 1)), 1)


def cut_batch(graphs: Graphs, devices: int) -> Line:
    """With the `devices + 1` ends of their stretches."""
    sites, connections = graphs.degrees, graphs.columns
    order, ends = np.arange(total := len(sites.values), dtype=np.int32), [0]
    work, lines = _work(sites.values), dict[int, Line]()
    done, reach = np.cumsum(np.append([0], work)), reach_of_cut(total, devices)
    for share in np.arange(1, devices) * done[-1] / devices:
        place = int(np.searchsorted(done, share))
        if abs((end := _nearest(sites.starts, place)) - place) > reach:
            example = int(np.searchsorted(sites.starts, place, "right")) - 1
            low, high = sites.starts[example : example + 2]
            if example not in lines:
                columns = connections.values[slice(*connections.starts[example : example + 2])]
                lines[example] = line_of(sites.values[low:high], columns, devices)
                order[low:high] = low + lines[example].order
                done[low + 1 : high + 1] = done[low] + np.cumsum(work[order[low:high]])
            place = int(np.searchsorted(done, share))
            end = _nearest(low + lines[example].ends, place)
            end = end if abs(end - place) <= reach else place
        ends.append(max(end, ends[-1]))
    return Line(order, np.array([*ends, total]))


def _nearest(ends: np.ndarray, place: int) -> int:
    return int(ends[np.abs(ends - place).argmin()])
