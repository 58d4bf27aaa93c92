"""What one device does. The program runs these lists, and the plan adds up their costs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from partition.ir.moves import Transfer
from partition.ir.slots import Slots
from partition.tracing.reading.code import Equation


@dataclass(frozen=True, eq=False)
class Local:
    """One array on each device."""

    shape: tuple[int, ...]
    dtype: Any

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def resized(self, axis: int, length: int) -> Local:
        return Local(replaced(self.shape, axis, length), self.dtype)


def replaced(values: Sequence[Any], position: int, value: Any) -> tuple[Any, ...]:
    return *values[:position], value, *values[position + 1 :]


class Held(NamedTuple):
    """A value that is whole on every device, or lies in `slots` along `axis`.

    Its padding may hold anything: no derivative is taken, and whatever sums over it masks it.
    """

    local: Local
    axis: int | None = None
    slots: Slots | None = None


class Unsplit(NamedTuple):
    """Why an operation needs a whole value, and what would help."""

    nbytes: int
    reason: str
    fix: str


@dataclass(eq=False)
class Operation:
    run: Callable[..., Sequence[Any]]
    inputs: Sequence[Local]
    outputs: Sequence[Local]
    equation: Equation | None  # for which it is done. None where arguments enter and results leave
    kind: str  # JAX's name for it, or that of a move
    flops: float = 0
    transfers: Sequence[Transfer] = ()
    blocks: Sequence[Block] = ()
    times: int = 1  # that its blocks run
    static: Any = None  # what `run` holds, besides what follows from its equation and the shapes
    unsplit: list[Unsplit] = field(default_factory=list)


class Block:
    """Those of some operations that its outputs need. It reads `free` values from around it."""

    def __init__(
        self, inputs: Sequence[Local], operations: Sequence[Operation], outputs: Sequence[Local]
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        needed, kept = dict.fromkeys(outputs), []
        for op in reversed(operations):
            if any(x in needed for x in op.outputs):
                kept.append(op)
                needed |= dict.fromkeys(op.inputs)
        made = {*inputs, *(x for op in kept for x in op.outputs)}
        self.operations, self.free = kept[::-1], [x for x in needed if x not in made]

    def __call__(self, around: dict[Local, Any], *inputs: Any) -> list[Any]:
        values = around | dict(zip(self.inputs, inputs, strict=True))
        for op in self.operations:
            with jax.named_scope((op.equation and op.equation.scope) or op.kind):
                results = op.run(*map(values.__getitem__, op.inputs))
            values.update(zip(op.outputs, results, strict=True))
        return [values[x] for x in self.outputs]

    def signature(self, number: Callable[[Local], Any]) -> list[Any]:
        """Equal for blocks that compute the same."""
        found: list[Any] = [*map(number, self.inputs)]
        for op in self.operations:
            found += [(op.kind, op.equation, op.static), *map(number, op.inputs)]
            found += [*(tuple(x.signature(number)) for x in op.blocks), *map(number, op.outputs)]
        return [*found, None, *map(number, self.outputs)]

    def walk(self, times: int = 1) -> Iterator[tuple[Operation, int]]:
        for op in self.operations:
            yield op, times
            for block in op.blocks:
                yield from block.walk(times * op.times)
