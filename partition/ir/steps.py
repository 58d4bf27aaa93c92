"""A training step as a list of operations. The backward pass is that list's derivative."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from partition.ir.chains import Blocks, Chain, chained, operands
from partition.ir.layouts import Value
from partition.ir.moves import Move
from partition.ir.operations import Compute, Instruction, Operation, Output


class Loop(NamedTuple):
    """Repeats its body. Of each step, the backward pass keeps the state and what was received."""

    steps: int
    entries: list[Compute]
    body: list[Instruction | Chain]
    exits: list[Compute]


class Recomputed(NamedTuple):
    """The backward pass runs these again, from the values that they read and receive."""

    body: list[Instruction | Chain | Loop]


@dataclass(frozen=True, eq=False)
class Step:
    inputs: dict[str, Value]
    operations: dict[str, tuple[Operation, ...]]  # by primitive. Each has one `Compute`
    segments: tuple[tuple[str, ...], ...] = ()  # of the first primitives. Each is recomputed
    blocks: Blocks | None = None  # in which its chains run, if it has any

    def __iter__(self) -> Iterator[Operation]:
        return (operation for own in self.operations.values() for operation in own)

    @cached_property
    def computes(self) -> dict[str, Compute]:
        return {op.node.name: op for op in self if isinstance(op, Compute)}

    @cached_property
    def layers(self) -> dict[str, list[Operation]]:
        found: dict[str, list[Operation]] = {}
        for name, own in self.operations.items():
            found.setdefault(self.computes[name].node.scope, []).extend(own)
        return found

    @cached_property
    def outputs(self) -> dict[str, Output]:
        return {op.source.node.name: op for op in self if isinstance(op, Output)}

    @cached_property
    def used(self) -> set[Operation]:
        """All but those that lead only to an unread output of a loop, which XLA leaves out."""
        makers, found = {op.result: op for op in self}, set[Operation]()
        nexts = {op.node.follows: op for op in self.computes.values() if op.node.leaves}
        waiting: list[Operation | None] = [*self.outputs.values()]
        while waiting:
            if (op := waiting.pop()) and op not in found:
                found.add(op)
                if isinstance(op, Compute):
                    waiting += [*map(makers.get, op.inputs), nexts.get(op.node.name)]
                else:
                    waiting.append(makers.get(op.source))
        return found

    @cached_property
    def recomputed(self) -> set[str]:
        """The layers, of which some or all primitives are."""
        return {self.computes[name].node.scope for segment in self.segments for name in segment}

    @cached_property
    def chains(self) -> dict[str, Chain]:
        """By the names of their primitives."""

        def among(items: list[Any]) -> Iterator[Chain]:
            for item in items:
                yield from [item] if isinstance(item, Chain) else among(getattr(item, "body", []))

        found = among(self.schedule if self.blocks else [])
        return {op.node.name: chain for chain in found for op in chain.computes}

    @cached_property
    def schedule(self) -> list[Instruction | Chain | Loop | Recomputed]:
        rest = tuple(self.operations)[sum(map(len, self.segments)) :]
        return [*(Recomputed(self._ordered(each)) for each in self.segments), *self._ordered(rest)]

    @cached_property
    def _readers(self) -> Counter[Value]:
        return Counter(x for op in self for x in operands(op))

    def _chained(self, items: list[Any]) -> list[Any]:
        return chained(items, self.blocks, self._readers) if self.blocks else items

    def _ordered(self, names: tuple[str, ...]) -> list[Instruction | Chain | Loop]:
        """A loop comes where its first output is. What it only reads is brought before it."""
        ordered: list[Instruction | Loop] = []
        loops: dict[str, Loop] = {}
        after: list[Instruction] = []
        for name, following in zip(names, (*names[1:], None), strict=True):
            node = self.computes[name].node
            if own := node.border:
                loop = loops.setdefault(own.name, Loop(own.steps, [], [], []))
            for op in self.operations[name]:
                inside = op.source.node.loop if isinstance(op, Move | Output) else node.loop
                if isinstance(op, Compute) and own:
                    (loop.exits if node.leaves else loop.entries).append(op)
                elif inside:
                    loops[inside.name].body.append(Instruction(name, op))
                elif node.leaves and self.computes[name] in loop.exits:
                    after.append(Instruction(name, op))
                else:
                    ordered.append(Instruction(name, op))
            if node.leaves and not (following and self.computes[following].node.border == own):
                ordered, after = [*ordered, loop, *after], []
                loop.body[:] = self._chained(loop.body)
        return self._chained(ordered)
