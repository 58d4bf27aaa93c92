"""JAX's elementwise operations in ONNX's operators, with JAX's results at the extremes too.

Runtimes have their operators for few types. So a value is held as float32, int32 or bool, and one
of a narrower type is rounded or wrapped to that type whenever it is made.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from onnx import helper

from partition.to_onnx.builder import Builder

HELD_AS: dict[str, Any] = {
    **dict.fromkeys(["float32", "float16", "bfloat16"], np.float32),
    **dict.fromkeys(["int32", "int16", "int8", "uint16", "uint8"], np.int32),
    "bool": np.bool_,
}

_ALIKE = {
    **{name: name.capitalize() for name in ("abs", "add", "atan", "atanh", "ceil", "cos", "div")},
    **{name: name.capitalize() for name in ("erf", "exp", "floor", "log", "max", "min", "mul")},
    **{name: name.capitalize() for name in ("neg", "pow", "sign", "sin", "sqrt", "sub", "tanh")},
    **{name: f"Bitwise{name.capitalize()}" for name in ("and", "not", "or", "xor")},
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
}
_COMPARISONS = "eq", "lt", "le", "gt", "ge"
ELEMENTWISE = *_ALIKE, "select_n"


def cast(b: Builder, x: str, dtype: Any) -> str:
    return b("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def converted(b: Builder, x: str, old: Any, new: Any) -> str:
    """A value of the type `old` as one of the type `new`, each as it is held."""
    old, new = np.dtype(HELD_AS[np.dtype(old).name]), np.dtype(new)
    held = HELD_AS[new.name]
    if old.kind == "f" and new.kind in "iu":
        return _saturated(b, x, np.iinfo(new))
    x = x if old == held else cast(b, x, held)
    return x if new == held else cast(b, cast(b, x, new), held)


def elementwise(b: Builder, name: str, inputs: list[str], types: list[Any], result: Any) -> str:
    if name in ("and", "not", "or", "xor") and result == np.bool_:
        return b(name.capitalize(), *inputs)
    work = np.float32 if HELD_AS[types[0 if name == "pow" else -1].name] is np.float32 else np.int32
    if name == "select_n":
        which, y, *others = inputs[0], *(converted(b, x, types[1], work) for x in inputs[1:])
        for number, other in enumerate(others, 1):
            chosen = which if types[0] == np.bool_ else b("GreaterOrEqual", which, np.int32(number))
            y = b("Where", chosen, other, y)
        return converted(b, y, work, result)
    inputs = [converted(b, x, own, work) for x, own in zip(inputs, types, strict=True)]
    if name in _COMPARISONS:
        return b(_ALIKE[name], *inputs)
    y = _quotient(b, *inputs) if (name, work) == ("div", np.int32) else b(_ALIKE[name], *inputs)
    return converted(b, y, work, result)


def _saturated(b: Builder, x: str, limits: Any) -> str:
    """ONNX leaves open what becomes of a NaN, or of a float that the integers do not reach."""
    top = float(min(limits.max, 2**31 - 128))  # the last float32 that fits
    inside = b("Clip", b("Where", b("IsNaN", x), 0.0, x), float(limits.min), top)
    return b("Where", b("Greater", x, top), np.int32(limits.max), cast(b, inside, np.int32))


def _quotient(b: Builder, x: str, y: str) -> str:
    """XLA defines x / 0 and the least integer over −1, either of which would stop a runtime."""
    by_zero = b("Equal", y, np.int32(0))
    divisor = cast(b, b("Where", by_zero, np.int32(1), y), np.int64)
    quotient = cast(b, b("Div", cast(b, x, np.int64), divisor), np.int32)
    return b("Where", by_zero, np.int32(-1), quotient)


def _erfc(x: Array) -> Array:
    """erfc(z) = t·exp(−z²)·g(t) for t = 2 / (2 + z), where g is so smooth that a polynomial fits
    it to float32's last digit. Beyond z = 11 the result is 0."""
    nodes = np.linspace(2 / 13, 1, 200)
    g = [math.erfc(z := 2 / t - 2) * math.exp(z * z) / t for t in nodes]
    fit = np.polynomial.Polynomial.fit(nodes, g, 11, domain=[0, 1])
    t = 2 / (2 + abs(x))
    s = 2 * t - 1
    tail = jnp.exp(-x * x) * t * reduce(lambda y, c: y * s + c, fit.coef[::-1].tolist())
    return jnp.where(x < 0, 2 - tail, tail)


def _integer_pow(x: Array, y: int) -> Array:
    """By squaring. ONNX's power takes integers through floats."""
    if y < 2:
        return 1 / _integer_pow(x, -y) if y < 0 else x if y else jnp.ones_like(x)
    even = _integer_pow(x * x, y // 2)
    return even * x if y % 2 else even


# What ONNX lacks, in terms of what it has. The plain formulas of expm1, log1p and erfc would lose
# all digits of a small result, as does ONNX Runtime's own Sigmoid.
EXPANDED: dict[str, Callable[..., Array]] = {
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "erfc": _erfc,
    "expm1": lambda x: jnp.where(abs(x) < 0.5, jnp.tanh(x / 2) * (jnp.exp(x) + 1), jnp.exp(x) - 1),
    "integer_pow": _integer_pow,
    "log1p": lambda x: jnp.where(abs(x) < 0.5, 2 * lax.atanh(x / (2 + x)), jnp.log(1 + x)),
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),
    "ne": lambda x, y: ~lax.eq(x, y),
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "square": lambda x: x * x,
}
