"""Layers in which branches meet."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar

from partition.dsl import arguments
from partition.dsl.arguments import Sizes
from partition.dsl.connectivity import Flat, SameSite
from partition.dsl.nodes import Layer, Node, Wiring
from partition.errors import UsageError

_SEVERAL = 2, math.inf, "two or more, in a pt.Model"


def _shapes(sources: tuple[Node, ...]) -> str:
    return ", ".join(f"{x.name!r} {x.shape}" for x in sources)


def _end_to_end(*sources: Node) -> Wiring:
    ends = list(itertools.accumulate(math.prod(x.shape) for x in sources))
    spans = zip([0, *ends], ends, sources, strict=False)
    return Wiring((ends[-1],), tuple(Flat(start, end, x.features) for start, end, x in spans))


@dataclass(frozen=True)
class Add(Layer):
    """The sum of two or more values of one shape: `Add()(a, b)`."""

    _takes: ClassVar = _SEVERAL

    def _wire(self, *sources: Node) -> Wiring:
        if len({x.shape for x in sources}) > 1:
            alike = len({math.prod(x.shape) for x in sources}) == 1
            how = "pt.Flatten()" if alike else "a pool or a Local layer of window 1 on the shortcut"
            raise UsageError(
                f"its inputs are {_shapes(sources)}; bring them to one shape, such as with {how}"
            )
        return Wiring(sources[0].shape, (SameSite(),) * len(sources), adds=True)


def _rows_of(sources: tuple[Node, ...], features: int) -> Wiring:
    """Plain vectors, whose rows are single values, give a plain vector if they can."""
    if len({x.grid for x in sources}) > 1:
        raise UsageError(
            f"its inputs are {_shapes(sources)}, which differ in their rows; give values on the "
            "same sites, or on the same connections (pt.Gather and pt.Aggregate lead between those)"
        )
    vector = features == 1 and all(len(x.shape) == 1 for x in sources)
    return Wiring((*sources[0].grid, *[features] * (not vector)), (SameSite(),) * len(sources))


@dataclass(frozen=True)
class Multiply(Layer):
    """The product of two or more values. One that has one feature scales all of the others'."""

    _takes: ClassVar = _SEVERAL

    def _wire(self, *sources: Node) -> Wiring:
        wiring = _rows_of(sources, max(x.features for x in sources))
        if len({x.features for x in sources} - {1}) > 1:
            raise UsageError(
                f"its inputs are {_shapes(sources)}; give each the same number of features, or one"
            )
        return wiring


@dataclass(frozen=True)
class Map(Layer):
    """`Map(function)(*values)` calls the function on one row of each value, for one example.

    It is pure JAX, takes vectors of features, and gives one vector.
    """

    function: Callable[..., Any]

    _takes: ClassVar = 1, math.inf, "one or more"

    def __post_init__(self) -> None:
        self._check()
        if not callable(self.function):
            raise UsageError(
                f"{self._place}: function is {self.function!r}; give one of a row of each value"
            )

    def _wire(self, *sources: Node) -> Wiring:
        jax = import_module("jax")  # only it can tell what the function gives
        rows = [jax.ShapeDtypeStruct((x.features,), "float32") for x in sources]
        try:
            y = jax.eval_shape(lambda *rows: self.function(*rows), *rows)
        except Exception as error:
            raise UsageError(
                f"its function failed on rows of the shapes {[row.shape for row in rows]} "
                f"({type(error).__name__}: {error}); it gets one row of each value, and must be "
                "written with jax.numpy"
            ) from error
        if getattr(y, "ndim", 2) > 1 or not y.size:
            found = f"the shape {y.shape}" if hasattr(y, "shape") else f"a {type(y).__name__}"
            raise UsageError(f"its function gave {found}; it must give one vector of features")
        return _rows_of(sources, y.size)


@dataclass(frozen=True)
class Concat(Layer):
    """Joins two or more values along their last axis: `Concat()(a, b)`."""

    _takes: ClassVar = _SEVERAL

    def _wire(self, *sources: Node) -> Wiring:
        grids = {x.shape[:-1] for x in sources}
        if len(grids) > 1:
            raise UsageError(
                f"its inputs are {_shapes(sources)}, which differ before the last axis; bring them "
                "to one grid, or make vectors of them with pt.Flatten()"
            )
        if not (grid := grids.pop()):
            return _end_to_end(*sources)
        return Wiring((*grid, sum(x.features for x in sources)), (SameSite(),) * len(sources))


@dataclass(frozen=True)
class Flatten(Layer):
    """All values as one vector, row-major. `Dense` does that by itself."""

    def _wire(self, x: Node) -> Wiring:
        return _end_to_end(x)


@dataclass(frozen=True)
class Reshape(Layer):
    """The same values in another shape, row-major. Imported models have it."""

    shape: Sizes

    def __post_init__(self) -> None:
        self._check(shape=arguments.sizes)

    def _wire(self, x: Node) -> Wiring:
        result = Node("", (self.shape,) if isinstance(self.shape, int) else tuple(self.shape))
        if (count := math.prod(result.shape)) != math.prod(x.shape) or not result.shape:
            raise UsageError(f"its input {x.shape} cannot take the shape {result.shape}")
        return Wiring(result.shape, (Flat(0, count, x.features, result.features),))
