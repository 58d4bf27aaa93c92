"""Owners that come from outside: pinned by the user, or as a saved plan holds them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from partition.errors import UsageError
from partition.ir.connectivity import MOST_SITES, Everything
from partition.ir.dataflow import Dataflow, LayerNode
from partition.ir.feature_groups import most_groups
from partition.ir.nodes import Node
from partition.ir.parts import Parts, cut_line
from partition.ir.placement import Choice, Split, possible_splits


def check_owners(place: str, node: Node, owners: Any, devices: int) -> np.ndarray:
    """A layer's owners, given from outside."""
    place = f"{place}[{node.name!r}]"
    try:
        owners = np.asarray(owners)
    except ValueError:
        raise UsageError(
            f"{place} has rows of unequal lengths; give the shape {node.grid}"
        ) from None
    if owners.dtype.kind not in "iu":
        raise UsageError(f"{place} has the type {owners.dtype}; give device numbers as integers")
    if owners.shape not in (node.grid, ()):
        raise UsageError(
            f"{place} has shape {owners.shape}, but the layer's grid is {node.grid}; give one "
            "device for each site of its output"
        )
    if len(wrong := owners[(owners < 0) | (owners >= devices)]):
        raise UsageError(f"{place} names device {wrong[0]}; use devices 0 to {devices - 1}")
    return np.broadcast_to(owners, node.grid)


def pinned_parts(node: Node, given: Any, devices: int) -> Parts:
    """The owners of the homes of a layer's rows, from those of the rows."""
    rows = check_owners("owners", node, given, devices).ravel()
    if node.index.plain:
        return Parts(rows, devices)
    homes, owners = node.index.of_rows(np.arange(node.homes)), cut_line(node.homes, devices)
    owners[homes] = rows
    if len(wrong := np.flatnonzero(owners[homes] != rows)):
        rule = (
            "pinned connections lie with their target"
            if node.index.edges
            else "time is never split"
        )
        raise UsageError(
            f"owners[{node.name!r}] puts rows of site {homes[wrong[0]]} on the devices "
            f"{rows[wrong[0]]} and {owners[homes[wrong[0]]]}, but {rule}; give them one device"
        )
    return Parts(owners, devices)


def encode(choice: Choice, like: str | None = None) -> dict[str, Any]:
    """`like` names an earlier layer with the same owners."""

    def runs(parts: Parts) -> dict[str, list[int]]:
        starts = np.flatnonzero(np.diff(parts.owners, prepend=-1))
        lengths = np.diff(starts, append=len(parts.owners))
        return {"owners": parts.owners[starts].tolist(), "lengths": lengths.tolist()}

    work = {"work": runs(choice.work)} if choice.work else {}
    scatter = {"scatter": True} if choice.scatter else {}
    return {
        "split": choice.split.value,
        **({"like": like} if like else runs(choice.parts)),
        **work,
        **scatter,
    }


def decode(
    entry: Any,
    flow: Dataflow,
    node: LayerNode,
    whole: bool,
    devices: int,
    earlier: Mapping[str, Choice],
) -> Choice:
    def check(right: object) -> None:
        if not right:
            raise ValueError(f"the split or the owners do not fit layer {node.name!r}")

    def parts(runs: Any, sites: int, features: int) -> Parts:
        count = sum(runs["lengths"])
        groups, extra = divmod(count, sites)
        check(groups > 0 and not extra and features % groups == 0 and count <= MOST_SITES)
        check(min(runs["lengths"]) > 0)
        owners = np.repeat(runs["owners"], runs["lengths"])
        return Parts(check_owners("owners", Node(node.name, (count,)), owners, devices), devices)

    split, work = Split(entry["split"]), None
    summed = split is Split.INPUTS and isinstance(node.connectivity, Everything)
    check(split in possible_splits(flow, node, whole))
    check(devices > 1 or split is not Split.BATCH)
    if scatter := "scatter" in entry:
        check(summed and devices > 1)
    if split is Split.CONNECTIONS:
        edges = node.edges or node.index.edges
        work = parts(entry["work"], len(edges.columns) if edges else 0, 1)
    elif split is Split.FEATURES or "work" in entry:
        check(split is Split.FEATURES or summed or node.lead.source.on)
        divided = node if split is Split.FEATURES else flow.sources(node)[0]
        work = parts(entry["work"], divided.sites, divided.features)
        check(len(work.owners) // divided.sites <= most_groups(node.connectivity, divided.features))
    own = earlier[entry["like"]].parts if "like" in entry else parts(entry, node.homes, 1)
    check(len(own.owners) == node.homes)
    return Choice(split, own, work, scatter)
