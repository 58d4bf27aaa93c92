"""What a layer is: a description that can be called on values, and that expands to primitives."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, Literal, get_args, get_origin

from partition.dsl import arguments
from partition.errors import UsageError, check_name, whole_number
from partition.ir.connectivity import On
from partition.ir.dataflow import LayerNode
from partition.ir.nodes import Node, Shape
from partition.ir.primitive import Primitive

MOST_IDS = 2_000_000_000


class AmbiguousError(UsageError):
    """A layer could mean two things. `saved` has the arguments for what it means in old files."""

    def __init__(self, message: str, layer: str = "", saved: Mapping[str, Any] = {}) -> None:
        super().__init__(message)
        self.layer, self.saved = layer, saved


@dataclass(frozen=True)
class Layer:
    """An immutable description. Each call of it on a value makes a node with weights of its own."""

    name: arguments.Name = field(default=None, kw_only=True)

    # The least and the most inputs, and the same in words.
    _takes: ClassVar[tuple[int, float, str]] = 1, 1, "one (pt.Concat joins several)"
    _looks_up: ClassVar[bool] = False  # whether it can read a sparse input

    def __post_init__(self) -> None:
        for each in fields(self):
            place, value = f"{self._place}: {each.name}", getattr(self, each.name)
            if get_origin(each.type) is Literal:
                check_name(place, value, get_args(each.type))
            for check in getattr(each.type, "__metadata__", ()):
                object.__setattr__(self, each.name, check(place, value))

    def __call__(self, *inputs: "Symbol | Layer | Sequence[Symbol | Layer]") -> "Symbol":
        listed = len(inputs) == 1 and isinstance(inputs[0], list | tuple)
        given: tuple[Any, ...] = tuple(inputs[0]) if listed else inputs  # type: ignore[arg-type]
        values, (least, most, fix) = tuple(as_value(self._place, x) for x in given), self._takes
        if not max(least, 1) <= len(values) <= most:
            count = f"{len(values)} value{'s' * (len(values) != 1)}"
            raise UsageError(f"{self._place} was called on {count}; call it on {fix}")
        return Call(self, values)

    @cached_property
    def _value(self) -> "Call":
        """For a layer without inputs: the one value that it stands for, wherever it is used."""
        return Call(self, ())

    def _called(self, name: str) -> "Layer":
        """A copy with that name. Its arguments are not checked again, which can take long."""
        named = copy.copy(self)
        vars(named).pop("_value", None)
        object.__setattr__(named, "name", name)
        return named

    @property
    def _place(self) -> str:
        return type(self).__name__ + (f" {self.name!r}" if self.name else "")

    def _expand(self, *sources: Any) -> Primitive:
        """Its result, as primitives of the `Node`s that it is called on."""
        raise NotImplementedError

    def _expand_among(self, earlier: Mapping[str, LayerNode], *sources: Node) -> Primitive:
        """For a layer that depends on more of the model than its inputs."""
        return self._expand(*sources)


def expansion(layer: Layer, *sources: Node) -> Primitive:
    return layer._expand(*sources)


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
    _on: On | None = field(default=None, kw_only=True, repr=False)  # for `GraphInput`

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
    inputs: tuple["Symbol", ...] = field(repr=False)
    scan: ScanCall | None = field(default=None, repr=False)  # that it enters or leaves
    renamable: bool = field(default=False, repr=False)  # its name was only a default in a cell


Symbol = Input | Call  # a value of a model that is being written


def value_of(x: Any) -> Any:
    """A `Constant` or a `Parameter` as a value, and anything else as it is."""
    return x._value if isinstance(x, Layer) and not x._takes[1] else x


def as_value(place: str, x: Any) -> Symbol:
    if not isinstance(x := value_of(x), Input | Call):
        fix = "pt.Input(shape) or on another layer's result, and give data to a pt.Network"
        if isinstance(x, Mapping) and x and all(isinstance(y, Call) for y in x.values()):
            fix = f"one of those values, such as result[{next(iter(x))!r}]"
        raise UsageError(f"{place} was called on a {type(x).__name__}; call it on {fix}")
    return x
