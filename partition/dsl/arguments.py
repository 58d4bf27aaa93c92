"""Layers' arguments, checked and brought to one hashable form.

A layer declares each check in its argument's type, as `Annotated[type, check]` or a `Literal`.
"""

import math
import numbers
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated, Any

import numpy as np

from partition.errors import UsageError, check_name, whole_number

# Each is the function of that name in jax.nn.
ACTIVATIONS = (
    "celu",
    "elu",
    "gelu",
    "hard_sigmoid",
    "hard_swish",
    "hard_tanh",
    "identity",
    "leaky_relu",
    "log_sigmoid",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "soft_sign",
    "softplus",
    "swish",
    "tanh",
)
_NOT_ELEMENTWISE = ("softmax", "log_softmax", "glu", "standardize")

_MOST_SIZE = 2**62


@dataclass(frozen=True)
class JaxFunction:
    """A function of `jax.nn` with some of its options, which can be saved without code."""

    name: str
    options: tuple[tuple[str, float], ...]

    def __call__(self, x: Any) -> Any:
        return getattr(import_module("jax.nn"), self.name)(x, **dict(self.options))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def sizes(place: str, value: Any) -> Any:
    if _is_list(value):
        return tuple(whole_number(f"{place}[{i}]", x, 1, _MOST_SIZE) for i, x in enumerate(value))
    return whole_number(place, value, 1, _MOST_SIZE)


def _axis_padding(place: str, value: Any) -> str | int | tuple[int, ...]:
    if isinstance(value, str):
        check_name(place, value.upper(), ("SAME", "VALID", "CIRCULAR"))
        return value.upper()
    if not _is_list(value):
        return whole_number(place, value, 0)
    if len(value) != 2:
        raise UsageError(f"{place} is {value!r}; give a name, a number or a (low, high) pair")
    return tuple(whole_number(place, side, 0) for side in value)


def padding(place: str, value: Any) -> Any:
    if _is_list(value):
        return tuple(_axis_padding(f"{place}[{i}]", entry) for i, entry in enumerate(value))
    return _axis_padding(place, value)


def activation(place: str, value: Any) -> Any:
    if callable(value):
        # JAX's own functions are kept by name, so that a saved model opens without its code.
        library = sys.modules.get("jax.nn")
        names = (*ACTIVATIONS, *_NOT_ELEMENTWISE)
        value = next((name for name in names if getattr(library, name, None) is value), value)
    if value in _NOT_ELEMENTWISE:
        raise UsageError(f"{place}: {value!r} is not elementwise; apply it to the network's output")
    if value is not None and not callable(value):
        check_name(place, value, ACTIVATIONS)
    return value


def initialiser(place: str, value: Any) -> Callable[..., Any] | None:
    if value is not None and not callable(value):
        raise UsageError(f"{place} is {value!r}; give a function, as from jax.nn.initializers")
    return value


def flag(place: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise UsageError(f"{place} is {value!r}; it must be True or False")
    return bool(value)


def number(place: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise UsageError(f"{place} is {value!r}; it must be one finite number")
    return float(value)


def not_negative(place: str, value: Any) -> float:
    if number(place, value) < 0:
        raise UsageError(f"{place} is {value!r}; it must be 0 or more")
    return float(value)


def fraction(place: str, value: Any) -> float:
    if not 0 <= number(place, value) < 1:
        raise UsageError(f"{place} is {value!r}; it must be at least 0, and less than 1")
    return float(value)


def optional(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda place, value: None if value is None else check(place, value)


def name(place: str, value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and value and value.isprintable()):
        raise UsageError(f"{place} is {value!r}; it must be a string of printable characters")
    return value


Name = Annotated[str | None, name]
Count = Annotated[int, whole_number]
Flag = Annotated[bool, flag]
Number = Annotated[float, number]
NotNegative = Annotated[float, not_negative]
Fraction = Annotated[float, fraction]
Sizes = Annotated[int | Sequence[int], sizes]
OptionalSizes = Annotated[int | Sequence[int] | None, optional(sizes)]
Paddings = Annotated[str | int | Sequence[str | int | Sequence[int]], padding]
Nonlinearity = Annotated[str | Callable[[Any], Any] | None, activation]
Initialiser = Annotated[Callable[..., Any] | None, initialiser]
