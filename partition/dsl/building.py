"""From calls of layers to nodes: their order, their names and their primitives."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace

from partition.dsl.behaviour import check_elementwise
from partition.dsl.calls import AmbiguousError, Call, Input, Layer, ScanCall, Symbol, kind
from partition.dsl.graph_input import place_on_graph
from partition.dsl.index_sets import find_index_sets
from partition.dsl.layers.loops import ScanEnd, ScanOutput
from partition.errors import UsageError
from partition.ir.connectivity import IndexSet, Window
from partition.ir.dataflow import LayerNode
from partition.ir.nodes import Node
from partition.ir.primitive import Primitive
from partition.primitives import Total

WINDOW_SIZES = "kernel_size", "window_shape", "connectivity", "factor"  # the layers' words for it


def build(inputs: list[Input], outputs: list[Symbol]) -> dict[Symbol, Node]:
    found = in_order(outputs)
    for x in found:
        if isinstance(x, Input) and x not in inputs:
            raise UsageError(f"Model: the outputs read Input {x.name!r}; add it to the inputs")
    for x in inputs:
        if x not in found:
            raise UsageError(f"Model: no output reads Input {x.name!r}; use it, or remove it")
    named = {x.layer.name: x for x in found if isinstance(x, Call) and x.layer.name}
    calls = [x for x in in_order(outputs, named) if isinstance(x, Call)]
    nodes: dict[Symbol, Node] = {x: _node(x) for x in inputs}
    earlier: dict[str, LayerNode] = {}
    for call, layer in _named(inputs, calls).items():
        nodes[call] = node = _expanded(layer, [nodes[x] for x in call.inputs], earlier)
        earlier[node.name] = node
    find_index_sets([*earlier.values()])
    return nodes


def _node(x: Input) -> Node:
    index = IndexSet(x._on.graph if x._on and x._on.connections else None)
    return Node(x.name, x.shape, index=index, sparse=bool(x.sparse), on=x._on)


def in_order(outputs: list[Symbol], named: Mapping[str, Call] = {}) -> dict[Symbol, None]:
    """Depth first and without recursion, so that a model may be of any depth.

    The outputs of a scan come together, and a tied layer after the `named` one that it is tied to.
    """
    done: dict[Symbol, None] = {}
    stack, opened = outputs[::-1], set[Symbol]()
    while stack:
        opened.add(value := stack[-1])
        together: Sequence[Symbol] = [value]
        if isinstance(value, Call) and value.scan and isinstance(value.layer, ScanOutput):
            together = value.scan.outputs
        calls = [x for x in together if isinstance(x, Call)]
        tied = (named.get(getattr(call.layer, "tied_to", "")) for call in calls)
        waiting = [x for call in calls for x in call.inputs if x not in done]
        if waiting := waiting or [x for x in tied if x and x not in opened]:
            stack.extend(reversed(waiting))
        else:
            done |= dict.fromkeys(together)
            stack.pop()
    return done


def _named(inputs: list[Input], calls: list[Call]) -> dict[Call, Layer]:
    scans = dict.fromkeys(call.scan for call in calls if call.scan)
    given = [x.name for x in inputs] + [scan.name for scan in scans]
    given += [call.layer.name for call in calls if not call.renamable]
    taken: set[str] = set()
    counters: dict[str, itertools.count[int]] = defaultdict(itertools.count)

    def take(name: str) -> str:
        if name in taken:
            raise UsageError(
                f"Model: the name {name!r} is used twice; give each input and each use of a layer "
                "its own name"
            )
        taken.add(name)
        return name

    def default(word: str) -> str:
        return take(next(name for n in counters[word] if (name := f"{word}_{n}") not in taken))

    for each in filter(None, given):
        take(each)
    names = {call: call.layer.name for call in calls}
    for call in (call for call in calls if call.renamable):
        names[call] = None if names[call] in taken else take(str(names[call]))
    scan_names, layers = {scan: scan.name or default("scan") for scan in scans}, {}
    for call, name in names.items():
        layer = call.layer
        if call.scan and isinstance(layer, ScanEnd):
            layer = replace(layer, scan=scan_names[call.scan])
            name = name or take(layer._default_name)
        layers[call] = layer._called(name or default(kind(type(layer))))
    return layers


def _expanded(layer: Layer, sources: list[Node], earlier: Mapping[str, LayerNode]) -> LayerNode:
    name = str(layer.name)
    sources = [x.result if isinstance(x, LayerNode) else x for x in sources]
    try:
        if (ids := next((x for x in sources if x.sparse), None)) and not layer._looks_up:
            raise UsageError(
                f"its input {ids.name!r} is sparse, which only Dense can read; put a Dense layer "
                "first, and scale the matrix itself if need be"
            )
        primitives = [*_new_primitives(layer._expand_among(earlier, *sources))]
        _check_expansion(primitives)
        for each in primitives:
            place_on_graph(each)
        check_elementwise(getattr(layer, "activation", None))
    except UsageError as error:
        error.args = (f"layer {name!r}: {error}",)
        raise
    *inner, y = primitives
    y.name = name
    for number, each in enumerate(inner):
        each.name, each.inside = f"{name}\t{number}", name  # no name of a user's has a tab
    node = LayerNode(layer, kind(type(layer)), [x.name for x in sources], [*inner, y])
    for x in sources:
        _check_window(node, x)
        if len(y.grid) == 1 and (node.edges or x.grid == y.grid):
            y.flattened = y.flattened or (x.grid if len(x.grid) > 1 else x.flattened)
    return node


def _new_primitives(y: Node) -> dict[Primitive, None]:
    """Those that lead to y and have no name yet, each after its operands."""
    if y.name or not isinstance(y, Primitive):
        return {}
    return {x: None for operand in y.operands for x in _new_primitives(operand)} | {y: None}


def _check_expansion(primitives: list[Primitive]) -> None:
    """A layer has one set of owners and one dict of weights, which all its primitives share."""
    if not primitives:
        raise UsageError("its _expand made no primitive; for a copy, give Rows(lambda x: x, x)")
    y, names = primitives[-1], [name for each in primitives for name in each.params]
    if len({*names}) < len(names):
        raise UsageError(f"its primitives have the weights {names}; give each its own name")
    for x in primitives:
        for i, operand in enumerate(x.operands):
            whole = i in getattr(x, "vectors", ())
            if operand in primitives and not _on_sites_of(y, operand, whole):
                raise UsageError(
                    f"its {type(x).__name__} reads a {type(operand).__name__} of shape "
                    f"{operand.shape}, which is neither on the sites of the result {y.shape} nor a "
                    "Total of those among the `vectors` of Rows; make two layers of them"
                )


def _on_sites_of(y: Primitive, x: Node, whole: bool) -> bool:
    if isinstance(x, Total) and not x.per_site:
        return whole and x.source.grid == y.grid
    return x.grid == y.grid and not (isinstance(y, Total) and not y.per_site)


def _check_window(node: LayerNode, x: Node) -> None:
    windows = (w for each in node.primitives if isinstance(w := each.connectivity, Window))
    spans = any(max(axis.size, axis.stride, axis.repeat) > 1 for w in windows for axis in w.axes)
    if spans and x.flattened and x.sites == math.prod(x.flattened):
        for argument in (f.name for f in fields(node.layer) if f.name in WINDOW_SIZES):
            if isinstance(size := getattr(node.layer, argument), int):
                raise AmbiguousError(
                    f"layer {node.name!r}: {argument} is {size}, which could run along the line "
                    f"of {x.sites} sites that {x.name!r} is, or over the grid {x.flattened} that a "
                    f"layer on a graph has flattened; give ({size},) for the line, or put "
                    f"pt.Reshape({(*x.flattened, x.features)}) before it",
                    node.name,
                    {argument: [size]},
                )


class Replay:
    """Calls the layers of a model that was built before, to build another of them."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.values: dict[str, Symbol] = {x.name: x for x in inputs}
        self._scans: dict[str, ScanCall] = {}

    def call(self, layer: Layer, inputs: Sequence[str]) -> None:
        sources, scan = tuple(self.values[name] for name in inputs), None
        if isinstance(layer, ScanEnd):
            scan = self._scans.setdefault(layer.scan, ScanCall(layer.scan))
        self.values[str(layer.name)] = call = Call(layer, sources, scan)
        if scan and isinstance(layer, ScanOutput):
            scan.outputs.append(call)
