"""Turns each layer's placement into operations: the moves that bring its inputs, its arithmetic,
and the moves that take an output to the user."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from partition.dsl.connectivity import SameSite
from partition.dsl.graph import Graph
from partition.dsl.nodes import Node
from partition.ir.feature_groups import units_of_a_site
from partition.ir.inputs import input_layouts
from partition.ir.layouts import WHOLE, Layout, Value
from partition.ir.links import Link, Route
from partition.ir.moves import (
    AllGather,
    Exchange,
    FromBatch,
    Move,
    Scatter,
    SendBack,
    Sum,
    Take,
    ToBatch,
)
from partition.ir.operations import Compute, Operation, Output
from partition.ir.parts import Parts, lone
from partition.ir.placement import Placement, Split
from partition.ir.slabs import Slabs
from partition.ir.steps import Step

# A vector of up to this many values is gathered, since a loss on logits would gather them anyway.
_MOST_LOGITS = 1 << 15


def lower(graph: Graph, placements: Mapping[str, Placement], devices: int, dtype: str) -> Step:
    lowering, layouts = Lowering(graph, devices, dtype), input_layouts(graph, placements, devices)
    inputs = {node.name: Value.of(node, layouts[node.name], False) for node in graph.inputs}
    values, layers, made = dict(inputs), {}, dict[Any, Move]()
    for name, place in placements.items():
        values[name], own = lowering.layer(place, [values[x] for x in place.node.inputs], made)
        layers[name] = tuple(own)
    return Step(inputs, layers)


class _Inner(NamedTuple):
    link: Link | None = None
    moves: tuple[Move | None, ...] = ()
    scratch: Value | None = None


class Lowering:
    def __init__(self, graph: Graph, devices: int, dtype: str) -> None:
        self._graph, self._devices, self._dtype = graph, devices, dtype
        self._slabs = cache(lambda grid: Slabs(grid, devices))

    def layer(
        self, place: Placement, sources: Sequence[Value], made: dict[Any, Move]
    ) -> tuple[Value, list[Operation]]:
        """Its result, and its operations. A move that was `made` before is not repeated."""
        node, operations, inputs, links = place.node, list[Operation](), [], []
        ways: set[Any] = set()

        def moved(move: Move, output: bool = False) -> Value:
            link = getattr(move, "link", None)
            way = type(move), link, bool(move.result.pieces), getattr(move, "final", False)
            if (key := (move.source, *way)) not in made:
                if node.wiring.adds and move.source.learned and not output:
                    move = replace(move, echoes=(move.source.layout, *way) in ways)
                    ways.add((move.source.layout, *way))
                made[key] = move
                operations.append(move)
            return made[key].result

        for i, (reads, x) in enumerate(zip(place.reads, sources, strict=True)):
            if place.split is Split.BATCH and not x.layout.by_batch:
                x = moved(self._to_batch(x, str(i)))
            links.append(link := _link(place, reads, place.readers[i], x))
            if move := None if link.everywhere else self._fetch(link, x, str(i), self._dtype):
                x = moved(move)
            inputs.append(x)
        result = Value.of(node, self._layout(place, sources), node.name in self._graph.learned)
        inner = self._inner(place, result, any(x.learned for x in sources))
        operations.append(Compute(place, tuple(inputs), tuple(links), result, *inner))
        if node.name in self._graph.output_names:
            operations.append(self._output(result, partial(moved, output=True)))
        return result, operations

    def _layout(self, place: Placement, sources: Sequence[Value]) -> Layout:
        if place.split is Split.BATCH:
            return Layout(batch_parts=self._devices)
        if place.split is Split.NONE:
            return sources[0].layout
        return Layout(place.parts) if place.result_parts else WHOLE

    def _move(self, kind: Any, source: Value, result: Value, key: str, *more: Any) -> Any:
        return kind(source, result, key, self._devices, self._dtype, *more)

    def _to_batch(self, x: Value, key: str) -> Move:
        layout = Layout(batch_parts=self._devices, batch_first=x.layout.batch_first)
        kind = ToBatch if x.layout.parts else Take
        return self._move(kind, x, Value.of(x.node, layout, x.learned), key, x.layout.parts)

    def _fetch(self, link: Link, x: Value, key: str, dtype: str) -> Move | None:
        """What gives the readers their buffer, if the value is not that already."""
        link.check_size()
        layout, route = x.layout, link.route
        examples = Layout(batch_parts=layout.batch_parts if link.devices == 1 else 1)
        buffer = Value(x.node, examples, x.learned, link.buffer_size)
        if layout.by_batch and link.devices > 1:
            return self._move(FromBatch, x, buffer, key, link)
        if route is Route.WHOLE:
            return self._move(Take, x, replace(x, pieces=(x,)), key, link)
        if route is Route.TAKE:
            return self._move(Take, x, buffer, key, link)
        if route is Route.GATHER and layout.parts and link.devices > 1:
            return AllGather(x, buffer, key, self._devices, dtype, layout.parts, False)
        if not link.rounds:
            return None
        halo = replace(buffer, rows=buffer.rows - x.rows)
        buffer = replace(buffer, pieces=(x, halo)) if link.apart else buffer
        return Exchange(x, buffer, key, self._devices, dtype, link)

    def _inner(self, place: Placement, result: Value, backward: bool) -> _Inner:
        node, wiring, parts, work = place.node, place.node.wiring, place.parts, place.work

        def shaped(*shape: int, batched: bool = node.batched) -> Node:
            return Node(node.name, shape, batched=batched, loop=node.loop)

        def fetched(link: Link, learned: bool, dtype: str, times: int) -> _Inner:
            x = Value.of(link.source, result.layout._replace(parts=link.source_parts), learned)
            move = self._fetch(link, x, "inner", dtype)
            return _Inner(link, (move,) * times, move.result if move else x)

        if place.adds_to:
            link = Link(place.adds_to, node, parts, work, backwards=True)
            link.check_size()
            sums = Value(node, Layout(), True, link.buffer_size)
            move = SendBack(sums, result, "inner", self._devices, "float32", link)
            return _Inner(link, (move,), sums)
        if wiring.surround:  # in float32, since the mean's rounding would swamp the contrast
            link = Link(wiring.surround, shaped(*node.grid, 1), parts, parts, apart=True)
            return fetched(link, backward, "float32", 2)
        if place.split is Split.FEATURES:
            units = shaped(len(work.owners), node.features // place.groups)
            link = Link(units_of_a_site(node.sites, place.groups), units, work, parts)
            return fetched(link, True, self._dtype, 1)
        if place.split is Split.INPUTS:
            sums = Value.of(node, Layout(), True)
            kind, last = (Scatter, parts) if place.result_parts else (Sum, False)
            return _Inner(moves=(self._move(kind, sums, result, "inner", last),))
        if wiring.moments == "example" and place.split is Split.BATCH:
            return _Inner(moves=(None, None))
        if wiring.moments:
            each = wiring.moments == "example"
            moment = shaped(1, 1) if each else shaped(1, node.features, batched=False)
            sums = Value.of(moment, Layout(), backward)
            return _Inner(moves=(self._move(Sum, sums, sums, "inner", backward),) * 2)
        return _Inner()

    def _output(self, y: Value, moved: Callable[[Move], Value]) -> Output:
        node, layout, slabs = replace(y.node, batched=True), y.layout, self._slabs(y.node.grid)
        divided = layout.parts and self._devices > 1
        logits = len(node.shape) == 1 and node.sites <= _MOST_LOGITS
        if layout.by_batch or (divided and not logits and slabs.length > 1):
            link = Link(slabs.window, node, layout.parts, slabs.parts)
            move = self._fetch(link, y, "output", self._dtype)
            result = Value(node, WHOLE, y.learned, math.prod(slabs.shape))
            return Output(moved(move) if move else y, result, slabs, link)
        result = Value.of(node, WHOLE, y.learned)
        if not divided:
            return Output(y, result, None, None)
        whole = Value.of(y.node, Layout(), y.learned)
        gather = self._move(AllGather, y, whole, "output", layout.parts, True)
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
        in_place=(place.in_place and layout.batch_first) or x.node.sparse,
        apart=place.node.wiring.halo_apart and not isinstance(reads, SameSite),
    )
