"""Translates an activation or a `Map`'s function, from the operations that JAX traces.

The function sees one row. In ONNX each of its values has two more axes in front, for the examples
and the sites, which are of size 1 for a constant.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from string import ascii_lowercase
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from onnx import helper

from partition.to_onnx.builder import Builder

_ALIKE = {
    **{name: name.capitalize() for name in ("abs", "add", "and", "atan", "ceil", "cos", "div")},
    **{name: name.capitalize() for name in ("erf", "exp", "floor", "log", "max", "min", "mul")},
    **{name: name.capitalize() for name in ("neg", "not", "or", "pow", "sign", "sin", "sqrt")},
    **{"sub": "Sub", "tanh": "Tanh", "logistic": "Sigmoid", "eq": "Equal", "lt": "Less"},
    **{"le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
    **{"copy": "Identity", "stop_gradient": "Identity"},
}
_COMPOSED: dict[str, Callable[..., str]] = {
    "clamp": lambda b, low, x, high: b("Min", b("Max", x, low), high),
    "erfc": lambda b, x: b("Sub", 1.0, b("Erf", x)),
    "expm1": lambda b, x: b("Sub", b("Exp", x), 1.0),
    "log1p": lambda b, x: b("Log", b("Add", x, 1.0)),
    "ne": lambda b, x, y: b("Not", b("Equal", x, y)),
    "rsqrt": lambda b, x: b("Reciprocal", b("Sqrt", x)),
    "select_n": lambda b, which, no, yes: b("Where", which, yes, no),
    "square": lambda b, x: b("Mul", x, x),
}
_REDUCTIONS = {f"reduce_{name}": f"Reduce{name.capitalize()}" for name in ("max", "min", "sum")}
_CALLS = "jit", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"


class NoOperatorError(Exception):
    pass


def of_rows(b: Builder, function: Any, inputs: Sequence[str], features: Sequence[int]) -> str:
    """For `inputs` of [example, site, feature], each with that many features."""

    def row(*rows: jax.Array) -> jax.Array:
        return jax.numpy.asarray(function(*rows), np.float32).reshape(-1)

    traced = jax.make_jaxpr(row)(*(jax.ShapeDtypeStruct((n,), np.float32) for n in features))
    rows = _Rows(b, inputs[0])
    return rows.filled(rows.run(traced, inputs)[0], 1)


class _Rows:
    def __init__(self, builder: Builder, like: str) -> None:
        self._b, self._like = builder, like

    def run(self, traced: Any, inputs: Sequence[str]) -> list[str]:
        jaxpr = getattr(traced, "jaxpr", traced)
        constants = map(self._constant, getattr(traced, "consts", ()))
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(x: Any) -> str:
            if isinstance(x, Literal):
                return self._constant(np.asarray(x.val, x.aval.dtype))  # type: ignore[attr-defined]
            return values[x]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [*map(read, equation.invars)])
            results = [results] if isinstance(results, str) else results
            values.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def filled(self, x: str, rank: int) -> str:
        """With all examples and sites."""
        b = self._b
        return b("Expand", x, b("Concat", b("Shape", self._like, end=2), [1] * rank, axis=0))

    def _constant(self, value: Any) -> str:
        return self._b.constant(np.asarray(value)[None, None])

    def _shaped(self, x: str, shape: Sequence[int]) -> str:
        return self._b.reshape(x, 0, *shape)

    def _equation(self, equation: Any, inputs: list[str]) -> str | list[str]:
        b, name, given = self._b, equation.primitive.name, equation.params
        if name in _CALLS:
            return self.run(given.get("jaxpr") or given["call_jaxpr"], inputs)
        result, ranks = equation.outvars[0].aval, [x.aval.ndim for x in equation.invars]
        if name in _ALIKE or name in _COMPOSED:  # where a scalar may stand beside an array
            pairs = zip(inputs, ranks, strict=True)
            inputs = [
                x if n == result.ndim else self._shaped(x, [1] * result.ndim) for x, n in pairs
            ]
            return b(_ALIKE[name], *inputs) if name in _ALIKE else _COMPOSED[name](b, *inputs)
        if name == "iota":
            return self._constant(np.indices(result.shape, result.dtype)[given["dimension"]])
        x = inputs[0]
        match name:
            case "integer_pow":
                return b("Pow", x, float(given["y"]))
            case "convert_element_type":
                return b("Cast", x, to=helper.np_dtype_to_tensor_dtype(result.dtype))
            case "reshape" | "squeeze" if name == "squeeze" or not given["dimensions"]:
                return self._shaped(x, result.shape)
            case "broadcast_in_dim":
                sizes = zip(
                    given["broadcast_dimensions"], equation.invars[0].aval.shape, strict=True
                )
                own = dict(sizes)
                x = self._shaped(x, [own.get(axis, 1) for axis in range(result.ndim)])
                return b("Expand", x, [1, 1, *result.shape])
            case "transpose":
                return b("Transpose", x, perm=[0, 1, *(2 + n for n in given["permutation"])])
            case "slice":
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
                return b("Einsum", *inputs, equation=_spelled(ranks, *given["dimension_numbers"]))
            case _ if name in _REDUCTIONS:
                last_first = sorted(given["axes"], reverse=True)
                return reduce(
                    lambda y, n: b(_REDUCTIONS[name], y, [2 + n], keepdims=0), last_first, x
                )
        raise NoOperatorError(f"its function uses JAX's operation {name!r}")


def _spelled(ranks: list[int], summed: Any, kept: Any) -> str:
    left, right = ascii_lowercase[: ranks[0]], [*ascii_lowercase[::-1][: ranks[1]]]
    for i, j in (*zip(*summed, strict=True), *zip(*kept, strict=True)):
        right[j] = left[i]
    own = [letter for letter in (*left, *right) if (letter in left) != (letter in right)]
    return f"...{left},...{''.join(right)}->...{''.join([*(left[i] for i in kept[0]), *own])}"
