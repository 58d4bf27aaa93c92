"""A way names one axis of some of an equation's values, along which those are divided."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from partition.tracing.lowering.builder import Builder
from partition.tracing.lowering.operations import Held, Local, replaced
from partition.tracing.reading.code import Equation, Var
from partition.tracing.reading.folding import Folder

Axes = Sequence[int | None]


class Sign(IntEnum):
    """What shows that an axis holds sites or connections, from the surest on."""

    GRAPH = 0
    WINDOW = 1
    INDICES = 2  # of a table, or ones that the host cannot read
    SHIFT = 3
    NONE = 4


class Link(NamedTuple):
    """Row `rows[i]` of an axis of the length `readers` needs row `columns[i]` of another."""

    readers: int
    source: int
    rows: np.ndarray
    columns: np.ndarray
    graph: bool = False  # whether indices gave it, and not shapes
    writes: bool = False
    nested: tuple[int, int] | None = None  # the lengths that a reshape puts around the source
    changes: bool = False  # whether its indices follow from a call's arguments


class Stages(NamedTuple):
    """An equation's work, such that the middle can run on one block of rows after another."""

    start: Local | None  # of its sums, if it makes any
    table: Local | None  # of its indices
    axis: int  # of the table's rows
    step: Callable[[Any, Any], Any]  # from the sums so far and the table, to the next sums
    finish: Callable[[Local], None] = lambda _: None  # given the last sums

    def at_once(self) -> None:
        self.finish(self.step(self.start, self.table))


@dataclass
class Way:
    """Each row of the results follows from the same row of the operands. `axes` are for the
    operands and then the results, with None for a value that every device has whole."""

    e: Equation
    axes: Axes
    _: KW_ONLY
    sign: Sign = Sign.NONE
    folded: int | None = None  # the operand that only the host reads
    lengths: dict[str, int] = field(default_factory=dict)  # parameters that hold the axis' length

    windowed = False  # whether its axes had best lie in slabs

    @property
    def sums(self) -> bool:
        return self.axes[-1] is None

    @property
    def rows(self) -> int:
        """The length of the axis along which it can run in blocks, or 0."""
        plain = type(self) is Way and not self.sums
        return self.e.outputs[-1].shape[self.axes[-1] or 0] if plain else 0

    @property
    def by_rows(self) -> list[tuple[Var, int]]:
        """The operands that it then reads block by block, with their axes."""
        return [(x, a) for x, a in zip(self.e.inputs, self.axes, strict=False) if a is not None]

    @property
    def adds_up(self) -> bool:
        """Whether its result is then a sum over the blocks."""
        return self.sums

    def stages(self, b: Builder) -> Stages:
        return Stages(None, None, 0, lambda *_: self.lower(b))

    def links(self, fold: Folder) -> Iterator[Link]:
        yield from ()

    def operands(self, b: Builder, fill: Any = None) -> list[Local]:
        return [
            b.get(x, axis, fill=fill) for x, axis in zip(self.e.inputs, self.axes, strict=False)
        ]

    def lower(self, b: Builder) -> None:
        inputs, axes = self.operands(b), self.axes[len(self.e.inputs) :]
        outputs = [b.define(y, axis) for y, axis in zip(self.e.outputs, axes, strict=True)]
        size = 0 if axes[-1] is None else outputs[-1].shape[axes[-1]]
        changed = {k: replaced(self.e.params[k], i, size) for k, i in self.lengths.items()}
        b.bind(inputs, outputs, flops(self.e, inputs, outputs[0]), **changed)


@dataclass
class Total(Way):
    """Each device reduces its own rows, and all get the result over all of them."""

    how: str = "sum"

    @property
    def rows(self) -> int:
        (x, axis), *_ = self.by_rows
        exact = self.how == "sum" and self.e.outputs[0].dtype.itemsize >= 4
        return x.shape[axis] if type(self) is Total and exact else 0

    def _own(self, b: Builder) -> Local:
        inputs, (y,) = self.operands(b, identity(self.how, self.e.inputs[0].dtype)), self.e.outputs
        b.bind(inputs, [own := Local(y.shape, y.dtype)], flops(self.e, inputs, own))
        return own

    def _finish(self, b: Builder, own: Local) -> None:
        b.held[self.e.outputs[0]] = Held(over_devices(b, self.how, own))

    def lower(self, b: Builder) -> None:
        self._finish(b, self._own(b))

    def stages(self, b: Builder) -> Stages:
        def step(sums: Local, _: Any) -> Local:
            return b.emit("add", jnp.add, [sums, self._own(b)], Local(sums.shape, sums.dtype))

        return Stages(b.full(self.e.outputs[0], 0), None, 0, step, partial(self._finish, b))


def over_devices(b: Builder, how: str, own: Local) -> Local:
    if how == "sum":
        return b.total(own)
    name = {"prod": "multiply", "max": "maximum", "min": "minimum"}.get(how, f"bitwise_{how}")
    result = Local(own.shape, own.dtype)
    b.combine(lambda x: getattr(jnp, name).reduce(x, 0).astype(own.dtype), [own], result)
    return result


def identity(how: str, dtype: Any) -> Any:
    """The value that leaves a reduction as it is."""
    if how not in ("max", "min"):
        return np.array({"prod": 1, "and": -1}.get(how, 0)).astype(dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return getattr(jnp.iinfo(dtype), "min" if how == "max" else "max")
    if dtype == jnp.bool:
        return how == "min"
    infinite = np.isinf(np.array(np.inf).astype(dtype))  # some 8-bit floats have no infinity
    return (np.inf if infinite else float(jnp.finfo(dtype).max)) * (-1 if how == "max" else 1)


def flops(e: Equation, inputs: Sequence[Local | Var], result: Local | Var) -> float:
    """Of products. Other operations wait for memory."""
    if e.name == "dot_general":
        terms = math.prod(inputs[0].shape[a] for a in e.params["dimension_numbers"][0][0])
    elif e.name == "conv_general_dilated":
        axes = e.params["dimension_numbers"].rhs_spec[1:]
        terms = math.prod(inputs[1].shape[a] for a in axes)
    else:
        return 0
    return 2 * terms * math.prod(result.shape)
