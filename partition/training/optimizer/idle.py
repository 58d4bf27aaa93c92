"""What an optimiser does where no gradient arrives: in padding, and in rows that no batch touches.

Its traced step is followed at one such place. A value there is a known number, a state that was
passed through, or unknown. That holds for every step, which no trial run could show. Unknown values
are taken to be finite, so that zero times any of them is zero.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from partition.training.optimizer.dependence import LOSS, inner_jaxprs
from partition.training.optimizer.lazy import mark_of
from partition.training.optimizer.states import place_of

Known = np.generic | str | None  # a number, a name for an unknown one, or unknown

_SPOILT = "changed by a sum that the place has entered"
_ZERO = np.float32(0)
_PASSED_ON = "broadcast_in_dim", "conj", "copy", "name", "real", "reshape", "squeeze"
_CALLS, _COMPARISONS = ("jit", "custom_jvp_call"), ("gt", "ge", "lt", "le", "eq", "ne")
_NEUTRAL = {"reduce_sum": 0, "reduce_max": 0, "reduce_or": 0, "reduce_and": 1}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "add", "sign", "sqrt", "square", "tanh")},
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "pow": np.power, "rsqrt": lambda x: x**-0.5},
    **{"gt": np.greater, "ge": np.greater_equal, "lt": np.less, "le": np.less_equal},
    **{"eq": np.equal, "ne": np.not_equal, "is_finite": np.isfinite},
    **{"and": np.logical_and, "or": np.logical_or, "not": np.logical_not},
}


class _Choice(NamedTuple):
    """A value for each outcome of a named comparison. Optax's `safe_norm` takes a norm of ones,
    but only where it does not use the result."""

    condition: str
    cases: tuple[Known, ...]


def ignores_padding(optimizer: optax.GradientTransformation, weights: Any) -> bool:
    """Whether values with zero for their weight and gradient stay out of every norm."""
    leaves = jax.tree.leaves(weights)
    zeros, follower = [_ZERO] * len(leaves), _Follower({x.shape for x in leaves})
    found = follower.outputs(jax.make_jaxpr(optimizer.init)(weights), zeros)
    step, before = _step(optimizer, weights)[0], None
    state = [_either(x, _ZERO) for x in found]  # a checkpoint brings its padding back as zeros
    while state != before and _SPOILT not in found:
        found = follower.outputs(step, [*zeros, *state, *zeros, None])
        before, state = state, [*map(_either, state, found[len(leaves) :])]
    return _SPOILT not in found


class IdleRows(NamedTuple):
    """What an optimiser does with the rows of a kernel that have no gradient."""

    measures: bool  # in a norm
    moves: bool  # them or their state


def idle_rows(optimizer: optax.GradientTransformation, weights: Any, layer: str) -> IdleRows:
    """No other weight may have the shape of that layer's kernel."""
    shape, (step, state) = weights[layer]["kernel"].shape, _step(optimizer, weights)

    def own(tree: Any) -> list[bool]:
        leaves = jax.tree.leaves_with_path(tree)
        return [place_of(path) == (layer, "kernel") and x.shape == shape for path, x in leaves]

    gradient = [_ZERO if is_own else None for is_own in own(weights)]
    kept = [f"state {i}" if is_own else None for i, is_own in enumerate(own(state))]
    follower = _Follower({shape}, mark_of(layer))
    found = follower.outputs(step, [*gradient, *kept, *[None] * len(gradient), None])
    pairs = zip([*gradient, *kept], found, strict=True)
    return IdleRows(_SPOILT in found, any(x is not None and x != y for x, y in pairs))


def _step(optimizer: optax.GradientTransformation, weights: Any) -> tuple[Any, Any]:
    """The trace of an update from any state, and that state."""

    def update(gradient: Any, state: Any, weights: Any, loss: Any) -> Any:
        return optimizer.update(gradient, state, weights, value=loss)

    state = jax.eval_shape(optimizer.init, weights)
    return jax.make_jaxpr(update)(weights, state, weights, LOSS), state


class _Follower:
    """The place is in the arrays of the `shapes`. `untouched` names a mark that is false there."""

    def __init__(self, shapes: Collection[tuple[int, ...]], untouched: str | None = None) -> None:
        self._shapes, self._untouched = shapes, untouched
        self._calls = itertools.count()

    def outputs(self, traced: Any, given: Sequence[Known]) -> list[Known]:
        return [*map(_either, self._follow(traced, given))]

    def _follow(self, traced: Any, given: Sequence[Any]) -> list[Any]:
        jaxpr, call = getattr(traced, "jaxpr", traced), next(self._calls)
        values = dict(zip(jaxpr.invars, given, strict=True))
        constants = map(_number, getattr(traced, "consts", ()))
        values |= dict(zip(jaxpr.constvars, constants, strict=False))

        def read(variable: Any) -> Any:
            return _number(variable.val) if hasattr(variable, "val") else values.get(variable)

        origins: dict[int, Any] = {}  # of the variables that are others in another shape
        for equation in jaxpr.eqns:
            name = equation.primitive.name
            results = self._results(equation, [*map(read, equation.invars)])
            sources = [origins.get(id(v), getattr(v, "val", id(v))) for v in equation.invars]
            if name in _PASSED_ON:
                origins[id(equation.outvars[0])] = sources[0]
            elif name in _COMPARISONS and results[0] is None and equation.outvars[0].aval.size == 1:
                results = [f"{name} of {sources} in call {call}"]
            values |= dict(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _results(self, equation: Any, operands: list[Any]) -> list[Any]:
        name, inner = equation.primitive.name, inner_jaxprs(equation)
        if name in _CALLS:
            return self._follow(inner[0], operands)
        if name == "cond" and _either(operands[0]) is not _SPOILT:
            branches = (self._follow(branch, operands[1:]) for branch in inner)
            return [_either(*each) for each in zip(*branches, strict=True)]
        if inner or len(equation.outvars) != 1:
            found = [x for each in inner for x in self.outputs(each, [None] * len(each.invars))]
            return [_either(None, *operands, *found)] * len(equation.outvars)
        named = isinstance(operands[0], str) and operands[0] is not _SPOILT if operands else False
        if name == "select_n" and named and len(operands) == 3:
            cases = (_case(x, operands[0], i) for i, x in enumerate(operands[1:]))
            return [_choice(operands[0], *cases)]
        for condition in (x.condition for x in operands if isinstance(x, _Choice)):
            each = ([_case(x, condition, i) for x in operands] for i in range(2))
            return [_choice(condition, *(self._results(equation, own)[0] for own in each))]
        if name == "name" and equation.params["name"] == self._untouched:
            return [np.False_]
        if name in _NEUTRAL and equation.invars[0].aval.shape in self._shapes:
            return [None if _is(operands[0], _NEUTRAL[name]) else _SPOILT]
        return [_SPOILT if _SPOILT in operands else _result(equation, operands)]


def _result(equation: Any, operands: list[Any]) -> Known:
    name, known = equation.primitive.name, all(isinstance(x, np.generic) for x in operands)
    if name in _PASSED_ON:
        return operands[0]
    if name == "select_n":
        which, *cases = operands
        return cases[int(which)] if isinstance(which, np.generic) else _either(*cases)
    if name == "convert_element_type":
        same = equation.invars[0].aval.dtype == equation.outvars[0].aval.dtype
        return operands[0] if same else _number(operands[0], equation.outvars[0].aval.dtype)
    if name == "integer_pow":
        name, operands = "pow", [*operands, np.float32(equation.params["y"])]
    if known and name in _FUNCTIONS and equation.outvars[0].aval.dtype in (bool, np.float32):
        with np.errstate(all="ignore"):
            return _FUNCTIONS[name](*operands)
    if name in ("add", "sub", "mul", "div") and not known:
        a, b = operands
        if name in ("add", "sub"):
            return a if _is(b, 0) else b if name == "add" and _is(a, 0) else None
        if _is(a, 0) or (name == "mul" and _is(b, 0)):
            return _ZERO
    return None


def _number(x: Any, dtype: Any = None) -> Known:
    if x is None or isinstance(x, str) or np.size(x) != 1:
        return None
    if jax.dtypes.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key):
        return None
    with np.errstate(all="ignore"):
        number = np.asarray(x).astype(dtype or np.asarray(x).dtype).ravel()[0]
        return number if isinstance(number, np.bool_ | np.integer) else np.float32(number)


def _is(value: Known, number: float) -> bool:
    return isinstance(value, np.generic) and bool(value == number)


def _either(*values: Any) -> Known:
    """What is known of a value that is one of these."""
    first, *others = (y for x in values for y in (x.cases if isinstance(x, _Choice) else [x]))
    if _SPOILT in (first, *others):
        return _SPOILT
    return first if all(x == first for x in others) else None


def _choice(condition: str, *cases: Any) -> _Choice | Known:
    plain = tuple(map(_either, cases))
    return plain[0] if plain[0] == plain[1] else _Choice(condition, plain)


def _case(value: Any, condition: str, outcome: int) -> Known:
    chosen = isinstance(value, _Choice) and value.condition == condition
    return value.cases[outcome] if chosen else _either(value)
