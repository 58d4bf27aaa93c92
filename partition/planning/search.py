"""Finds the splits with the least predicted time, by dynamic programming over the layers.

What a layer costs depends on its own split and on the layouts of its inputs. So of all the ways to
reach the same layouts of the values that are still to be read, only the quickest is kept.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from partition.ir.dataflow import Dataflow, LayerNode
from partition.ir.layouts import WHOLE, Value
from partition.ir.lowering import Lowering
from partition.ir.parts import Parts
from partition.ir.placement import Choice, Placement, parts_above, place_layer
from partition.planning.cost.seconds import Clock
from partition.planning.settings import Settings

_MOST_WAYS = 32  # that are kept at once. Only a model with many open branches has more

# Given a layer, the owners of its inputs, and whether any of those is split by batch.
Options = Callable[[LayerNode, Sequence[Parts | None], bool], Sequence[Choice]]


class _Made(NamedTuple):
    value: Value
    place: Placement | None = None
    choice: Choice | None = None

    @property
    def state(self) -> Any:
        return self.value.layout, self.place and self.place.choice.parts


class _Way(NamedTuple):
    seconds: float
    live: dict[str, _Made]
    trail: Any = None  # the last layer, its choice, and the trail before it


def quickest_splits(flow: Dataflow, settings: Settings, options: Options) -> dict[str, Choice]:
    lowering, clock = Lowering(flow, settings.devices, settings.dtype), Clock(*settings)
    reads = {
        node.name: [*node.inputs, *filter(None, [node.follows or node.tied_to])]
        for node in flow.layers
    }
    last_reader = {source: name for name, sources in reads.items() for source in sources}

    def steps(node: LayerNode, live: dict[str, _Made]) -> list[tuple[_Made, Any]]:
        """What each option makes, and a function that gives its seconds."""
        earlier = {name: place for name in reads[node.name] if (place := live[name].place)}
        sources, found = {name: live[name].value for name in node.inputs}, []
        by_batch = any(x.layout.by_batch for x in sources.values())
        for choice in options(node, parts_above(node.inputs, earlier), by_batch):
            places, values = place_layer(node, choice, earlier), dict(sources)
            operations = [op for own in lowering.lower(places, values).values() for op in own]
            made = _Made(values[node.name], places[node.name], places[node.lead.name].choice)
            found.append((made, cache(lambda own=operations: sum(clock.layer(own)))))
        return found

    ways = [_Way(0, {x.name: _Made(Value.of(x, WHOLE, False)) for x in flow.inputs})]
    for node in flow.layers:
        known: dict[Any, Any] = {}
        best: dict[Any, _Way] = {}
        for way in ways:
            if (given := tuple(way.live[name].state for name in reads[node.name])) not in known:
                known[given] = steps(node, way.live)
            for made, seconds in known[given]:
                live = way.live | {node.name: made}
                live = {k: x for k, x in live.items() if last_reader.get(k, node.name) != node.name}
                total = way.seconds + (seconds() if len(ways) * len(known[given]) > 1 else 0)
                state = tuple(x.state for x in live.values())
                if state not in best or total < best[state].seconds * (1 - 1e-9):
                    best[state] = _Way(total, live, (node.name, made.choice, way.trail))
        ways = sorted(best.values(), key=lambda way: way.seconds)[:_MOST_WAYS]
    choices, trail = dict[str, Choice](), ways[0].trail
    while trail:
        name, choices[name], trail = trail
    return choices
