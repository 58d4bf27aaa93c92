"""Layers' arguments, checked and brought to one hashable form."""

import math
import numbers
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np

from partition.errors import UsageError, check_name, whole_number
from partition.ir.connectivity import Axis, Padding, Window

Sizes = int | Sequence[int]
Paddings = str | int | Sequence[str | int | Sequence[int]]
Nonlinearity = str | Callable[[Any], Any] | None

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
# A window may have this many taps, and its padded input this many sites, or 8 for each input site.
_MOST_TAPS, _MOST_PADDED = 1_000_000, 30_000_000


@dataclass(frozen=True)
class JaxFunction:
    """A function of `jax.nn` with some of its options, which can be saved without code."""

    name: str
    options: tuple[tuple[str, float], ...]

    def __call__(self, x: Any) -> Any:
        return getattr(import_module("jax.nn"), self.name)(x, **dict(self.options))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def sizes(place: str, value: Any) -> Sizes:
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


def padding(place: str, value: Any) -> Paddings:
    if _is_list(value):
        return tuple(_axis_padding(f"{place}[{i}]", entry) for i, entry in enumerate(value))
    return _axis_padding(place, value)


def activation(place: str, value: Any) -> Nonlinearity:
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


def function(place: str, value: Any) -> Callable[..., Any] | None:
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


def per_axis(shape: tuple[int, ...], what: str, value: Any) -> tuple[Any, ...]:
    if not 1 <= (rank := len(shape) - 1) <= 3:
        raise UsageError(
            f"its input has shape {shape}; it needs 1 to 3 grid axes and then the features, "
            "such as (28, 28, 1)"
        )
    if not isinstance(value, tuple):
        return (value,) * rank
    if len(value) != rank:
        raise UsageError(
            f"{what} {value} is for {len(value)} grid axes, but its input {shape} has "
            f"{rank}, as the last axis holds the features; give one entry per grid axis, "
            "or change the input's shape"
        )
    return value


def axes(
    shape: tuple[int, ...], size: Sizes, strides: Sizes, dilation: Sizes, pads: Paddings
) -> tuple[Axis, ...]:
    grid = shape[:-1]
    if len(grid) == 1 and isinstance(pads, tuple) and list(map(type, pads)) == [int, int]:
        pads = (pads,)  # on one axis, two numbers can only mean (low, high)
    given = {"window": size, "strides": strides, "dilation": dilation, "padding": pads}
    *columns, entries = (per_axis(shape, what, value) for what, value in given.items())
    paddings: list[Padding] = [(e, e) if isinstance(e, int) else e for e in entries]
    return tuple(map(Axis, grid, *columns, paddings))


def window(
    shape: tuple[int, ...], size: Sizes, strides: Sizes, dilation: Sizes, pads: Paddings
) -> Window:
    """The window that a layer's arguments describe on an input of `shape`."""
    found = axes(shape, size, strides, dilation, pads)
    for a, axis in enumerate(found):
        if axis.outputs < 1:
            raise UsageError(
                f"the window spans {axis.extent} sites along axis {a}, but its input {shape} has "
                f"{axis.inputs + sum(axis.pads)} there with padding; use a smaller window or "
                'padding="SAME"'
            )
    return within_limits(found)


def transposed_window(
    shape: tuple[int, ...],
    size: Sizes,
    strides: Sizes,
    dilation: Sizes,
    pads: Paddings,
    output_grid: Sizes | None,
) -> Window:
    """The window that leads from a transposed layer's output to its input, of `shape`."""
    found = []
    given = axes(shape, size, strides, dilation, pads)
    for a, wanted in enumerate(per_axis(shape, "output_grid", output_grid)):
        axis, sites = given[a], shape[a]
        if axis.padding in ("SAME", "CIRCULAR"):
            least, usual = (sites - 1) * axis.stride + 1, sites * axis.stride
        else:
            least = (sites - 1) * axis.stride + axis.extent - sum(axis.pads)
            usual = least + max(axis.stride - axis.extent, 0)  # as in Flax and Keras
        most, chosen = least + axis.stride - 1, wanted or usual
        if not max(least, 1) <= chosen <= most:
            fix = f"give output_grid {max(least, 1)} to {most} there" if most > 0 else "pad by less"
            raise UsageError(
                f"an output of {chosen} sites along axis {a} does not lead to the {sites} of its "
                f"input {shape}; {fix}"
            )
        found.append(replace(axis, inputs=chosen))
    return within_limits(tuple(found))


def within_limits(found: tuple[Axis, ...]) -> Window:
    """Plans and tables take memory for a window's padding too."""
    window = Window(found)
    grid = tuple(axis.inputs for axis in window.axes)
    padded = tuple(axis.inputs + sum(axis.pads) for axis in window.axes)
    for what, shape, most in (
        ("window", window.shape, _MOST_TAPS),
        ("padded grid", padded, _MOST_PADDED),
    ):
        if math.prod(shape) > (most := max(most, 8 * math.prod(grid))):
            raise UsageError(
                f"its {what} is {shape}, on a grid of only {grid}; the limit there is {most:,} "
                "sites, so use a smaller window, dilation or padding"
            )
    return window
