"""Chooses each layer's owners and split. Any choice is correct; these are meant to be fast."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from partition.dsl.connectivity import Flat
from partition.dsl.graph import Model, graph_of
from partition.dsl.nodes import LayerNode
from partition.ir.parts import Parts, cut_line
from partition.ir.placement import Choice, possible_splits
from partition.planning.cut.hosts import number_devices
from partition.planning.cut.owners import Owners
from partition.planning.cut.spaces import shares_homes
from partition.planning.partitioning import Partitioning, Settings
from partition.planning.search import quickest_splits
from partition.planning.splits import Splitter


def partition(
    model: Model,
    settings: Settings,
    pinned: Mapping[str, Parts] | None = None,
    earlier: Mapping[str, Parts] | None = None,
) -> Partitioning:
    """`earlier` has the owners of another plan, so that its graphs need not be cut again."""
    graph, devices, pinned = graph_of(model), settings.devices, pinned or {}
    owners = Owners(graph, devices, pinned, earlier or {})
    splitter = Splitter(graph, settings)

    @cache
    def own_parts(name: str, *above: Parts | None) -> Parts:
        node = graph.nodes[name]
        assert isinstance(node, LayerNode)
        sources = graph.sources(node)
        alike = [
            (not x.batched, parts.homes)
            for i, (x, parts) in enumerate(zip(sources, above, strict=True))
            if parts and shares_homes(node, i, x) and not node.wiring.graph
        ]
        if alike:  # a constant goes where it is read
            return min(alike, key=lambda each: each[0])[1]
        if isinstance(node.connectivity, Flat) and not owners.is_cut(node):
            pieces = [  # each value stays where it is
                np.repeat(parts.owners if parts else cut_line(x.sites, devices), x.features)
                for x, parts in zip(sources, above, strict=True)
            ]
            return Parts(np.concatenate(pieces)[:: node.features], devices)
        return owners.of(node)

    def options(node: LayerNode, above: Sequence[Parts | None], by_batch: bool) -> list[Choice]:
        if node.name in pinned:
            return [Choice(possible_splits(graph, node, not any(above))[0], pinned[node.name])]
        return splitter.options(node, above, own_parts(node.name, *above), by_batch)

    choices = quickest_splits(graph, settings, options)
    found = Partitioning(model, settings, lambda node, _: choices[node.name])
    followed = any(len(parts.counts) == devices for parts in (earlier or {}).values())
    if pinned or (followed and graph.edges):  # their numbers are settled
        return found
    if (
        numbers := number_devices(found.plain_step, devices, settings.hardware.devices_per_host)
    ) is None:
        return found

    @cache
    def renumbered(parts: Parts) -> Parts:
        return Parts(numbers[parts.owners], devices)

    def on_hosts(node: LayerNode, _: Sequence[Parts | None]) -> Choice:
        choice = choices[node.name]
        work = choice.work and renumbered(choice.work)
        return choice._replace(parts=renumbered(choice.parts), work=work)

    return Partitioning(model, settings, on_hosts)


def owners_in(plan: Partitioning) -> dict[str, Parts]:
    return {name: place.choice.parts for name, place in plan.placements.items()}


def estimate(like: Partitioning, devices: int) -> Partitioning:
    """A quick plan for other devices: a large graph is not cut again, but follows `like`."""
    return partition(like.model, like.settings._replace(devices=devices), None, owners_in(like))
