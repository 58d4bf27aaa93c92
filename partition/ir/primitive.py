"""What planning, the costs, the runtime and export ask of an operation.

A layer expands to primitives, which are the only arithmetic that those packages see. The package
`primitives` has them, each with all of its rules side by side. The defaults here are those of an
operation whose sites are computed by their owners.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from partition.ir.connectivity import Connectivity, Edges, Incoming, SameSite, Window
from partition.ir.hubs import units_of
from partition.ir.nodes import Node, Param, Repetition, Shape
from partition.ir.operations import Inner
from partition.ir.placement import Choice, Split, Work
from partition.kernels.protocol import Workspace

if TYPE_CHECKING:
    from partition.ir.arrays import RowData
    from partition.ir.layouts import Value
    from partition.ir.lowering import Lowering
    from partition.ir.operations import Compute, Target
    from partition.ir.parts import Parts
    from partition.ir.placement import Placement
    from partition.ir.tables import Tables
    from partition.runtime.execution.context import Context
    from partition.to_onnx.context import OnnxContext

# What the backward pass needs. The last two come with the inputs; "sums" are before activation.
Keeps = Literal["nothing", "result alone", "inputs", "result", "sums"]


class Primitive(Node):
    """A value that is computed from its `operands`, each of which it `reads` in some way."""

    keeps: Keeps = "inputs"
    pointwise = False  # whether it only moves or changes single rows, and so runs on any layout
    halo_apart = False  # whether it can read a halo that is not joined to the part
    adds = False  # whether it is a plain sum, so that all its operands get one gradient
    random = False  # whether it draws random numbers in training mode
    mixes = False  # whether each of its features is made of all the features that it reads
    packs = False  # whether it can run on the rows of a batch of different graphs
    compares = False  # whether it needs all connections of a target on one device
    in_chain: Literal["gather", "rows", "sum"] | None = None  # what it is, in a chain
    writes: Window | None = None  # the sites that each site of its operand adds to
    along: Edges | None = None  # the graph whose targets are its units of work
    data: RowData | None = None  # for each connection of that graph, or else for each site
    code: Any = None  # the traced function that runs and costs the whole model, if there is one
    follows: str | None = None  # the layer whose split and owners it must have
    # The loop that it enters or leaves, and how.
    border: Repetition | None = None
    crosses: Literal["state", "sequence", "fixed", "last", "all"] | None = None

    def __init__(
        self,
        shape: Shape,
        operands: Sequence[Node],
        reads: Sequence[Connectivity],
        params: Mapping[str, Param] | None = None,
    ) -> None:
        loop = next((x.loop for x in operands if x.loop), None)
        super().__init__("", shape, batched=any(x.batched for x in operands), loop=loop)
        self.operands, self.reads, self.params = tuple(operands), tuple(reads), dict(params or {})

    @property
    def source(self) -> Node:
        """Its first operand. One without any stands for itself."""
        return self.operands[0] if self.operands else self

    @property
    def connectivity(self) -> Connectivity:
        """The connections that its arithmetic and its weights follow."""
        return self.writes or next(iter(self.reads), SameSite())

    @property
    def edges(self) -> Edges | None:
        return self.connectivity if isinstance(self.connectivity, Edges) else self.along

    @property
    def leaves(self) -> bool:
        return self.crosses in ("last", "all")

    @property
    def tied_to(self) -> str | None:
        return next((x.tied_to for x in self.params.values() if x.tied_to), None)

    @property
    def weights(self) -> dict[str, Shape]:
        """The shapes that users see, of the weights that it holds itself."""
        leading = {"layer": (), "site": self.grid, "connection": self.connectivity.connections}
        return {k: (*leading[x.per], *x.shape) for k, x in self.params.items() if not x.tied_to}

    @property
    def running(self) -> tuple[str, ...]:
        return tuple(name for name, x in self.params.items() if x.running)

    @property
    def trains(self) -> bool:
        return len(self.params) > len(self.running)

    def reads_own_site(self, position: int) -> bool:
        """Of that operand, and nothing else of it."""
        own = self.writes or self.reads[position]
        alone = isinstance(own, SameSite | Window) and own.size == 1 and not self.along
        return alone and self.grid == self.operands[position].grid

    def repeats(self, position: int) -> bool:
        """Whether it needs a copy for each example, of an operand that is the same for all."""
        return self.batched

    @property
    def movable(self) -> bool:
        """Whether it works on a graph's connections, and those may lie on any device."""
        edges = self.along or self.index.edges
        looped = self.loop or self.border or self.index.steps > 1
        fixed = looped or self.on or self.source.on or self.compares or self.tied_to
        shared = all(x.per == "layer" for x in self.params.values())
        return bool(edges and len(edges.columns) and self.packs and shared and not fixed)

    def splits(self, whole: bool, tied: bool) -> tuple[Split, ...]:
        """Those that it can run in, given whether no operand lies in parts and whether another
        layer shares its weights. The first is that of pinned owners."""
        if self.pointwise and whole:
            return Split.OUTPUTS, Split.NONE
        return (Split.OUTPUTS,) if self.border else (Split.OUTPUTS, Split.BATCH)

    def following(self, choice: Choice) -> Choice:
        """Its own choice, if it does not lead its layer and the layer's is `choice`."""
        if choice.split is Split.CONNECTIONS:
            return choice
        kept = choice.split in (Split.BATCH, Split.NONE)
        return Choice(choice.split if kept else Split.OUTPUTS, choice.parts)

    def divide(self, choice: Choice, homes: Parts, above: Parts | None) -> Work:
        """`homes` are the owners of its own, and `above` those of its first operand's rows."""
        reads = [SameSite() if isinstance(x, Incoming) else x for x in self.reads]
        if choice.split is not Split.CONNECTIONS or not choice.work:
            return Work(homes if self.along else homes.rows(self.index), reads)
        if not self.along:
            return Work(choice.work, reads)
        units = units_of(self.along, choice.work)
        ends: dict[type, Any] = {Edges: units.reads, SameSite: units.own, Incoming: SameSite()}
        adds_to = None if self.index.edges else units.targets
        return Work(units.parts, [ends[type(x)] for x in self.reads], adds_to=adds_to)

    def inner(self, place: Placement, result: Value, lowering: Lowering) -> Inner:
        """The messages that it sends itself, besides those that bring its operands."""
        return lowering.sent_back(place, result) if place.adds_to else Inner()

    def tables(self, compute: Compute, target: Target, usual: Tables) -> Tables:
        """The recipes of its index tables, given the `usual` ones."""
        return usual

    @property
    def multiply_adds(self) -> float:
        """For one example. Other arithmetic counts one for each value that is read."""
        if self.along:
            return len(self.along.columns) * self.features
        size = getattr(self.connectivity, "size", 1)
        taps = (self.source if self.writes else self).sites * size
        return taps * self.features * (self.source.features if self.mixes else 1)

    def kept(self, place: Placement) -> Keeps:
        return self.keeps

    def workspace(self, compute: Compute, target: Target) -> Workspace:
        """What a kernel holds for it, besides its operands and its result."""
        return Workspace()

    def run(self, c: Context, *operands: Any) -> Any:
        """On one device. Operands are `[site, feature, batch]`, with their halo. The result lies in
        parts that are padded with zeros, or else is whole and batch-first."""
        raise NotImplementedError

    def end(self, tables: Tables) -> Any:
        """In a chain: the row that each connection gathers, or adds to."""
        return tables["graph"]["targets"]

    def finish(self, c: Context, *sums: Any) -> Any:
        """Its result, from the sums that a chain has made for its units of work."""
        raise NotImplementedError

    def export(self, c: OnnxContext, *operands: str) -> str:
        """In ONNX's operators, for inference. A value is `[example, site, feature]`."""
        raise NotImplementedError
