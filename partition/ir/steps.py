"""A training step as a list of operations. The backward pass is that list's derivative."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from partition.ir.layouts import Value
from partition.ir.moves import Move
from partition.ir.operations import Compute, Operation, Output


class Task(NamedTuple):
    layer: str  # whose tables it uses
    operation: Operation


class Loop(NamedTuple):
    """Repeats its body. Of each step, the backward pass keeps the state and what was received."""

    steps: int
    entries: list[Compute]
    body: list[Task]
    exits: list[Compute]


class Recomputed(NamedTuple):
    """The backward pass runs these again, from the values that they read and receive."""

    body: list[Task | Loop]


@dataclass(frozen=True, eq=False)
class Step:
    inputs: dict[str, Value]
    layers: dict[str, tuple[Operation, ...]]  # each has one `Compute`
    segments: tuple[tuple[str, ...], ...] = ()  # of the first layers, each of which is recomputed

    def __iter__(self) -> Iterator[Operation]:
        return (operation for own in self.layers.values() for operation in own)

    @cached_property
    def computes(self) -> dict[str, Compute]:
        return {op.place.node.name: op for op in self if isinstance(op, Compute)}

    @cached_property
    def outputs(self) -> dict[str, Output]:
        return {op.source.node.name: op for op in self if isinstance(op, Output)}

    @cached_property
    def used(self) -> set[Operation]:
        """All but those that lead only to an unread output of a loop, which XLA leaves out."""
        makers, found = {op.result: op for op in self}, set[Operation]()
        nexts = {
            op.place.node.wiring.follows: op
            for op in self.computes.values()
            if op.place.node.wiring.leaves
        }
        waiting: list[Operation | None] = [*self.outputs.values()]
        while waiting:
            if (op := waiting.pop()) and op not in found:
                found.add(op)
                if isinstance(op, Compute):
                    waiting += [*map(makers.get, op.inputs), nexts.get(op.place.node.name)]
                else:
                    waiting.append(makers.get(op.source))
        return found

    @cached_property
    def recomputed(self) -> set[str]:
        return {name for segment in self.segments for name in segment}

    @cached_property
    def schedule(self) -> list[Task | Loop | Recomputed]:
        rest = tuple(name for name in self.layers if name not in self.recomputed)
        return [*(Recomputed(self._ordered(each)) for each in self.segments), *self._ordered(rest)]

    def _ordered(self, names: tuple[str, ...]) -> list[Task | Loop]:
        """A loop comes where its first output is. What it only reads is brought before it."""
        ordered: list[Task | Loop] = []
        loops: dict[str, Loop] = {}
        after: list[Task] = []
        for name, following in zip(names, (*names[1:], None), strict=True):
            node = self.computes[name].place.node
            if own := node.wiring.loop:
                loop = loops.setdefault(own.name, Loop(own.steps, [], [], []))
            for op in self.layers[name]:
                inside = op.source.node.loop if isinstance(op, Move | Output) else node.loop
                if isinstance(op, Compute) and own:
                    (loop.exits if node.wiring.leaves else loop.entries).append(op)
                elif inside:
                    loops[inside.name].body.append(Task(name, op))
                elif node.wiring.leaves and self.computes[name] in loop.exits:
                    after.append(Task(name, op))
                else:
                    ordered.append(Task(name, op))
            next_wiring = following and self.computes[following].place.node.wiring
            if node.wiring.leaves and not (next_wiring and next_wiring.loop == own):
                ordered, after = [*ordered, loop, *after], []
        return ordered
