"""Lowers a list of equations, with its loops and branches. Their conditions are whole values, so
all devices take the same path and meet in the same messages."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jax import lax

from partition.tracing.axes import LARGE, Choice
from partition.tracing.blocks import Blocks, Loop
from partition.tracing.lowering.blocks import lower_loop
from partition.tracing.lowering.builder import FEW_ROWS, Builder
from partition.tracing.lowering.moves import varying
from partition.tracing.lowering.operations import Block, Local
from partition.tracing.reading.code import Body, Equation
from partition.tracing.ways.indexing import LONGEST_TABLE, reads_unknown_sites
from partition.tracing.ways.way import Way

_UNKNOWN_INDICES = (
    "its indices are traced, computed from floats, or changed by a loop",
    "compute the indices outside the function, and pass them as integer arrays",
)
_MIXES = "it mixes all the sites along an axis", "use a form that reads only nearby sites"
_REASONS = {
    "dot_general": (
        "it joins every site to every other",
        "list the pairs that interact, as indices",
    ),
    "reshape": (
        "the new shape cuts through the rows of sites",
        "keep the sites' axis in the shape",
    ),
    "scan": ("it goes through the sites one at a time", "use jax.vmap over the sites"),
    "random_bits": ("this generator's numbers depend on the whole array", "use the default key"),
    "gather": ("it reads a range of sites at a place that is computed", "give each site's index"),
    "scatter": ("it writes a range of sites at a place that is computed", "give each site's index"),
}
_FOREIGN = "there is no rule for splitting it", "write it with the operations of jax.numpy"


def _mixes(e: Equation) -> bool:
    return e.name in ("fft", "sort", "top_k") or e.name.startswith("cum")


class Lowering:
    def __init__(self, b: Builder, choice: Choice) -> None:
        self._b, self._choice = b, choice

    def equations(self, equations: Sequence[Equation]) -> None:
        b, control = self._b, {"scan": self._scan, "while": self._while, "cond": self._cond}
        for e in equations:
            b.equation, b.gathered, before = e, [], len(b.operations)
            if e.ties:
                control.get(e.name, self._barrier)(e)
            else:
                (self._choice.ways.get(e) or Way(e, [None] * len(e.values))).lower(b)
            if len(b.operations) > before:
                self._report(e)

    def in_blocks(self, blocks: Blocks) -> None:
        for item in blocks.order:
            if isinstance(item, Loop):
                lower_loop(self._b, self._choice, blocks, item, self._report)
            else:
                self.equations([item])

    def _report(self, e: Equation) -> None:
        if self._b.devices == 1:
            return
        axes, whole = self._choice.axes, self._b.gathered
        if e not in self._choice.ways and not e.ties and not e.folds:
            whole = [x for x in e.values if x in axes and x.shape[axes[x]] > FEW_ROWS]
            # Where nothing shows the sites, this may be what keeps them from being divided.
            least = LARGE if axes else LONGEST_TABLE
            whole += [x for x in e.inputs if _mixes(e) and x.size > least]
        way = self._choice.ways.get(e)
        if reads_unknown_sites(e) and (not way or way.axes[0] is None):
            self._b.report(e.inputs[0].nbytes, *_UNKNOWN_INDICES)
        elif whole:
            mixes = _mixes(e) or e.name.startswith("reduce")
            reason = _REASONS.get(e.name.split("-")[0], _MIXES if mixes else _FOREIGN)
            if e in self._choice.ways and e.name not in _REASONS:
                reason = "its operands have their sites on different axes", "keep them on one axis"
            self._b.report(max(x.nbytes for x in whole), *reason)

    def _axis(self, tie: Equation, position: int) -> int | None:
        return way.axes[position] if (way := self._choice.ways.get(tie)) else None

    def _get(self, ties: Sequence[Equation], position: int) -> list[Local]:
        return [self._b.get(x.values[position], self._axis(x, position)) for x in ties]

    def _define(self, ties: Sequence[Equation], position: int) -> list[Local]:
        return [self._b.define(x.values[position], self._axis(x, position)) for x in ties]

    def _block(
        self, e: Equation, body: Body, inputs: Sequence[Local], ends: Callable[[], Any]
    ) -> Block:
        b, gathered = self._b, self._b.gathered
        with b.inside() as operations:
            self.equations(body.equations)
            b.equation, b.gathered = e, gathered
            return Block(inputs, operations, ends())

    def _typed(self, ties: Sequence[Equation], values: Sequence[Any]) -> list[Any]:
        """A divided value is typed as one that varies by device, even if it starts as zeros."""
        pairs = zip(ties, values, strict=True)
        return [varying(x) if tie in self._choice.ways else x for tie, x in pairs]

    def _emit(
        self, e: Equation, run: Any, inputs: list[Local], outputs: list[Local], *blocks: Block
    ) -> None:
        free = [*dict.fromkeys(x for block in blocks for x in block.free)]

        def enter(*values: Any) -> Any:
            return run(dict(zip(free, values, strict=False)), *values[len(free) :])

        times = e.params.get("length", 1)
        self._b.emit(e.name, enter, [*free, *inputs], *outputs, blocks=blocks, times=times)

    def _barrier(self, e: Equation) -> None:
        held = [self._b.held[x] for x in e.inputs]
        outputs = [self._b.define(y, *x[1:]) for x, y in zip(held, e.outputs, strict=True)]
        self._emit(e, lambda _, *xs: lax.optimization_barrier(xs), [x.local for x in held], outputs)

    def _scan(self, e: Equation) -> None:
        p, (body,), count = e.params, e.bodies, e.params["carried"]
        carried, given, stacked = (
            e.ties[:count],
            e.ties[count : len(e.inputs)],
            e.ties[len(e.inputs) :],
        )
        inputs, own = (
            self._get([*carried, *given], 0),
            self._define(carried, 2) + self._define(given, 1),
        )
        step = self._block(e, body, own, lambda: self._get(carried, 1) + self._get(stacked, 0))

        def run(around: Any, *values: Any) -> Any:
            def once(state: Any, xs: Any) -> Any:
                results = step(around, *state, *xs)
                return self._typed(carried, results[:count]), results[count:]

            start, options = (
                self._typed(carried, values[:count]),
                (p["length"], p["reverse"], p["unroll"]),
            )
            state, ys = lax.scan(once, start, values[count:], *options)
            return [*state, *ys]

        self._emit(e, run, inputs, self._define([*carried, *stacked], -1), step)

    def _while(self, e: Equation) -> None:
        inputs, own = self._get(e.ties, 0), self._define(e.ties, 2)
        test = self._block(e, e.bodies[0], own, lambda: [self._b.whole(e.bodies[0].outputs[0])])
        step = self._block(e, e.bodies[1], own, lambda: self._get(e.ties, 1))

        def run(around: Any, *values: Any) -> Any:
            return lax.while_loop(
                lambda state: test(around, *state)[0],
                lambda state: self._typed(e.ties, step(around, *state)),
                self._typed(e.ties, values),
            )

        self._emit(e, run, inputs, self._define(e.ties, -1), test, step)

    def _cond(self, e: Equation) -> None:
        blocks = [
            self._block(e, x, [], partial(self._get, e.ties, i)) for i, x in enumerate(e.bodies)
        ]

        def run(around: Any, index: Any) -> Any:
            return lax.switch(index, [lambda x=x: self._typed(e.ties, x(around)) for x in blocks])

        self._emit(e, run, [self._b.whole(e.inputs[0])], self._define(e.ties, -1), *blocks)
