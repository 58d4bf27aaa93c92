"""Turns each primitive's placement into operations: the moves that bring its operands, its
arithmetic, and the moves that take an output to the user."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from partition.ir.connectivity import SameSite
from partition.ir.dataflow import Dataflow
from partition.ir.inputs import input_layouts
from partition.ir.layouts import WHOLE, Layout, Value
from partition.ir.links import Link, Route
from partition.ir.moves import AllGather, Exchange, FromBatch, Move, SendBack, Take, ToBatch
from partition.ir.nodes import Node
from partition.ir.operations import Compute, Inner, Operation, Output
from partition.ir.parts import Parts, lone
from partition.ir.placement import Placement, Split
from partition.ir.slabs import Slabs
from partition.ir.steps import Step

# A vector of up to this many values is gathered, since a loss on logits would gather them anyway.
_MOST_LOGITS = 1 << 15


def lower(flow: Dataflow, placements: Mapping[str, Placement], devices: int, dtype: str) -> Step:
    layouts = input_layouts(flow, placements, devices)
    inputs = {node.name: Value.of(node, layouts[node.name], False) for node in flow.inputs}
    return Step(inputs, Lowering(flow, devices, dtype).lower(placements, dict(inputs)))


class Lowering:
    def __init__(self, flow: Dataflow, devices: int, dtype: str) -> None:
        self._flow, self._devices, self._dtype = flow, devices, dtype
        self._slabs = cache(lambda grid: Slabs(grid, devices))

    def lower(
        self, placements: Mapping[str, Placement], values: dict[str, Value]
    ) -> dict[str, tuple[Operation, ...]]:
        """Each primitive's operations, in which no move is made twice. Its result is added to the
        `values`."""
        operations, made = {}, dict[Any, Move]()
        for name, place in placements.items():
            sources = [values[x.name] for x in place.node.operands]
            values[name], operations[name] = self._primitive(place, sources, made)
        return operations

    def move(self, kind: Any, source: Value, result: Value, key: str, *more: Any) -> Any:
        """A layer's intermediate values stay in float32."""
        dtype = "float32" if source.node.inside else self._dtype
        return kind(source, result, key, self._devices, dtype, *more)

    def fetch(self, link: Link, x: Value, key: str) -> Move | None:
        """The move that gives the readers their buffer, if the value is not that already."""
        link.check_size()
        layout, route = x.layout, link.route
        examples = Layout(batch_parts=layout.batch_parts if link.devices == 1 else 1)
        buffer = Value(x.node, examples, x.learned, link.buffer_size)
        if layout.by_batch and link.devices > 1:
            return self.move(FromBatch, x, buffer, key, link)
        if route is Route.WHOLE:
            return self.move(Take, x, replace(x, pieces=(x,)), key, link)
        if route is Route.TAKE:
            return self.move(Take, x, buffer, key, link)
        if route is Route.GATHER and layout.parts and link.devices > 1:
            return self.move(AllGather, x, buffer, key, layout.parts, False)
        if not (link.rounds or (x.node.on and route is Route.HALO and link.devices > 1)):
            return None
        halo = replace(buffer, rows=buffer.rows - x.rows)
        buffer = replace(buffer, pieces=(x, halo)) if link.apart else buffer
        return self.move(Exchange, x, buffer, key, link)

    def sent_back(self, place: Placement, result: Value) -> Inner:
        """For units of work that add to sites of other devices."""
        assert place.adds_to
        link = Link(place.adds_to, place.node, place.parts, place.work, backwards=True)
        link.check_size()
        sums = Value(
            place.node, result.layout._replace(parts=None), result.learned, link.buffer_size
        )
        return Inner((self.move(SendBack, sums, result, "inner", link),), link, sums)

    def _primitive(
        self, place: Placement, sources: Sequence[Value], made: dict[Any, Move]
    ) -> tuple[Value, tuple[Operation, ...]]:
        node, operations, inputs, links = place.node, list[Operation](), [], []
        ways: set[Any] = set()

        def moved(move: Move, output: bool = False) -> Value:
            link = getattr(move, "link", None)
            way = type(move), link, bool(move.result.pieces), getattr(move, "final", False)
            if (key := (move.source, *way)) not in made:
                if node.adds and move.source.learned and not output:
                    move = replace(move, echoes=(move.source.layout, *way) in ways)
                    ways.add((move.source.layout, *way))
                if isinstance(move, AllGather):
                    move = replace(move, again=(*key[:-1], True) in made)
                made[key] = move
                operations.append(move)
            return made[key].result

        for i, (reads, x) in enumerate(zip(place.reads, sources, strict=True)):
            if place.split is Split.BATCH and x.node.batched and not x.layout.by_batch:
                x = moved(self._to_batch(x, str(i)))
            links.append(link := _link(place, reads, place.readers[i], x))
            if move := None if link.everywhere else self.fetch(link, x, str(i)):
                x = moved(move)
            inputs.append(x)
        result = Value.of(node, self._layout(place, sources), node.name in self._flow.learned)
        inner = node.inner(place, result, self)
        operations.append(Compute(place, tuple(inputs), tuple(links), result, inner))
        if node.name in self._flow.output_names:
            operations.append(self._output(result, partial(moved, output=True)))
        return result, tuple(operations)

    def _layout(self, place: Placement, sources: Sequence[Value]) -> Layout:
        if place.split is Split.NONE:
            return sources[0].layout
        if not place.result_parts:
            return WHOLE
        by_batch = place.split is Split.BATCH
        return Layout(batch_parts=self._devices) if by_batch else Layout(place.parts)

    def _to_batch(self, x: Value, key: str) -> Move:
        layout = Layout(batch_parts=self._devices, batch_first=x.layout.batch_first)
        kind = ToBatch if x.layout.parts else Take
        return self.move(kind, x, Value.of(x.node, layout, x.learned), key, x.layout.parts)

    def _output(self, y: Value, moved: Callable[[Move], Value]) -> Output:
        node, layout = Node(y.node.name, y.node.shape), y.layout
        if y.node.on:  # labels lie in the same rows
            return Output(y, replace(y), None, None)
        slabs, divided = self._slabs(node.grid), layout.parts and self._devices > 1
        logits = node.is_vector and node.sites <= _MOST_LOGITS
        if layout.by_batch or (divided and not logits and slabs.length > 1):
            link = Link(slabs.window, node, layout.parts, slabs.parts)
            move = self.fetch(link, y, "output")
            result = Value(node, WHOLE, y.learned, math.prod(slabs.shape))
            return Output(moved(move) if move else y, result, slabs, link)
        result = Value.of(node, WHOLE, y.learned)
        if not divided:
            return Output(y, result, None, None)
        whole = Value.of(y.node, Layout(), y.learned)
        gather = self.move(AllGather, y, whole, "output", layout.parts, True)
        return Output(moved(gather), result, None, None)


def _link(place: Placement, reads: Any, readers: Parts, x: Value) -> Link:
    layout, parts = x.layout, x.layout.parts
    if place.split is Split.BATCH and not layout.batch_first:
        parts = lone(x.node.sites)
    return Link(
        reads,
        x.node,
        parts,
        readers,
        held=layout.cover,
        everywhere=place.split is Split.NONE or x.node.sparse,
        batch_first=(place.batch_first and layout.batch_first) or x.node.sparse,
        apart=place.node.halo_apart and not isinstance(reads, SameSite),
    )
