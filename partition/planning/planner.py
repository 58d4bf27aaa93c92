"""Chooses each layer's split and owners. Any choice is correct; these are meant to be fast."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from partition.dsl.connectivity import Everything, SameSite, Window
from partition.dsl.graph import Graph, LayerNode, Model, Node
from partition.errors import UsageError, check_name
from partition.planning.cuts import Cuts, choose_cuts, cut_grid, cut_line
from partition.planning.parts import Parts
from partition.planning.placement import Split
from partition.planning.plans import Plan, check_owners

# Reading a halo from an input that is on the device already, relative to receiving it.
_COPY_COST = 0.01


def plan(
    model: Model,
    devices: int,
    batch_size: int,
    *,
    hardware: str | None = None,
    dtype: str = "float32",
    owners: Mapping[str, Any] | None = None,
) -> Plan:
    """Splits `model` across `devices`. It needs no devices, and allocates no weights.

    `owners` pins layers: it maps a name to an integer array of the layer's grid shape.

    >>> from partition import Local, sequential
    >>> plan(sequential((5, 1), Local(1, 3, name="a")), 2, 32).owners("a").ravel().tolist()
    [0, 0, 0, 1, 1]
    """
    if not isinstance(model, Model):
        raise UsageError(f"model is {model!r}; build one with pt.sequential or pt.Model")
    if not isinstance(owners, Mapping | None):
        raise UsageError(f"owners is a {type(owners).__name__}; give a dict by layer name")
    graph, pinned = model._graph, owners or {}
    for name in pinned:
        check_name("owners", name, [node.name for node in graph.layers])

    @cache
    def cuts(rank: int) -> Cuts:
        return choose_cuts(_windows(graph, rank), devices)

    def decide(node: LayerNode, source: Node, parts: Parts | None) -> tuple[Split, np.ndarray]:
        if node.name in pinned:
            return Split.OUTPUTS, check_owners("owners", node, pinned[node.name], devices)
        match node.connectivity:
            case Window():
                return Split.OUTPUTS, cut_grid(node.grid, cuts(len(node.grid)))
            case SameSite() if parts is not None:
                return Split.OUTPUTS, parts.owners
            case SameSite():
                return Split.NONE, cut_line(node.sites, devices)
            case Everything():
                # Either the input or the sums cross the links, and the shorter one should.
                sums = parts is not None and source.sites >= devices
                sums = sums and (devices == 1 or node.sites <= math.prod(source.shape))
                return Split.INPUTS if sums else Split.OUTPUTS, cut_line(node.sites, devices)

    return Plan(model, devices, batch_size, "cpu" if hardware is None else hardware, dtype, decide)


def _windows(graph: Graph, rank: int) -> list[tuple[Window, float]]:
    """The model's windows of one rank, with what it costs to bring one site to each."""
    whole = {node.name for node in graph.inputs}
    windows = []
    for node in graph.layers:
        source = graph.source(node)
        if isinstance(node.connectivity, SameSite) and source.name in whole:
            whole.add(node.name)
        if isinstance(node.connectivity, Window) and len(node.grid) == rank:
            cost = source.features * (_COPY_COST if source.name in whole else 1.0)
            windows.append((node.connectivity, cost))
    return windows


def choose_plan(given: Model | Plan, devices: int | None, batch_size: int | None) -> Plan:
    """A model is planned, by default for one device and batches of 128. A plan stays as it is."""
    if not isinstance(given, Plan):
        return plan(
            given, 1 if devices is None else devices, 128 if batch_size is None else batch_size
        )
    for name, wanted in (("devices", devices), ("batch_size", batch_size)):
        if wanted not in (None, getattr(given, name)):
            raise UsageError(
                f"{name} is {wanted}, but the plan was made for {getattr(given, name)}; leave "
                f"{name} out, or plan the model again"
            )
    return given
