"""A model's values and weights, as shapes."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from partition.ir.arrays import Data
from partition.ir.connectivity import IndexSet, On

Shape = tuple[int, ...]

USUAL_IDS = 64  # that a plan expects in one example of a sparse input


class Repetition(NamedTuple):
    """A loop's name, and how often it runs."""

    name: str
    steps: int


@dataclass(frozen=True)
class Param:
    """A weight: an array of `shape` for each "site", for each "connection", or for the "layer"."""

    shape: Shape
    per: str = "site"
    init: float | Callable[..., Any] | Data | None = None  # by default normal, over the fan-in
    _: KW_ONLY
    is_kernel: bool = False  # whether it is a product's, which can be held in a narrow type
    running: bool = False  # whether it is a running statistic, which is not trained
    tied_to: str | None = None  # the layer that holds it, if that is another
    bounds: tuple[float, float] | None = None


@dataclass(eq=False)
class Node:
    """A named value of a built model: a grid of sites, each with a vector of features.

    A plain vector, such as a dense layer's output, counts as a line of sites with one feature each.
    A `sparse` input counts as one site, with a feature for each id that an example usually has.
    """

    name: str
    shape: Shape
    _: KW_ONLY
    index: IndexSet = field(default_factory=IndexSet)
    batched: bool = True  # False for a value that is the same for all examples
    loop: Repetition | None = None  # at each of whose steps it is computed
    sparse: bool = False
    on: On | None = (
        None  # if each example has a graph of its own. The shape is then a typical one's
    )
    inside: str | None = None  # the layer within which it is an intermediate value
    flattened: Shape | None = None  # the grid whose sites a layer on a graph has put in a line

    fuses = False  # whether the compiler can compute it within its readers, and never store it

    @property
    def scope(self) -> str:
        """The input or the layer that it belongs to."""
        return self.inside or self.name

    @property
    def times(self) -> int:
        return self.loop.steps if self.loop else 1

    @property
    def home_grid(self) -> Shape:
        """Of the sites that have owners."""
        if self.index.edges:
            return self.index.edges.grid
        return self.grid[1:] if self.index.steps > 1 else self.grid

    @property
    def homes(self) -> int:
        return math.prod(self.home_grid)

    @property
    def is_vector(self) -> bool:
        return len(self.shape) == 1

    @property
    def grid(self) -> Shape:
        return (1,) if self.sparse else self.shape[:-1] or self.shape

    @property
    def sites(self) -> int:
        return math.prod(self.grid)

    @property
    def features(self) -> int:
        if self.sparse:
            return min(USUAL_IDS, *self.shape)
        return 1 if self.is_vector else self.shape[-1]
