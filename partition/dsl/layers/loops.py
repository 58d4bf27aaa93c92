"""The layers by which values enter and leave a `Scan`. Its cell's layers lie between them."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

from partition.dsl.arguments import Sizes
from partition.dsl.calls import Layer
from partition.errors import UsageError, whole_number
from partition.ir.nodes import Node, Repetition, Shape
from partition.ir.primitive import Primitive
from partition.primitives import EnterLoop, GatherFlat, LeaveLoop, Rows

MOST_STEPS = 10_000_000
Steps = Annotated[int, partial(whole_number, most=MOST_STEPS)]


@dataclass(frozen=True)
class ScanEnd(Layer):
    scan: str
    key: str  # the name of the cell's input or output
    shape: Sizes  # of that
    steps: Steps

    _role: ClassVar[str]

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

    def _expand(self, x: Node) -> Primitive:
        shape = self._sequence if x.shape == (self.steps, *self._step) else x.shape
        return GatherFlat(shape, x)


@dataclass(frozen=True)
class ScanInput(ScanEnd):
    state: bool
    anew: bool  # whether what follows from it differs between steps, even if it does not

    _role = "input."
    _takes: ClassVar = 0, 1, "one value"

    def _expand(self, *sources: Node) -> Primitive:
        shape, loop = self._step, Repetition(self.scan, self.steps)
        for x in sources:
            if x.shape == self._sequence and not self.state:
                return EnterLoop(loop, "sequence", shape, x)
            if x.shape != shape:
                other = "" if self.state else f", or {(self.steps, *shape)} for one at each step"
                raise UsageError(
                    f"{self.key}= has shape {x.shape}; give the shape of the cell's input, "
                    f"{shape}{other}"
                )
            if not self.state and not (x.batched and self.anew):
                return Rows(lambda x: x, x, finite=True)  # what follows from it is computed once
        return EnterLoop(loop, "state" if self.state else "fixed", shape, *sources)


@dataclass(frozen=True)
class ScanOutput(ScanEnd):
    state: bool
    stacked: bool

    _role = ""

    def _expand(self, x: Node) -> Primitive:
        shape = self._sequence if self.stacked else x.shape
        state = f"{self.scan}.{ScanInput._role}{self.key}" if self.state else None
        return LeaveLoop(Repetition(self.scan, self.steps), shape, x, self.stacked, state)
