"""Values that are the same for all examples. They stand where an `Input` could."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from partition.dsl import arguments, arrays
from partition.dsl.nodes import Layer, Wiring
from partition.dsl.weights import Weight
from partition.errors import UsageError

_NOTHING = 0, 0, "nothing: it is a value itself, as pt.Input is"


@dataclass(frozen=True)
class Constant(Layer):
    """A fixed value `(rows, features)`, which is saved with the model."""

    array: Any

    _takes: ClassVar = _NOTHING

    def __post_init__(self) -> None:
        self._check(array=arrays.numbers)

    def _wire(self) -> Wiring:
        return Wiring(self.array.shape, (), data=self.array)


@dataclass(frozen=True)
class Parameter(Layer):
    """A trained value: its weight "value", which starts as `init`, or that weight's rows `groups`.

    `pt.train` keeps the weight within `bounds`, a lowest and a highest number or None for each.
    """

    init: Any
    _: KW_ONLY
    groups: Any = None
    bounds: tuple[float | None, float | None] = (None, None)

    _takes: ClassVar = _NOTHING

    def __post_init__(self) -> None:
        self._check(init=arrays.numbers, bounds=_bounds)
        init = self.init.array
        self._check(groups=arguments.optional(partial(arrays.rows_of, len(init))))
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

    def _wire(self) -> Wiring:
        shape, weight = self.init.shape, Weight(self.init.shape[1:][-1:])
        if self.groups:
            shape, weight = (*self.groups.shape, *shape[1:]), Weight(shape, per="layer")
        bounds = None if self.bounds == (None, None) else self._limits
        return Wiring(
            shape, (), {"value": weight}, data=self.groups, start=self.init, bounds=bounds
        )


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
