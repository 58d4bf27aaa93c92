"""What a `Plan` holds: a choice for every layer, the step that follows, and its costs."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from partition.dsl.connectivity import MOST_SITES
from partition.dsl.graph import Model, graph_of
from partition.dsl.nodes import LayerNode
from partition.errors import check_name, whole_number
from partition.hardware.presets import Hardware, as_hardware
from partition.ir.layouts import DTYPE_BYTES
from partition.ir.lowering import lower
from partition.ir.parts import Parts
from partition.ir.placement import Choice, Placement, parts_above
from partition.ir.steps import Step
from partition.planning.cost.totals import Costs
from partition.planning.recomputing import fitted

MOST_DEVICES = 65_536
MOST_SITES_IN_ALL = 1_000_000_000

# Given a layer, and the parts of each of its inputs (None if it does not lie in parts).
Decide = Callable[[LayerNode, Sequence[Parts | None]], Choice]


class Settings(NamedTuple):
    devices: int
    batch_size: int
    hardware: Hardware
    dtype: str

    @classmethod
    def checked(
        cls, model: Model, devices: Any, batch_size: Any, hardware: Any, dtype: Any
    ) -> "Settings":
        """The model's sizes are checked too, before anything is allocated for it."""
        nodes = graph_of(model).nodes.values()
        for node in nodes:
            whole_number(f"the number of sites in {node.name!r}", node.sites, most=MOST_SITES)
        sites = sum(node.homes for node in nodes)
        whole_number("the number of sites in all layers", sites, most=MOST_SITES_IN_ALL)
        check_name("dtype", dtype, DTYPE_BYTES)
        devices = whole_number("devices", devices, most=MOST_DEVICES)
        return cls(devices, whole_number("batch_size", batch_size), as_hardware(hardware), dtype)

    def written(self) -> dict[str, Any]:
        return self._asdict() | {"hardware": str(self.hardware)}


class Partitioning:
    def __init__(self, model: Model, settings: Settings, decide: Decide) -> None:
        self.model, self.graph, self.settings = model, graph_of(model), settings
        self.devices, self.batch_size, self.hardware, self.dtype = settings
        self.placements: dict[str, Placement] = {}
        known: dict[bytes, Parts] = {}  # equal owners are one object, whose halos are found once
        for node in self.graph.layers:
            choice, sources = (
                decide(node, parts_above(node, self.placements)),
                self.graph.sources(node),
            )
            choice = choice._replace(parts=known.setdefault(choice.parts.digest, choice.parts))
            self.placements[node.name] = Placement(node, choice, sources, self.placements)
        self.plain_step = lower(self.graph, self.placements, self.devices, self.dtype)

    @cached_property
    def step(self) -> Step:
        """With some layers recomputed, if only that makes it fit."""

        def excess(step: Step) -> int:
            costs = Costs(self.graph, step, *self.settings)
            return sum(costs.memory) - costs.capacity()

        return fitted(self.plain_step, self.batch_size, self.hardware, excess)

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.graph, self.step, *self.settings)

    def summary(self) -> dict[str, Any]:
        return self.settings.written() | self.costs.summary()

    @cached_property
    def _digest(self) -> bytes:
        digest = hashlib.sha256(json.dumps(self.settings.written()).encode())
        for place in self.placements.values():
            split, parts, work, scatter = place.choice
            digest.update(f"{split} {scatter}".encode())
            for each in (parts, work or place.work):
                digest.update(each.digest)
        return digest.digest()

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Partitioning) and self._digest == other._digest
        return same and self.model == other.model  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self._digest)
