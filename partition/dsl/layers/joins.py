"""Layers in which branches meet. A vector beside values on sites is repeated for each row."""

import math
import operator
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import reduce
from typing import Any, ClassVar, Literal

from partition.dsl.calls import AmbiguousError, Layer
from partition.errors import UsageError
from partition.ir.nodes import Node, Shape
from partition.ir.primitive import Primitive
from partition.primitives import EachRow, GatherFlat, Rows, alike
from partition.primitives.deferred import jax, jnp

_SEVERAL = 2, math.inf, "two or more, in a pt.Model"
Vector = Literal["auto", "sites", "features"]  # what a vector's values stand for


def _shapes(sources: tuple[Node, ...]) -> str:
    return ", ".join(f"{x.name!r} {x.shape}" for x in sources)


def _beside(sources: tuple[Node, ...], vector: str = "features") -> tuple[list[Node], list[int]]:
    """The values that give the rows, and the positions of the vectors that are repeated for them.

    Unless `vector` is "features", one with a value for each site of a line is a value on that line.
    """
    on_sites = [x for x in sources if not x.is_vector]

    def repeated(x: Node) -> bool:
        return x.is_vector and (
            vector == "features" or bool(on_sites[0].on) or x.grid != on_sites[0].grid
        )

    vectors = [i for i, x in enumerate(sources) if on_sites and repeated(x)]
    return [x for i, x in enumerate(sources) if i not in vectors], vectors


def _refuse_either_way(layer: "Multiply | Map", rows: list[Node]) -> None:
    """For `rows` among which a vector could as well be the features of each site."""
    if layer.vector == "auto" and (x := next((x for x in rows if x.is_vector), None)):
        raise AmbiguousError(
            f"the vector {x.name!r} has {x.sites} values, which could be one for each site, or "
            'features that every site gets; give vector="sites" or vector="features"',
            str(layer.name),
            {"vector": "sites"},
        )


def _widths(sources: tuple[Node, ...], vectors: list[int]) -> list[int]:
    return [x.shape[0] if i in vectors else x.features for i, x in enumerate(sources)]


def _shape_of(rows: list[Node], features: int) -> Shape:
    """Plain vectors, whose rows are single values, give a plain vector if they can."""
    if len({x.grid for x in rows}) > 1:
        raise UsageError(
            f"its inputs are {_shapes(tuple(rows))}, which differ in their rows; give values on "
            "the same sites, or on the same connections (pt.Gather and pt.Aggregate lead between "
            "those)"
        )
    vector = features == 1 and all(x.is_vector for x in rows)
    return *rows[0].grid, *[features] * (not vector)


@dataclass(frozen=True)
class Add(Layer):
    """The sum of two or more values of one shape: `Add()(a, b)`."""

    _takes: ClassVar = _SEVERAL

    def _expand(self, *sources: Node) -> Primitive:
        rows, vectors = _beside(sources)
        if any(x.on for x in rows):
            _shape_of(rows, 1)
        if len({x.shape for x in rows}) > 1 or len({*_widths(sources, vectors)}) > 1:
            same_size = len({math.prod(x.shape) for x in sources}) == 1
            how = (
                "a Dense layer"
                if vectors
                else "a pool or a Local layer of window 1 on the shortcut"
            )
            raise UsageError(
                f"its inputs are {_shapes(sources)}; bring them to one shape, such as with "
                f"{'pt.Flatten()' if same_size else how}"
            )
        options: Any = {"vectors": vectors, "finite": True, "adds": not vectors, "keeps": "nothing"}
        return Rows(lambda *x: reduce(operator.add, x), *sources, shape=rows[0].shape, **options)


@dataclass(frozen=True)
class Multiply(Layer):
    """The product of two or more values. One that has one feature scales all of the others'."""

    _: KW_ONLY
    vector: Vector = "auto"

    _takes: ClassVar = _SEVERAL

    def _expand(self, *sources: Node) -> Primitive:
        rows, vectors = _beside(sources, self.vector)
        if any(x.features == x.sites > 1 for x in rows):
            _refuse_either_way(self, rows)
        shape = _shape_of(rows, max(widths := _widths(sources, vectors)))
        if len({*widths} - {1}) > 1:
            raise UsageError(
                f"its inputs are {_shapes(sources)}; give each the same number of features, or one"
            )
        return Rows(
            lambda *x: reduce(operator.mul, x), *sources, shape=shape, vectors=vectors, finite=True
        )


@dataclass(frozen=True)
class Map(Layer):
    """`Map(function)(*values)` calls the function on one row of each value, for one example.

    It is pure JAX, takes vectors of features, and gives one vector.
    """

    function: Callable[..., Any]
    _: KW_ONLY
    vector: Vector = "auto"

    _takes: ClassVar = 1, math.inf, "one or more"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.function):
            raise UsageError(
                f"{self._place}: function is {self.function!r}; give one of a row of each value"
            )

    def _expand(self, *sources: Node) -> Primitive:
        on_rows, vectors = _beside(sources, self.vector)
        if any(x.features > 1 and x.sites > 1 for x in on_rows):
            _refuse_either_way(self, on_rows)
        rows = [jax.ShapeDtypeStruct((n,), "float32") for n in _widths(sources, vectors)]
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
        return EachRow(self.function, *sources, shape=_shape_of(on_rows, y.size), vectors=vectors)


@dataclass(frozen=True)
class Concat(Layer):
    """Joins two or more values along their last axis: `Concat()(a, b)`."""

    _takes: ClassVar = _SEVERAL

    def _expand(self, *sources: Node) -> Primitive:
        rows, vectors = _beside(sources)
        grids = {x.shape[:-1] for x in rows}
        if len(grids) > 1:
            raise UsageError(
                f"its inputs are {_shapes(sources)}, which differ before the last axis; bring them "
                "to one grid, or make vectors of them with pt.Flatten()"
            )
        shape = *grids.pop(), sum(x.shape[-1] for x in sources)
        if len(shape) == 1:
            return GatherFlat(shape, *sources)
        options: Any = {"vectors": vectors, "finite": True, "keeps": "nothing"}
        return Rows(lambda *x: jnp.concatenate(alike(*x), 1), *sources, shape=shape, **options)
