"""Decides which work on connections runs in blocks, so that its values never exist whole.

An equation's level is the number of times that its inputs have passed through sums or other
operations on all rows. Each level becomes one loop over blocks of rows. A loop computes again what
it needs of lower levels, such as a forward pass, unless that is narrow or ends a long chain.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import jaxprs_in_params

from partition.hardware.chips import CHIPS
from partition.hardware.presets import Hardware, platform_of
from partition.tracing.axes import Choice
from partition.tracing.reading.code import Body, Equation, Var
from partition.tracing.reading.reader import is_index
from partition.tracing.ways.indexing import LONGEST_TABLE
from partition.tracing.ways.way import Sign, Way, flops

_CACHE_GAIN = 2.5  # a CPU's block stays in its cache, and so is this many times as quick
_LEAST_BLOCKS = 16
_MOST_KEPT = 0.5  # of the bytes that are held without blocks
# The options: values up to this share of the widest are kept, and those after this many levels.
_NARROW, _CHAINS = (1 / 100, 1 / 8), (1, 2, 4, 8)
# Blocks may be this much slower, if the values would otherwise take this share of the memory.
_SLOWER, _CROWDED = 2.5, 0.25


class Loop(NamedTuple):
    equations: list[Equation]
    kept: list[Var]  # those of their rows that outlast it


class Blocks(NamedTuple):
    length: int  # of the axis
    rows: int  # of a block
    order: list[Equation | Loop]


def block_bytes(hardware: Hardware) -> int:
    return CHIPS[platform_of(hardware)].chain_bytes


def has_large_rows(jaxpr: Any, hardware: Hardware) -> bool:
    """A quick look, which spares most functions on one device from being read."""

    def walk(jaxpr: Any) -> Iterator[Any]:
        for e in jaxpr.eqns:
            yield e
            for inner in jaxprs_in_params(e.params):
                yield from walk(inner)

    equations = [*walk(jaxpr)]
    reads = (e for e in equations if e.primitive.name.startswith(("gather", "scatter")))
    lengths = {n for e in reads for n in e.invars[1].aval.shape[:-1] if n > LONGEST_TABLE}
    values = (y.aval for e in equations for y in e.outvars)
    sizes = (y.size * y.dtype.itemsize for y in values if lengths & {*getattr(y, "shape", ())})
    return max(sizes, default=0) >= _LEAST_BLOCKS * block_bytes(hardware)


def choose_blocks(body: Body, choice: Choice, devices: int, hardware: Hardware) -> Blocks | None:
    """For the connections with the largest value. None if that is not worth it."""
    ways = [way for e in body.equations if (way := choice.ways.get(e)) and way.rows]
    lengths = {way.rows for way in ways if way.sign is Sign.GRAPH}
    sizes = [(y.nbytes, x.rows) for x in ways if x.rows in lengths for y in _rows_made(x)]
    widest, length = max(sizes, default=(0, 0))
    if widest < devices * _LEAST_BLOCKS * block_bytes(hardware):
        return None
    levels = _Levels(body, choice, length)
    plain, held = levels.seconds([*levels.ways], hardware, 1), levels.crossing_bytes() + widest
    allowed = _SLOWER if held / devices > _CROWDED * hardware.memory else 1
    gain, options = _CACHE_GAIN if platform_of(hardware) == "cpu" else 1, []
    for loops in (levels.loops(x * widest, chain) for x in _NARROW for chain in _CHAINS):
        size = sum(y.nbytes for loop in loops.values() for y in loop.kept)
        seconds = sum(levels.seconds(x.equations, hardware, gain) for x in loops.values())
        seconds += 2 * size / hardware.memory_bandwidth
        if size <= _MOST_KEPT * held and seconds <= allowed * plain:
            options.append(((size + widest / 100) * seconds, loops))
    if not options:
        return None
    rows = max(block_bytes(hardware) * length // widest, 1)
    return Blocks(length, rows, [*levels.order(min(options, key=lambda x: x[0])[1])])


def _rows_made(way: Way) -> Sequence[Var]:
    return () if way.adds_up else way.e.outputs


def _has_one_layout(way: Way) -> bool:
    """For each operand, unlike `x @ x.T`."""
    return len({*way.e.inputs}) == len({*zip(way.e.inputs, way.axes, strict=False)})


def _reads(e: Equation, way: Way | None) -> list[Var]:
    """On a device, and so without the indices that the host reads."""
    own = [x for i, x in enumerate(e.inputs) if not (way and i == way.folded)]
    inner = (x for body in e.bodies for each in body.equations for x in _reads(each, None))
    return [*own, *inner, *(y for body in e.bodies for y in body.outputs)]


class _Levels:
    def __init__(self, body: Body, choice: Choice, length: int) -> None:
        live, self._equations = set(body.outputs), list[Equation]()
        for e in reversed(body.equations):
            if live.intersection(e.outputs):
                live.update(_reads(e, choice.ways.get(e)))
                self._equations.append(e)
        self._equations.reverse()
        self.ways: dict[Equation, Way] = {}  # of the equations that can run in blocks
        self._level: dict[Equation, int] = {}
        self._maker: dict[Var, Equation] = {}  # of the values that can lie in blocks
        self._in_rows: dict[Equation, list[Var]] = {}  # those of them that it reads block by block
        self._readers: dict[Var, set[int]] = defaultdict(set)  # the levels of those equations
        self._needed = set(body.outputs)  # whole
        ready, axes = dict[Var, int](), dict[Var, int | None]()
        for e in self._equations:
            way, rows = choice.ways.get(e), []
            others = _reads(e, way)
            if way and way.rows == length and _has_one_layout(way):
                self.ways[e] = way
                rows = [x for x, a in way.by_rows if axes.get(x) == a]
                for x in rows:
                    others.remove(x)
            self._needed.update(others)
            levels = [ready.get(x, 0) for x in others] + [ready[x] - 1 for x in rows]
            self._level[e] = level = max(levels, default=0)
            self._in_rows[e] = rows
            for x in rows:
                self._readers[x].add(level)
            ready |= dict.fromkeys(e.outputs, level + (e in self.ways))
            if way and e in self.ways and not way.adds_up:
                axes |= zip(e.outputs, way.axes[len(e.inputs) :], strict=True)
                self._maker |= dict.fromkeys(e.outputs, e)

    def _compared(self) -> Iterator[Var]:
        """A maximum's gradient looks for the rows that equal it, and a second computation may round
        differently. So such a comparison is made once, of the values as they first were."""
        last = dict[Var, int]()  # the highest level that depends on it
        for e in reversed(self.ways):
            level, rows = self._level[e], self._in_rows[e]
            highest = max(level, *(last.get(y, 0) for y in e.outputs))
            last |= {x: max(last.get(x, 0), highest) for x in rows}
            inexact = all(x.origin is None and not is_index(x.dtype) for x in e.inputs)
            if inexact and e.name in ("eq", "ne", "ge", "le"):
                yield from (x for x in rows if self._of(x) < level)
                yield from e.outputs if highest > level else ()

    def crossing_bytes(self) -> int:
        """Of the values that a higher level reads."""
        return sum(x.nbytes for x, own in self._readers.items() if max(own) > self._of(x))

    def _of(self, x: Var) -> int:
        return self._level[self._maker[x]]

    def seconds(self, equations: list[Equation], hardware: Hardware, gain: float) -> float:
        arithmetic = sum(flops(e, e.inputs, e.outputs[0]) for e in equations)
        written = sum(y.nbytes for e in equations for y in _rows_made(self.ways[e]))
        return arithmetic / hardware.flops + written / hardware.memory_bandwidth / gain

    def loops(self, narrow: float, chain: int) -> dict[int, Loop]:
        """By level."""
        kept, behind = (
            {*self._needed & self._maker.keys(), *self._compared()},
            dict[Var, set[int]](),
        )
        for x, e in self._maker.items():
            level, readers = self._level[e], self._readers.get(x, set())
            again = (behind[y] for y in self._in_rows[e] if y not in kept or self._of(y) == level)
            behind[x] = {level}.union(*again) - {0}  # the levels that it takes to compute it
            small = level and max(readers, default=0) > level and x.nbytes <= narrow
            if small or (level + 1 in readers and len(behind[x]) >= chain):
                kept.add(x)
        goals: dict[int, list[Equation]] = defaultdict(list)
        for e, way in self.ways.items():
            goals[self._level[e]] += [e] * (way.adds_up or not kept.isdisjoint(e.outputs))
        found = {}
        for level, waiting in goals.items():
            ends, members = [y for e in waiting for y in e.outputs if y in kept], set(waiting)
            while waiting:
                inputs = self._in_rows[waiting.pop()]
                makers = {self._maker[x] for x in inputs if x not in kept or self._of(x) == level}
                waiting += makers - members
                members |= makers
            if members:
                found[level] = Loop([e for e in self.ways if e in members], ends)
        return found

    def order(self, loops: dict[int, Loop]) -> Iterator[Equation | Loop]:
        for level in range(max(self._level.values()) + 1):
            yield from (
                e for e in self._equations if self._level[e] == level and e not in self.ways
            )
            yield from filter(None, [loops.get(level)])
