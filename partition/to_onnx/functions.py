"""Translates an activation or a `Map`'s function, from the operations that JAX traces.

The function sees one row. In ONNX each of its values has two more axes in front, for the examples
and the sites, which are of size 1 for a constant. What depends on no input is left to JAX.
"""

from collections.abc import Sequence
from functools import partial
from string import ascii_lowercase
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from partition.to_onnx.builder import Builder
from partition.to_onnx.elementwise import (
    ELEMENTWISE,
    EXPANDED,
    HELD_AS,
    cast,
    converted,
    elementwise,
)

_REDUCTIONS = {f"reduce_{name}": f"Reduce{name.capitalize()}" for name in ("max", "min", "sum")}
_CALLS = "jit", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"
_MOVES = "broadcast_in_dim", "concatenate", "reshape", "slice", "split", "squeeze", "stack"
_UNCHANGED = "copy", "stop_gradient"
_EXACT = {
    *(*_MOVES, *_UNCHANGED, "transpose", "convert_element_type", "select_n", "clamp", "abs", "neg"),
    *("sign", "ceil", "floor", "max", "min", "reduce_max", "reduce_min"),
}
_KNOWN = {*_EXACT, *ELEMENTWISE, *EXPANDED, *_REDUCTIONS, "dot_general"}


class NoOperatorError(Exception):
    pass


def of_rows(b: Builder, function: Any, inputs: Sequence[str], features: Sequence[int]) -> str:
    """For `inputs` of [example, site, feature], each with that many features."""

    def row(*rows: jax.Array) -> jax.Array:
        return jax.numpy.asarray(function(*rows), np.float32).reshape(-1)

    traced = jax.make_jaxpr(row)(*(jax.ShapeDtypeStruct((n,), np.float32) for n in features))
    rows = _Rows(b, inputs[0])
    return rows.filled(rows.named(rows.run(traced, inputs)[0]), 1)


class _Rows:
    """A value is a name in the graph, or an array if it is constant."""

    def __init__(self, builder: Builder, like: str) -> None:
        self._b, self._like = builder, like

    def run(self, traced: Any, inputs: Sequence[Any]) -> list[Any]:
        jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(x: Any) -> Any:
            if isinstance(x, Literal):
                return np.asarray(x.val, x.aval.dtype)  # type: ignore[attr-defined]
            # To ONNX's Reshape, a size of 0 means another size.
            return values[x] if x.aval.size else np.zeros(x.aval.shape, x.aval.dtype)

        for equation in jaxpr.eqns:
            results = self._equation(equation, [*map(read, equation.invars)])
            results = results if isinstance(results, list | tuple) else [results]
            values.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def named(self, x: Any) -> str:
        if isinstance(x, str):
            return x
        return self._b.constant(np.asarray(x).astype(HELD_AS[x.dtype.name])[None, None])

    def filled(self, x: str, rank: int) -> str:
        """With all examples and sites."""
        b = self._b
        return b("Expand", x, b("Concat", b("Shape", self._like, end=2), [1] * rank, axis=0))

    def _shaped(self, x: str, shape: Sequence[int]) -> str:
        return self._b.reshape(x, 0, *shape)

    def _equation(self, equation: Any, inputs: list[Any]) -> Any:
        name, given = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.run(given.get("jaxpr") or given["call_jaxpr"], inputs)
        shapes = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
        if not (any(isinstance(x, str) for x in inputs) or equation.effects or "callback" in name):
            return equation.primitive.bind(*inputs, **given)
        _check(equation)
        if not any(x.aval.size for x in equation.outvars):
            return [None] * len(equation.outvars)
        if name in EXPANDED:
            expanded = partial(EXPANDED[name], **{k: given[k] for k in given.keys() & {"y"}})
            return self.run(jax.make_jaxpr(expanded)(*shapes), inputs)
        return self._operation(name, given, [*map(self.named, inputs)], shapes, equation.outvars[0])

    def _operation(
        self, name: str, given: Any, inputs: list[str], shapes: list[Any], out: Any
    ) -> str | list[str]:
        b, x, result, types = self._b, inputs[0], out.aval, [each.dtype for each in shapes]
        if name in ELEMENTWISE:  # where a scalar may stand beside an array
            inputs = [
                x if own.ndim == result.ndim else self._shaped(x, [1] * result.ndim)
                for x, own in zip(inputs, shapes, strict=True)
            ]
            return elementwise(b, name, inputs, types, result.dtype)
        match name:
            case "convert_element_type":
                return converted(b, x, types[0], result.dtype)
            case "reshape" | "squeeze":
                moved = name == "reshape" and given["dimensions"]
                return self._shaped(self._transposed(x, moved) if moved else x, result.shape)
            case "broadcast_in_dim":
                own = dict(zip(given["broadcast_dimensions"], shapes[0].shape, strict=True))
                x = self._shaped(x, [own.get(axis, 1) for axis in range(result.ndim)])
                return b("Expand", x, [1, 1, *result.shape])
            case "transpose":
                return self._transposed(x, given["permutation"])
            case "slice" if result.ndim:
                ends = given["start_indices"], given["limit_indices"]
                axes = range(2, 2 + result.ndim)
                return b("Slice", x, *ends, axes, given["strides"] or [1] * result.ndim)
            case "split":
                lengths = np.array(given["sizes"], np.int64)
                return b.several(len(lengths), "Split", x, lengths, axis=2 + given["axis"])
            case "concatenate":
                whole = (self.filled(x, result.ndim) for x in inputs)
                return b("Concat", *whole, axis=2 + given["dimension"])
            case "stack":
                axis = 2 + given["axis"]
                whole = (self.filled(b("Unsqueeze", x, [axis]), result.ndim) for x in inputs)
                return b("Concat", *whole, axis=axis)
            case "dot_general":
                work = np.float32 if result.dtype == np.float32 else np.int32
                inputs = [converted(b, x, own, work) for x, own in zip(inputs, types, strict=True)]
                spelled = _spelled([each.ndim for each in shapes], *given["dimension_numbers"])
                return converted(b, b("Einsum", *inputs, equation=spelled), work, result.dtype)
            case _ if name in _REDUCTIONS and given["axes"]:
                return self._reduced(name, x, [2 + n for n in given["axes"]], result.dtype)
        return x

    def _transposed(self, x: str, order: Sequence[int]) -> str:
        return self._b("Transpose", x, perm=[0, 1, *(2 + n for n in order)])

    def _reduced(self, name: str, x: str, axes: list[int], dtype: Any) -> str:
        b = self._b
        if HELD_AS[dtype.name] is not np.float32:  # a sum must wrap around, and not saturate
            y = b(_REDUCTIONS[name], cast(b, x, np.int64), axes, keepdims=0)
            return converted(b, cast(b, y, np.int32), np.int32, dtype)
        y = b(_REDUCTIONS[name], x, axes, keepdims=0)
        if name == "reduce_sum":
            return y
        # ONNX Runtime's maximum passes over some NaNs.
        return b("Add", y, b("ReduceSum", b("Where", b("IsNaN", x), x, 0.0), axes, keepdims=0))


def _check(equation: Any) -> None:
    name = equation.primitive.name
    what = f"its function uses JAX's operation {name!r}"
    if name not in _KNOWN:
        raise NoOperatorError(what)
    *operands, result = (x.aval.dtype.name for x in [*equation.invars, equation.outvars[0]])
    if odd := [each for each in (*operands, result) if each not in HELD_AS]:
        raise NoOperatorError(f"{what} with {odd[0]}, in place of float32 or int32")
    # XLA rounds between such operations or not, as it sees fit.
    if result in ("float16", "bfloat16") and name not in _EXACT:
        raise NoOperatorError(f"{what} in {result}, in place of float32")


def _spelled(ranks: list[int], summed: Any, kept: Any) -> str:
    left, right = ascii_lowercase[: ranks[0]], [*ascii_lowercase[::-1][: ranks[1]]]
    for i, j in (*zip(*summed, strict=True), *zip(*kept, strict=True)):
        right[j] = left[i]
    own = [letter for letter in (*left, *right) if (letter in left) != (letter in right)]
    return f"...{left},...{''.join(right)}->...{''.join([*(left[i] for i in kept[0]), *own])}"
