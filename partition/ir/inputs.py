"""How much of each input a device is given: the sites that it reads, its examples, or all."""

from collections.abc import Mapping
from functools import reduce

import numpy as np

from partition.ir.connectivity import Everything, Flat
from partition.ir.dataflow import Dataflow
from partition.ir.layouts import WHOLE, Cover, Layout
from partition.ir.placement import Placement, Split

_MOST_COVERED = 0.75  # a device that reads more of an input than this is given all of it


def input_layouts(
    flow: Dataflow, placements: Mapping[str, Placement], devices: int
) -> dict[str, Layout]:
    """Layers that only change single values of the inputs run on what is given. So the inputs that
    meet in such layers form a group, which has one layout."""
    groups = {node.name: {node.name} for node in flow.inputs}
    for name, place in placements.items():
        if place.split is Split.NONE and all(x.name in groups for x in place.node.operands):
            joined = {name}.union(*(groups[x.name] for x in place.node.operands))
            groups |= dict.fromkeys(joined, joined)
    layouts: dict[str, Layout] = {}
    for node in flow.inputs:
        if node.on:  # the host gives each row to its owner
            reading = (zip(x.node.operands, x.readers, strict=True) for x in placements.values())
            layouts[node.name] = Layout(next(y for own in reading for x, y in own if x is node))
        elif node.name not in layouts:
            group = groups[node.name]
            layout = _layout(flow, placements, group, devices) if devices > 1 else WHOLE
            layouts |= dict.fromkeys(group, layout)
    return layouts


def _layout(
    flow: Dataflow, placements: Mapping[str, Placement], group: set[str], devices: int
) -> Layout:
    readers = [
        (place, own, reads)
        for name, place in placements.items()
        for source, own, reads in zip(place.node.operands, place.readers, place.reads, strict=True)
        if source.name in group and name not in group
    ]
    splits = {place.split for place, _, _ in readers}
    if not group.isdisjoint(flow.output_names):
        return WHOLE
    if splits == {Split.BATCH}:
        return Layout(batch_parts=devices, batch_first=True)
    selective = [(own, reads) for _, own, reads in readers if not isinstance(reads, Everything)]
    flat = any(isinstance(placements[x].reads[0], Flat) for x in group if x in placements)
    if flat or len(selective) < len(readers) or splits & {Split.BATCH, Split.NONE}:
        return WHOLE
    most, held = _MOST_COVERED * next(x.sites for x in flow.inputs if x.name in group), []
    for device in range(devices):
        read = (reads.sources(work.sites(device)) for work, reads in dict.fromkeys(selective))
        held.append(reduce(np.union1d, read))
        if len(held[-1]) > most:
            return WHOLE
    return Layout(cover=Cover(held), batch_first=True)
