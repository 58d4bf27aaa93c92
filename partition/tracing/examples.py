"""Checks that a function treats each example by itself, so that replicas can divide a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from partition.errors import UsageError
from partition.tracing.axes import ways_of
from partition.tracing.reading.code import Var
from partition.tracing.reading.folding import on_host
from partition.tracing.reading.reader import Reader
from partition.tracing.ways.way import Way

if TYPE_CHECKING:
    from partition.tracing.applying import Code

_TOLERANCE = 1e-4


def check_independent(code: Code) -> None:
    """By its jaxpr if that shows it, and otherwise by running it on two examples."""
    readers = [Reader(code.flat(n).closed, [False] * len(code.types(n))) for n in (2, 3)]
    scalars = [[repr(x.constant) for x in each.body.inputs if not x.shape] for each in readers]
    if scalars[0] == scalars[1] and _keeps_rows(readers[0], len(code.names), len(code.examples)):
        return
    together, apart = sample(code, [0, 1]), np.concatenate([sample(code, [0]), sample(code, [1])])
    size = np.abs(apart[np.isfinite(apart)]).max(initial=0)
    narrow = any(x.dtype.itemsize == 2 for e in readers[0].body.walk() for x in e.outputs)
    if not np.allclose(together, apart, 0, size * (0.03 if narrow else _TOLERANCE), equal_nan=True):
        raise UsageError(
            "trace: apply mixes the examples of a batch, since one's result changes with the "
            "others or with its place, so replicas could not divide them; use a norm that works "
            "on one example, such as GroupNorm, or give a whole training step to pt.split"
        )


def _keeps_rows(reader: Reader, first: int, count: int) -> bool:
    """Whether every operation on the batch's axis works row by row."""
    body = reader.body
    axes = dict.fromkeys(body.inputs[first : first + count], 0)
    for e in body.walk():
        if not any(x in axes for x in e.inputs):
            continue
        for way in ways_of(e, reader.fold) if e.name != "tie" else ():
            pairs = [*zip(e.values, way.axes, strict=True)]
            given = (
                axes.get(x) == a
                for x, a in pairs[: len(e.inputs)]
                if x in axes or not _repeats(x, a)
            )
            if type(way) is Way and all(given):
                axes |= {y: a for y, a in pairs[len(e.inputs) :] if a is not None}
                break
        else:
            return False
    return all(axes.get(y) == 0 for y in body.outputs)


def _repeats(x: Var, axis: int | None) -> bool:
    e = x.equation
    if axis is None or not (e and e.name == "broadcast_in_dim"):
        return axis is None
    return (
        dict(zip(e.params["broadcast_dimensions"], e.inputs[0].shape, strict=True)).get(axis, 1)
        == 1
    )


def sample(code: Code, examples: Sequence[int]) -> np.ndarray:
    """[example, value]: the results on the host, for seeded weights and for some of two seeded
    examples. The user's own weights may be zeros, which would hide everything."""
    random, arguments = np.random.RandomState(0), []  # whose numbers NumPy never changes
    for position, x in enumerate(code.types(2)):
        if position >= len(code.names):
            floating = jax.numpy.issubdtype(x.dtype, np.floating)
            drawn = (
                random.uniform(0.1, 1, x.shape) if floating else random.randint(0, 2, x.shape)
            )[examples]
        elif len(x.shape) < 2:
            drawn = random.uniform(0.1, 0.5, x.shape)
        else:
            drawn = random.normal(size=x.shape) / min(x.size / x.shape[-1], 9 * x.shape[-2]) ** 0.5
        arguments.append(np.asarray(drawn).astype(x.dtype))
    with on_host(), jax.default_matmul_precision("highest"):
        results = jax.jit(code.outputs)(*arguments)
    return np.concatenate([np.reshape(np.asarray(y), (len(examples), -1)) for y in results], 1)
