"""What a layer is: a description that can be called on values, and a node of a built model."""

import copy
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

from partition.dsl import arguments
from partition.dsl.arrays import Data
from partition.dsl.connectivity import Connectivity, Edges, Flat, IndexSet, SameSite, Window
from partition.dsl.weights import Weight
from partition.errors import UsageError, whole_number

Shape = tuple[int, ...]

USUAL_IDS = 64  # that a plan expects in one example of a sparse input
MOST_IDS = 2_000_000_000


class Loop(NamedTuple):
    name: str
    steps: int


@dataclass(frozen=True)
class Wiring:
    """What a layer makes of its inputs' shapes. It is all that planning knows of the layer."""

    shape: Shape
    reads: tuple[Connectivity, ...]  # of each input
    weights: Mapping[str, Weight] = field(default_factory=dict)
    # The weights that are running statistics of batches, and are not trained.
    running: tuple[str, ...] = ()
    # Two sums over all sites, for each example or for each feature.
    moments: Literal["example", "feature"] | None = None
    # Of a transposed layer: the window of output sites that each input site adds to.
    writes: Window | None = None
    # The layer that holds the `borrowed` ones of the weights.
    tied_to: str | None = None
    borrowed: tuple[str, ...] = ()
    # The layer whose split and owners this one must have.
    follows: str | None = None
    # A window in which each site twice reads one value of the layer's own sites.
    surround: Window | None = None
    # Whether it multiplies by "kernel" through a table of its connections, and then by a ReLU.
    product: bool = False
    rectifies: bool = False
    # Whether it can read a halo that is not joined to the part.
    halo_apart: bool = False
    # Whether it calls a function on each site, with that site's connections.
    sitewise: bool = False
    # Whether it is a plain sum, so that all its inputs get one gradient.
    adds: bool = False
    # Whether it draws random numbers in training mode.
    random: bool = False
    # For its backward pass. The last two come with the inputs; "sums" are before activation.
    keeps: Literal["nothing", "result alone", "inputs", "result", "sums"] = "inputs"
    # Whether it reads a sparse input, and so only some rows of its kernel.
    looks_up: bool = False
    # Whether it multiplies each row by one matrix, and then perhaps `rectifies`.
    linear: bool = False
    # The graph along which it passes values. Its units of work are that graph's targets.
    graph: Edges | None = None
    # The result's, as far as the layer itself says.
    index: IndexSet = field(default_factory=IndexSet)
    # An array with a row for each connection of that graph, or else for each site.
    data: Data | None = None
    # What its weight starts as, and stays within.
    start: Data | None = None
    bounds: tuple[float, float] | None = None
    # How it brings a value into a loop, or takes the result of the last or of all steps out of it.
    loop: Loop | None = None
    crosses: Literal["state", "sequence", "fixed", "last", "all"] | None = None

    @property
    def leaves(self) -> bool:
        return self.crosses in ("last", "all")

    @property
    def shares_kernel(self) -> bool:
        return self.product and self.weights["kernel"].per == "layer"

    @property
    def pointwise(self) -> bool:
        """Whether it only moves or changes single values, so that it can run on any layout."""
        if not self.reads or self.graph or self.loop:
            return False
        one_to_one = isinstance(self.reads[0], SameSite | Flat)
        return one_to_one and not (self.weights or self.writes or self.surround)


@dataclass(frozen=True)
class Layer:
    """An immutable description. Each call of it on a value makes a node with weights of its own."""

    name: str | None = field(default=None, kw_only=True)

    # The least and the most inputs, and the same in words.
    _takes: ClassVar[tuple[int, float, str]] = 1, 1, "one (pt.Concat joins several)"
    _looks_up: ClassVar[bool] = False  # whether it can read a sparse input

    def __post_init__(self) -> None:
        self._check()

    def __call__(self, *inputs: "Value | Layer | Sequence[Value | Layer]") -> "Value":
        listed = len(inputs) == 1 and isinstance(inputs[0], list | tuple)
        given: tuple[Any, ...] = tuple(inputs[0]) if listed else inputs  # type: ignore[arg-type]
        values, (least, most, fix) = tuple(as_value(self._place, x) for x in given), self._takes
        if not max(least, 1) <= len(values) <= most:
            count = f"{len(values)} value{'s' * (len(values) != 1)}"
            raise UsageError(f"{self._place} was called on {count}; call it on {fix}")
        return Call(self, values)

    @cached_property
    def _value(self) -> "Call":
        """Of a layer without inputs, which stands for one value wherever it is used."""
        return Call(self, ())

    def _called(self, name: str) -> "Layer":
        """Without checking its arguments again, which takes long for large arrays."""
        named = copy.copy(self)
        vars(named).pop("_value", None)
        object.__setattr__(named, "name", name)
        return named

    @property
    def _place(self) -> str:
        return type(self).__name__ + (f" {self.name!r}" if self.name else "")

    def _check(self, **checks: Callable[[str, Any], Any]) -> None:
        for argument, check in {"name": arguments.name, **checks}.items():
            value = check(f"{self._place}: {argument}", getattr(self, argument))
            object.__setattr__(self, argument, value)

    def _wire(self, *sources: Any) -> Wiring:
        raise NotImplementedError

    def _wire_among(self, earlier: Mapping[str, "Node"], *sources: "Node") -> Wiring:
        """For a layer that depends on more of the model than its inputs."""
        return self._wire(*sources)


def product_wiring(
    shape: Shape, reads: Connectivity, weights: Mapping[str, Weight], activation: object
) -> Wiring:
    """Of a layer that multiplies through a table, and then activates."""
    wiring = Wiring(shape, (reads,), weights, product=True, halo_apart=True)
    return replace(wiring, rectifies=activation == "relu", keeps=keeps_for(activation))


def keeps_for(activation: object) -> Literal["inputs", "sums"]:
    return "sums" if activation else "inputs"


def wiring_of(layer: Layer, *sources: "Node") -> Wiring:
    return layer._wire(*sources)


def kind(layer: type[Layer]) -> str:
    """A layer type's word in default names and in saved files, such as "max_pool"."""
    return re.sub(r"(?<!^)(?=[A-Z])", "_", layer.__name__).lower()


@dataclass(frozen=True, eq=False)
class Input:
    """A model's input. `shape` is the grid axes and then the features, without the batch axis.

    A `sparse` one has the shape `(n,)`, takes SciPy sparse matrices, and is read by `Dense`.
    """

    shape: Shape
    name: str = "x"
    sparse: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if arguments.name("Input: name", self.name) is None:
            raise UsageError("Input: name is None; give a string, or leave it out")
        shape = arguments.sizes(f"Input {self.name!r}: shape (with no batch axis)", self.shape)
        if not shape:
            raise UsageError(f"Input {self.name!r}: shape is (); it needs at least the features")
        object.__setattr__(self, "shape", (shape,) if isinstance(shape, int) else shape)
        if arguments.flag(f"Input {self.name!r}: sparse", self.sparse):
            if len(self.shape) > 1:
                raise UsageError(
                    f"Input {self.name!r}: shape is {self.shape}, but a sparse input is a vector; "
                    "give (n,), for ids from 0 to n - 1"
                )
            whole_number(f"Input {self.name!r}: the number of ids", self.shape[0], most=MOST_IDS)


@dataclass(frozen=True, eq=False)
class ScanCall:
    """One use of a `Scan`. A model that needs any of its outputs has them all."""

    name: str | None
    outputs: list["Call"] = field(default_factory=list, repr=False)


@dataclass(frozen=True, eq=False)
class Call:
    """The result of a layer, before the model is built."""

    layer: Layer
    inputs: tuple["Value", ...] = field(repr=False)
    scan: ScanCall | None = field(default=None, repr=False)  # that it enters or leaves
    renamable: bool = field(default=False, repr=False)  # its name was only a default in a cell


Value = Input | Call


def value_of(x: Any) -> Any:
    """A `Constant` or a `Parameter` as a value, and anything else as it is."""
    return x._value if isinstance(x, Layer) and not x._takes[1] else x


def as_value(place: str, x: Any) -> Value:
    if not isinstance(x := value_of(x), Input | Call):
        fix = "pt.Input(shape) or on another layer's result, and give data to a pt.Network"
        if isinstance(x, Mapping) and x and all(isinstance(y, Call) for y in x.values()):
            fix = f"one of those values, such as result[{next(iter(x))!r}]"
        raise UsageError(f"{place} was called on a {type(x).__name__}; call it on {fix}")
    return x


@dataclass(frozen=True)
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
    loop: Loop | None = None  # at each of whose steps it is computed
    sparse: bool = False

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
    def grid(self) -> Shape:
        return (1,) if self.sparse else self.shape[:-1] or self.shape

    @property
    def sites(self) -> int:
        return math.prod(self.grid)

    @property
    def features(self) -> int:
        return min(USUAL_IDS, *self.shape) if self.sparse else math.prod(self.shape) // self.sites


@dataclass(frozen=True)
class LayerNode(Node):
    layer: Layer
    inputs: tuple[str, ...]
    wiring: Wiring = field(compare=False)

    @property
    def connectivity(self) -> Connectivity:
        """The connections that the layer's arithmetic and weights follow."""
        return self.wiring.writes or next(iter(self.wiring.reads), SameSite())

    @property
    def edges(self) -> Edges | None:
        """Of a layer on a graph."""
        return self.connectivity if isinstance(self.connectivity, Edges) else self.wiring.graph

    @cached_property
    def weights(self) -> dict[str, Shape]:
        """The shapes that users see, running statistics included and borrowed weights not."""
        leading = {"layer": (), "site": self.grid, "connection": self.connectivity.connections}
        own = (item for item in self.wiring.weights.items() if item[0] not in self.wiring.borrowed)
        return {name: (*leading[w.per], *w.shape) for name, w in own}

    @property
    def num_parameters(self) -> int:
        running = self.wiring.running
        return sum(math.prod(shape) for name, shape in self.weights.items() if name not in running)


def reads_own_site(node: LayerNode, source: Node) -> bool:
    own = node.connectivity
    alone = isinstance(own, SameSite | Window) and own.size == 1 and not node.wiring.graph
    return alone and node.grid == source.grid
