"""How much an optimiser depends on the layout of its weights, judged from its traced step.

It is traced on the public shapes and on the stored ones. If the traces differ, or mix values in any
way but a norm, `adapters` shows it the public shapes.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import jax
import numpy as np
import optax

LOSS = jax.ShapeDtypeStruct((), np.float32)


class Dependence(IntEnum):
    NONE = 0  # it treats each value by itself
    NORMS = 1  # it also reads the loss, or takes norms of whole arrays, which no order changes
    LAYOUT = 2


_ELEMENTWISE = {
    *("abs", "add", "add_any", "and", "atan2", "cbrt", "ceil", "clamp", "convert_element_type"),
    *("copy", "cos", "div", "eq", "erf", "exp", "exp2", "expm1", "floor", "ge", "gt"),
    *("integer_pow", "is_finite", "le", "log", "log1p", "logistic", "lt", "max", "min", "mul"),
    *("name", "ne", "neg", "nextafter", "not", "or", "pow", "real", "reduce_precision", "round"),
    *("rsqrt", "select_n", "sign", "sin", "sqrt", "square", "stop_gradient", "sub", "tan"),
    *("tanh", "xor"),
}


def dependence(optimizer: optax.GradientTransformation, public: Any, given: Any) -> Dependence:
    """Of an optimiser that is `given` weights in other shapes than their `public` ones.

    One that looks at shapes in Python, as a mask or a mean does, has two different traces.
    """
    traced, shapes = trace(optimizer, public), _arrays(jax.tree.leaves(public))
    if not traces_alike(optimizer, traced, given) or _arrays(traced.consts) & shapes:
        return Dependence.LAYOUT
    read = {id(v) for equation in traced.eqns for v in equation.invars}
    least = Dependence.NORMS if id(traced.jaxpr.invars[-1]) in read else Dependence.NONE
    return max([least, *_dependences(traced.jaxpr, shapes)])


def trace(optimizer: optax.GradientTransformation, weights: Any) -> Any:
    def step(gradient: Any, weights: Any, loss: Any) -> Any:
        return optimizer.update(gradient, optimizer.init(weights), weights, value=loss)

    return jax.make_jaxpr(step)(weights, weights, LOSS)


def traces_alike(optimizer: optax.GradientTransformation, traced: Any, weights: Any) -> bool:
    """Whether it does on these weights what it was `traced` to do on those of other shapes."""
    try:
        other = trace(optimizer, weights)
    except Exception:  # it works on the first shapes alone
        return False
    return outline(traced) == outline(other)


def equations(jaxpr: Any) -> Iterator[Any]:
    """At any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from equations(inner)


def _arrays(values: Any) -> set[tuple[int, ...]]:
    """The shapes of those that are more than a single number."""
    return {x.shape for x in values if x.size > 1}


def inner_jaxprs(equation: Any) -> list[Any]:
    values = (x for p in equation.params.values() for x in (p if isinstance(p, tuple) else [p]))
    return [x for x in (getattr(x, "jaxpr", x) for x in values) if hasattr(x, "eqns")]


def outline(traced: Any) -> list[Any]:
    """Its operations, their wiring and its constants, without any shapes."""
    found: list[Any] = [np.asarray(x).tobytes() for x in traced.consts if not is_key(x)]
    waiting = [traced.jaxpr]
    for jaxpr in waiting:
        names: dict[Any, Any] = {v: i for i, v in enumerate(jaxpr.invars)}
        for equation in jaxpr.eqns:
            read = [_name(v, names) for v in equation.invars]
            if equation.primitive.name in ("broadcast_in_dim", "reshape", "squeeze"):
                names[equation.outvars[0]] = read[0]
                continue
            found.append((equation.primitive.name, read))
            names |= {v: (len(found), i) for i, v in enumerate(equation.outvars)}
            waiting += inner_jaxprs(equation)
        found.append([_name(v, names) for v in jaxpr.outvars])
    return found


def _name(variable: Any, names: dict[Any, Any]) -> Any:
    return repr(variable.val) if hasattr(variable, "val") else names.get(variable)


def is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _dependences(jaxpr: Any, shapes: set[tuple[int, ...]]) -> Iterator[Dependence]:
    """Of the operations that read or make an array of one of the weights' `shapes`."""
    written = [v for equation in jaxpr.eqns for v in equation.invars if hasattr(v, "val")]
    if _arrays(v.aval for v in (*jaxpr.constvars, *written)) & shapes:
        yield Dependence.LAYOUT  # an array of its own, such as a mask, is in the public order
    sizes: set[Any] = set()  # squares and absolute values, whose largest no zero can change
    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, equation.invars
        read, made = (_arrays(v.aval for v in each) for each in (operands, equation.outvars))
        squares = name == "mul" and operands[0] is operands[1]
        sums = name == "add" and all(not hasattr(v, "val") and v in sizes for v in operands)
        if squares or sums or name in ("abs", "square", "integer_pow"):
            sizes.update(equation.outvars)
        if name in ("jit", "cond", "while", "custom_jvp_call"):
            yield from (
                found for each in inner_jaxprs(equation) for found in _dependences(each, shapes)
            )
        elif (read | made) & shapes:
            if name == "broadcast_in_dim" or name in _ELEMENTWISE:
                yield Dependence.NONE if read <= made else Dependence.LAYOUT
            else:
                norm = name in ("reduce_sum", "reduce_max") and operands[0] in sizes
                whole = not made and (norm or name in ("reduce_and", "reduce_or"))
                yield Dependence.NORMS if whole else Dependence.LAYOUT
