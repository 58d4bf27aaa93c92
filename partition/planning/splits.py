"""The ways to divide a layer's work that are worth comparing."""

import math
from collections.abc import Sequence

import numpy as np

from partition.hardware.chips import CHIPS, padded
from partition.hardware.presets import platform_of
from partition.ir.connectivity import Edges, Everything
from partition.ir.dataflow import Dataflow, LayerNode
from partition.ir.feature_groups import most_groups, spread
from partition.ir.hubs import divide_hubs
from partition.ir.nodes import Node
from partition.ir.parts import Parts, cut_line
from partition.ir.placement import Choice, Split, possible_splits
from partition.planning.settings import Settings

# An imbalance is put up with if it is at most _FAIR, or if it adds less than _SLIGHT to the model's
# arithmetic. Features are split finely enough to bring it down to _EVEN.
_FAIR, _SLIGHT, _EVEN = 1.1, 0.005, 1.05


class Splitter:
    """Offers an unbalanced split only if there is no balanced one, since all parts are padded
    to the size of the largest."""

    def __init__(self, flow: Dataflow, settings: Settings) -> None:
        devices, batch, hardware, _ = settings
        self._flow, self._devices = flow, devices
        # A TPU pads each device's examples to its tiles.
        tile = CHIPS[platform_of(hardware)].tile[1]
        room = padded(math.ceil(batch / devices), tile) * devices
        self._batch_divides = devices > 1 and room < 2 * padded(batch, tile)
        work = {node.name: node.multiply_adds for node in flow.layers}
        total = max(sum(work.values()), 1)
        self._shares = {name: each / total for name, each in work.items()}

    def options(
        self, node: LayerNode, above: Sequence[Parts | None], parts: Parts, by_batch: bool
    ) -> list[Choice]:
        """Given the owners of the layer's inputs and sites, and whether an input is `by_batch`."""
        splits = possible_splits(self._flow, node, not any(above))
        if Split.NONE in splits:
            return [Choice(Split.NONE, parts)]
        if node.follows:  # its placement takes the choice of that layer
            return [Choice(splits[0], parts)]
        if node.lead.source.sparse:
            scatters = (False, True) if self._devices > 1 else (False,)
            return [Choice(Split.INPUTS, parts, scatter=scatter) for scatter in scatters]
        if Split.INPUTS in splits and isinstance(node.connectivity, Everything):
            return self._dense(node, above[0], parts)
        choice = Choice(splits[0], parts)
        if Split.FEATURES in splits and (units := self._units(node, node, parts)):
            choice = Choice(Split.FEATURES, parts, units)
        edges = node.connectivity
        if Split.CONNECTIONS in splits and isinstance(edges, Edges) and not node.lead.along:
            uneven = _imbalance(choice.work or parts, edges.degrees)
            divided = divide_hubs(edges, parts, above[0]) if self._matters(node, uneven) else None
            if divided and divided.imbalance < uneven / _EVEN:
                choice = Choice(Split.CONNECTIONS, parts, divided)
        batch = self._batch_divides and (by_batch or not node.pointwise)
        return [choice, *[Choice(Split.BATCH, parts)] * (batch and Split.BATCH in splits)]

    def _dense(self, node: LayerNode, above: Parts | None, parts: Parts) -> list[Choice]:
        if self._devices == 1:
            return [Choice(Split.INPUTS if above else Split.OUTPUTS, parts)]
        (source,) = self._flow.sources(node)
        inputs = above or Parts(cut_line(source.sites, self._devices), self._devices)
        units = self._units(node, source, inputs)
        summed = Choice(Split.INPUTS, parts, units or (None if above else inputs))
        options = [
            (summed, units or inputs),
            (Choice(Split.OUTPUTS, parts), parts),
            (summed._replace(scatter=True), units or inputs),
        ]
        uneven = [work.imbalance * self._matters(node, work.imbalance) for _, work in options]
        return [option[0] for option, x in zip(options, uneven, strict=True) if x == min(uneven)]

    def _matters(self, node: LayerNode, imbalance: float) -> bool:
        return imbalance > _FAIR and self._shares[node.name] * (imbalance - 1) >= _SLIGHT

    def _units(self, node: LayerNode, value: Node, parts: Parts) -> Parts | None:
        """Owners for groups of `value`'s features, if its sites are too few to balance `node`."""
        if value.sites * (_FAIR - 1) >= self._devices:
            return None
        flow = node.connectivity
        work = flow.degrees if isinstance(flow, Edges) else np.ones(value.sites, np.int64)
        best, least = None, _imbalance(parts, work)
        if not self._matters(node, least):
            return None
        # More groups than this could not make the parts more even.
        useful = 1000 * self._devices // value.sites
        for groups in range(2, min(most_groups(flow, value.features), useful) + 1):
            if value.features % groups == 0 and least > _EVEN:
                units = spread(parts, work, groups)
                if (found := _imbalance(units, work)) < least / 1.01:
                    best, least = units, found
        return best


def _imbalance(units: Parts, work: np.ndarray) -> float:
    """Given the work of each site."""
    loads = np.bincount(units.owners, np.resize(work, len(units.owners)))
    return float(loads.max() * len(units.counts) / loads.sum()) if loads.any() else 1
