"""The windows that a layer's arguments describe on a grid."""

import math
from dataclasses import replace
from typing import Any

from partition.dsl.arguments import Paddings, Sizes
from partition.errors import UsageError
from partition.ir.connectivity import Axis, Padding, Window

# A window may have this many taps, and its padded input this many sites, or 8 for each input site.
_MOST_TAPS, _MOST_PADDED = 1_000_000, 30_000_000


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
