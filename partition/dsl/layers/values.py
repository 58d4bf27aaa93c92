"""Values that are the same for all examples. They stand where an `Input` could."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar

import numpy as np

from partition.dsl import arguments, arrays, edges
from partition.dsl.calls import Layer
from partition.dsl.inputs import is_sparse
from partition.errors import UsageError
from partition.ir.connectivity import IndexSet
from partition.ir.nodes import Param
from partition.ir.primitive import Primitive
from partition.primitives import Stored

_NOTHING = 0, 0, "nothing: it is a value itself, as pt.Input is"


def _array_or_matrix(place: str, value: Any) -> Any:
    on_connections = is_sparse(value) or isinstance(value, edges.Weighted)
    return (edges.with_values if on_connections else arrays.numbers)(place, value)


def _bounds(place: str, value: Any) -> tuple[float | None, ...]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise UsageError(f"{place} is {value!r}; give (lowest, highest), with None for no limit")
    low, high = (
        None if x is None or (np.ndim(x) == 0 and x == none) else arguments.number(place, x)
        for x, none in zip(value, (-np.inf, np.inf), strict=True)
    )
    if low is not None and high is not None and low > high:
        raise UsageError(f"{place} is {value!r}; give the lowest first")
    return low, high


@dataclass(frozen=True)
class Constant(Layer):
    """A fixed value `(rows, features)`, which is saved with the model.

    Of a SciPy sparse matrix, it is the matrix's values on its connections, with one feature.
    """

    array: Annotated[Any, _array_or_matrix]

    _takes: ClassVar = _NOTHING

    def _expand(self) -> Primitive:
        if not isinstance(self.array, edges.Weighted):
            return Stored(self.array.shape, self.array)
        if not (count := len(self.array.edges.columns)):
            raise UsageError("its matrix has no connections; give it at least one nonzero")
        values = Stored((count, 1), self.array.values)
        values.index = IndexSet(self.array.edges)
        return values


@dataclass(frozen=True)
class Parameter(Layer):
    """A trained value: its weight "value", which starts as `init`, or that weight's rows `groups`.

    `pt.train` keeps the weight within `bounds`, a lowest and a highest number or None for each.
    """

    init: Annotated[Any, arrays.numbers]
    _: KW_ONLY
    groups: Any = None
    bounds: Annotated[tuple[float | None, float | None], _bounds] = (None, None)

    _takes: ClassVar = _NOTHING

    def __post_init__(self) -> None:
        super().__post_init__()
        init = self.init.array
        if self.groups is not None:
            groups = arrays.rows_of(len(init), f"{self._place}: groups", self.groups)
            object.__setattr__(self, "groups", groups)
        if self.groups and (len(self.groups.shape) > 1 or init.ndim > 2):
            raise UsageError(
                f"{self._place}: groups has shape {self.groups.shape} and init {init.shape}; give "
                "one group for each row of the value, and init as (groups, features)"
            )
        if len(outside := init[np.clip(init, *self._limits) != init]):
            raise UsageError(
                f"{self._place}: init holds {outside[0]:g}, which is outside the bounds "
                f"{self.bounds}; start within them"
            )

    @property
    def _limits(self) -> tuple[float, float]:
        low, high = self.bounds
        return -np.inf if low is None else low, np.inf if high is None else high

    def _expand(self) -> Primitive:
        shape, bounds = self.init.shape, None if self.bounds == (None, None) else self._limits
        if not self.groups:
            return Stored(shape, None, Param(self.init.row_shape, "site", self.init, bounds=bounds))
        value = Param(shape, "layer", self.init, bounds=bounds)
        return Stored((*self.groups.shape, *shape[1:]), self.groups, value)
