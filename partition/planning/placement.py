"""How one layer is spread over the devices, and how its input reaches it."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import numpy as np

from partition.dsl.connectivity import Everything, SameSite
from partition.dsl.graph import LayerNode, Node
from partition.planning.messages import Round, find_messages, schedule
from partition.planning.parts import Parts


class Split(StrEnum):
    OUTPUTS = "outputs"  # each site is computed by its owner, and stays there
    INPUTS = "inputs"  # partial sums are computed where the input lies, and summed on every device
    NONE = "none"  # every device computes what it needs, from an input that all of them have


class Route(StrEnum):
    """How a layer's input reaches the devices that compute it."""

    WHOLE = "whole"  # every device has all of it already, and uses all of it
    TAKE = "take"  # every device has all of it already, and takes its sites with their halo
    STAY = "stay"  # it lies in parts, and each is used where it is
    HALO = "halo"  # it lies in parts, and halos are exchanged
    GATHER = "gather"  # it lies in parts, and every device needs them all


@dataclass(frozen=True, eq=False)
class Placement:
    node: LayerNode
    split: Split
    parts: Parts
    source: Node
    source_parts: Parts | None  # None where every device has the whole input

    def __post_init__(self) -> None:
        _ = self.buffer_size  # finds the halos now, so that tracing does no work for each site

    @property
    def devices(self) -> int:
        return len(self.parts.counts)

    @property
    def result_parts(self) -> Parts | None:
        return self.parts if self.split is Split.OUTPUTS else None

    @property
    def work(self) -> Parts:
        """The parts by which the arithmetic and the kernel are divided."""
        if self.split is Split.INPUTS:
            assert self.source_parts is not None
            return self.source_parts
        return self.parts

    @cached_property
    def route(self) -> Route:
        connectivity = self.node.connectivity
        dense = isinstance(connectivity, Everything)
        if self.source_parts is None:
            return Route.WHOLE if dense or self.split is Split.NONE else Route.TAKE
        if dense:
            return Route.STAY if self.split is Split.INPUTS else Route.GATHER
        aligned = np.array_equal(self.parts.owners, self.source_parts.owners)
        return Route.STAY if aligned and isinstance(connectivity, SameSite) else Route.HALO

    @cached_property
    def rounds(self) -> tuple[Round, ...]:
        if self.route is not Route.HALO or self.devices == 1:
            return ()
        assert self.source_parts is not None and not isinstance(self.node.connectivity, Everything)
        return schedule(find_messages(self.node.connectivity, self.source_parts, self.parts))

    def taken(self, device: int) -> np.ndarray:
        """The sites that a device takes of a whole input. A lone device takes it as it is."""
        assert not isinstance(self.node.connectivity, Everything)
        if self.devices == 1:
            return np.arange(self.source.sites)
        return self.node.connectivity.sources(self.parts.sites(device))

    @cached_property
    def buffer_size(self) -> int:
        """The input sites that a device holds for this layer, with padding."""
        if self.route is Route.TAKE:
            return max(1, *(len(self.taken(device)) for device in range(self.devices)))
        if self.source_parts is None or self.route is Route.GATHER:
            return self.source.sites
        return self.source_parts.size + sum(round.size for round in self.rounds)
