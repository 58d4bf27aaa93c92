"""Chooses each layer's owners and split. Any choice is correct; these are meant to be fast."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from partition.dsl.models import Model
from partition.ir.connectivity import Changing, Flat
from partition.ir.dataflow import LayerNode
from partition.ir.parts import Parts, cut_line, cut_work
from partition.ir.placement import Choice, Split, possible_splits
from partition.planning.cut.hosts import number_devices
from partition.planning.cut.owners import Owners
from partition.planning.cut.spaces import at_home
from partition.planning.plans import Plan
from partition.planning.search import quickest_splits
from partition.planning.settings import Settings
from partition.planning.splits import Splitter


def partition(
    model: Model,
    settings: Settings,
    pinned: Mapping[str, Parts] | None = None,
    earlier: Mapping[str, Parts] | None = None,
) -> Plan:
    """`earlier` has the owners of another plan, so that its graphs need not be cut again."""
    flow, devices, pinned = model.dataflow, settings.devices, pinned or {}
    typical = {graph: _typical_parts(graph, devices) for graph in flow.graphs.values()}
    pinned = {**pinned, **{x.name: typical[x.on.graph] for x in flow.layers if x.on}}
    owners = Owners(flow, devices, pinned, earlier or {})
    splitter, layers = Splitter(flow, settings), {node.name: node for node in flow.layers}

    @cache
    def own_parts(name: str, *above: Parts | None) -> Parts:
        node, lying = layers[name], dict(zip(layers[name].inputs, above, strict=True))
        alike = [
            (not x.batched, parts.homes)
            for x in at_home(node)
            if (parts := lying[x.name]) and not node.lead.along
        ]
        if alike:  # a constant goes where it is read
            return min(alike, key=lambda each: each[0])[1]
        flat = isinstance(node.connectivity, Flat)
        if (flat or (node.pointwise and node.index.plain and all(above))) and not owners.is_cut(
            node
        ):
            pieces = [  # each value stays where it is
                np.repeat(parts.owners if parts else cut_line(x.sites, devices), x.features)
                for x, parts in zip(flow.sources(node), above, strict=True)
            ]
            return Parts(np.concatenate(pieces if flat else pieces[:1])[:: node.features], devices)
        return owners.of(node)

    def options(node: LayerNode, above: Sequence[Parts | None], by_batch: bool) -> list[Choice]:
        if (on := node.lead.source.on) and not node.on:  # each device sums up its own rows
            rows = typical[on.graph].rows(node.lead.source.index)
            return [Choice(Split.INPUTS, Parts(cut_line(node.sites, devices), devices), rows)]
        if node.name in pinned:
            return [Choice(possible_splits(flow, node, not any(above))[0], pinned[node.name])]
        if work := owners.of_connections(node):
            return [
                x._replace(split=Split.CONNECTIONS, work=work) if x.split is Split.OUTPUTS else x
                for x in splitter.options(node, above, owners.of(node), by_batch)
            ]
        return splitter.options(node, above, own_parts(node.name, *above), by_batch)

    choices = quickest_splits(flow, settings, options)
    found = Plan(model, settings, lambda node, _: choices[node.name])
    followed = any(len(parts.counts) == devices for parts in (earlier or {}).values())
    if pinned or owners.has_slabs or (followed and flow.edges):  # their numbers are settled
        return found
    numbers = number_devices(found.plain_step, devices, settings.hardware.devices_per_host)
    if numbers is None:
        return found

    @cache
    def renumbered(parts: Parts) -> Parts:
        return Parts(numbers[parts.owners], devices)

    def on_hosts(node: LayerNode, _: Sequence[Parts | None]) -> Choice:
        choice = choices[node.name]
        work = choice.work and renumbered(choice.work)
        return choice._replace(parts=renumbered(choice.parts), work=work)

    return Plan(model, settings, on_hosts)


def _typical_parts(graph: Changing, devices: int) -> Parts:
    """As a batch of that one graph is cut."""
    from partition.planning.cut.batches import line_of  # imports SciPy and Mt-KaHyPar

    order, owners = line_of(graph.degrees, graph.columns, devices).order, np.empty(graph.inputs)
    owners[order] = cut_work(graph.degrees[order] + round(graph.size) + 1, devices)
    return Parts(owners, devices)


def owners_in(plan: Plan) -> dict[str, Parts]:
    return {name: choice.parts for name, choice in plan.choices.items()}


def estimate(like: Plan, devices: int) -> Plan:
    """A quick plan for other devices: a large graph is not cut again, but follows `like`."""
    return partition(like.model, like.settings._replace(devices=devices), None, owners_in(like))
