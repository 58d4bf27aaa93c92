"""The layers by which values enter and leave a `Scan`. Its cell's layers lie between them."""

from dataclasses import dataclass
from typing import ClassVar

from partition.dsl import arguments
from partition.dsl.arguments import Sizes
from partition.dsl.connectivity import Flat, IndexSet, SameSite
from partition.dsl.nodes import Layer, Loop, Node, Shape, Wiring
from partition.errors import UsageError, whole_number


@dataclass(frozen=True)
class ScanEnd(Layer):
    scan: str
    key: str  # the name of the cell's input or output
    shape: Sizes  # of that
    steps: int

    _role: ClassVar[str]

    def __post_init__(self) -> None:
        self._check(shape=arguments.sizes, steps=whole_number)

    @property
    def _default_name(self) -> str:
        return f"{self.scan}.{self._role}{self.key}"

    @property
    def _step(self) -> Shape:
        return Node("", (self.shape,) if isinstance(self.shape, int) else tuple(self.shape)).shape

    @property
    def _sequence(self) -> Shape:
        """A vector's values are its sites, so they get an axis of features."""
        return self.steps, *self._step, *[1] * (len(self._step) == 1)


@dataclass(frozen=True)
class ScanVectors(ScanEnd):
    """Gives a sequence of vectors that axis, and leaves any other value as it is."""

    _role = "vectors."

    def _wire(self, x: Node) -> Wiring:
        shape = self._sequence if x.shape == (self.steps, *self._step) else x.shape
        return Wiring(shape, (Flat(0, x.sites * x.features, x.features, Node("", shape).features),))


@dataclass(frozen=True)
class ScanInput(ScanEnd):
    state: bool
    anew: bool  # whether what follows from it differs between steps, even if it does not

    _role = "input."
    _takes: ClassVar = 0, 1, "one value"

    def _wire(self, *sources: Node) -> Wiring:
        shape, loop, reads = self._step, Loop(self.scan, self.steps), (SameSite(),) * len(sources)
        for x in sources:
            if x.shape == self._sequence and not self.state:
                return Wiring(shape, reads, loop=loop, crosses="sequence")
            if x.shape != shape:
                other = "" if self.state else f", or {(self.steps, *shape)} for one at each step"
                raise UsageError(
                    f"{self.key}= has shape {x.shape}; give the shape of the cell's input, "
                    f"{shape}{other}"
                )
            if not self.state and not (
                x.batched and self.anew
            ):  # what follows from it is computed once
                return Wiring(shape, reads)
        return Wiring(shape, reads, loop=loop, crosses="state" if self.state else "fixed")


@dataclass(frozen=True)
class ScanOutput(ScanEnd):
    state: bool
    stacked: bool

    _role = ""

    def _wire(self, x: Node) -> Wiring:
        return Wiring(
            self._sequence if self.stacked else x.shape,
            (SameSite(),),
            index=IndexSet(steps=self.steps if self.stacked else 1),
            loop=Loop(self.scan, self.steps),
            crosses="all" if self.stacked else "last",
            follows=f"{self.scan}.{ScanInput._role}{self.key}" if self.state else None,
        )
