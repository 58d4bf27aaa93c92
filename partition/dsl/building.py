"""From calls of layers to nodes: their order, their names and their wiring."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from partition.dsl.index_sets import with_index_sets
from partition.dsl.layers.loops import ScanEnd, ScanOutput
from partition.dsl.nodes import Call, Input, Layer, LayerNode, Node, ScanCall, Value, kind
from partition.errors import UsageError


def build(inputs: list[Input], outputs: list[Value]) -> dict[Value, Node]:
    found = in_order(outputs)
    for x in found:
        if isinstance(x, Input) and x not in inputs:
            raise UsageError(f"Model: the outputs read Input {x.name!r}; add it to the inputs")
    for x in inputs:
        if x not in found:
            raise UsageError(f"Model: no output reads Input {x.name!r}; use it, or remove it")
    named = {x.layer.name: x for x in found if isinstance(x, Call) and x.layer.name}
    calls = [x for x in in_order(outputs, named) if isinstance(x, Call)]
    nodes: dict[Value, Node] = {x: Node(x.name, x.shape, sparse=bool(x.sparse)) for x in inputs}
    earlier = {node.name: node for node in nodes.values()}
    for call, layer in _named(inputs, calls).items():
        nodes[call] = node = _wired(layer, [nodes[x] for x in call.inputs], earlier)
        earlier[node.name] = node
    return dict(zip(nodes, with_index_sets([*nodes.values()]), strict=True))


def in_order(outputs: list[Value], named: Mapping[str, Call] = {}) -> dict[Value, None]:
    """Depth first and without recursion, so that a model may be of any depth.

    The outputs of a scan come together, and a tied layer after the `named` one that it is tied to.
    """
    done: dict[Value, None] = {}
    stack, opened = outputs[::-1], set[Value]()
    while stack:
        opened.add(value := stack[-1])
        together: Sequence[Value] = [value]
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


def _wired(layer: Layer, sources: list[Node], earlier: Mapping[str, Node]) -> LayerNode:
    try:
        if (ids := next((x for x in sources if x.sparse), None)) and not layer._looks_up:
            raise UsageError(
                f"its input {ids.name!r} is sparse, which only Dense can read; put a Dense layer "
                "first, and scale the matrix itself if need be"
            )
        wiring = layer._wire_among(earlier, *sources)
    except UsageError as error:
        raise UsageError(f"layer {layer.name!r}: {error}") from error.__cause__
    loop = wiring.loop or next((x.loop for x in sources if x.loop), None)
    return LayerNode(
        str(layer.name),
        wiring.shape,
        layer,
        tuple(x.name for x in sources),
        wiring,
        batched=wiring.crosses in ("state", "last", "all") or any(x.batched for x in sources),
        loop=None if wiring.leaves else loop,
    )


class Replay:
    """Calls the layers of a model that was built before, to build another of them."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.values: dict[str, Value] = {x.name: x for x in inputs}
        self._scans: dict[str, ScanCall] = {}

    def call(self, layer: Layer, inputs: Sequence[str]) -> None:
        sources, scan = tuple(self.values[name] for name in inputs), None
        if isinstance(layer, ScanEnd):
            scan = self._scans.setdefault(layer.scan, ScanCall(layer.scan))
        self.values[str(layer.name)] = call = Call(layer, sources, scan)
        if scan and isinstance(layer, ScanOutput):
            scan.outputs.append(call)
