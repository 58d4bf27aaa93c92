"""Finds the sites: the axis along which each value is divided, and each equation's way.

A choice starts at an operation that shows connectivity, and spreads to its neighbours in both
directions. It needs only shapes. An equation that it does not reach runs whole.
"""

import heapq
from collections import ChainMap, defaultdict
from collections.abc import Iterator, MutableMapping
from itertools import count
from typing import NamedTuple

from partition.tracing.reading.code import Body, Equation, Var
from partition.tracing.reading.folding import Folder
from partition.tracing.reading.reader import is_key
from partition.tracing.ways.copies import COPIES, copy_ways, reshape_ways
from partition.tracing.ways.indexing import index_ways, is_indexing
from partition.tracing.ways.products import product_ways
from partition.tracing.ways.rows import row_ways
from partition.tracing.ways.way import Sign, Way
from partition.tracing.ways.windows import POOLS, convolution_ways, pool_ways

# A value with no sign of sites is divided only if it is this large, and nothing must be gathered.
LARGE = 2**16
# A byte that travels costs as much as this many that a device reads or writes.
_TRAVEL = 8


def ways_of(e: Equation, fold: Folder) -> list[Way]:
    found: Iterator[Way]
    if not all(x.size for x in e.values):
        return []
    if e.name in COPIES:
        found = copy_ways(e)
    elif e.name == "reshape":
        found = reshape_ways(e)
    elif e.name == "dot_general":
        found = product_ways(e, fold)
    elif e.name == "conv_general_dilated":
        found = convolution_ways(e)
    elif e.name in POOLS:
        found = pool_ways(e)
    else:
        found = index_ways(e) if is_indexing(e) else row_ways(e)
    return [
        way for way in found if all(x.shape[a] > 1 and not is_key(x.dtype) for x, a in divided(way))
    ]


def divided(way: Way) -> list[tuple[Var, int]]:
    return [(x, a) for x, a in zip(way.e.values, way.axes, strict=True) if a is not None]


class Choice(NamedTuple):
    axes: MutableMapping[Var, int]
    ways: MutableMapping[Equation, Way]


class Chooser:
    def __init__(self, body: Body, fold: Folder) -> None:
        self._ways = {e: ways_of(e, fold) for e in body.walk()}
        self._places: dict[Var, list[tuple[Equation, int]]] = defaultdict(list)
        for e in self._ways:
            for position, x in enumerate(e.values):
                self._places[x].append((e, position))
        # The host reads a graph's indices, so it does not matter how a mask of them is divided.
        self._read = {
            (e, x.folded) for e, ways in self._ways.items() for x in ways if x.sign is Sign.GRAPH
        }

    def choose(self, devices: int) -> Choice:
        chosen, tried = Choice({}, {}), set[tuple[Equation, bool]]()
        for sign, e in self._seeds():
            if e in chosen.ways or (e, sign is Sign.NONE) in tried:
                continue
            starts = [x for x in self._ways[e] if x.sign == sign or sign >= Sign.SHIFT]
            trials = [self._spread(chosen, way) for way in starts]
            costs = [self._cost(chosen, trial, devices) for trial in trials]
            first = sign < Sign.NONE and not chosen.ways
            allowed = [
                (cost, i)
                for i, (cost, gathers) in enumerate(costs)
                if first
                or (cost < 0 and (sign < Sign.NONE or not gathers))
                or (sign <= Sign.WINDOW and not gathers)
            ]
            if allowed:
                best = trials[min(allowed)[1]]
                chosen.axes.update(best.axes)
                chosen.ways.update(best.ways)
            tried.update((each, sign is Sign.NONE) for trial in trials for each in trial.ways)
        return chosen

    def _seeds(self) -> list[tuple[Sign, Equation]]:
        found = [
            (min(way.sign for way in ways), -max(x.size for x in e.values), i, e)
            for i, (e, ways) in enumerate(self._ways.items())
            if ways and not e.folds
        ]
        return [
            (sign, e) for sign, size, _, e in sorted(found) if sign < Sign.NONE or -size >= LARGE
        ]

    def _spread(self, before: Choice, start: Way) -> Choice:
        """What follows from one way. Sums and doubtful cases wait until the rest is known."""
        new = Choice({}, {})
        axes, lengths, order = ChainMap(new.axes, before.axes), set[int](), count()
        waiting = [(0, next(order), start.e, [start])]

        def agreement(way: Way) -> tuple[int, bool]:
            known = [
                axes[x] == a
                for i, (x, a) in enumerate(zip(way.e.values, way.axes, strict=True))
                if x in axes and i != way.folded and (way.e, i) not in self._read
            ]
            familiar = (
                len(options) > 1
                and way.e.name == "reshape"
                and all(x.shape[a] in lengths for x, a in divided(way))
            )
            return 2 * sum(known) - len(known), familiar

        while waiting:
            *_, e, options = heapq.heappop(waiting)
            if e in new.ways:
                continue
            new.ways[e] = way = max(options, key=agreement)
            for x, a in divided(way):
                if x in axes:
                    continue
                new.axes[x] = a
                lengths.add(x.shape[a])
                for other, position in (p for p in self._places[x] if p not in self._read):
                    found = [each for each in self._ways[other] if each.axes[position] == a]
                    if found and other not in new.ways and other not in before.ways:
                        doubt = (len(found) > 1) + 2 * all(each.sums for each in found)
                        heapq.heappush(waiting, (doubt, next(order), other, found))
        return new

    def _cost(self, before: Choice, new: Choice, devices: int) -> tuple[float, bool]:
        """The change in the bytes that a device touches, and whether any value is gathered."""
        ways, cost, gathers = ChainMap(new.ways, before.ways), 0.0, False
        for way in new.ways.values():
            for x, a in divided(way):
                cost += x.nbytes * (-(-x.shape[a] // devices) / x.shape[a] - 1)
            if way.sums:
                cost += 2 * _TRAVEL * way.e.outputs[0].nbytes
            elif type(way) is not Way and (pairs := divided(way)):
                cost += 2 * _TRAVEL * pairs[0][0].nbytes / pairs[0][0].shape[pairs[0][1]]
        for x, a in new.axes.items():
            made = ways.get(x.equation) if x.equation else None
            if x.equation and (not made or made.sums):
                continue
            for e, position in self._places[x]:
                use = ways.get(e)
                if not (use.axes[position] == a or use.folded == position if use else e.folds):
                    cost, gathers = cost + _TRAVEL * x.nbytes, True
                    break
        return cost, gathers
