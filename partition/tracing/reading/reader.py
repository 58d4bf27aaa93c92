"""Reads a jaxpr. No derivative is taken of what is read, so custom derivatives are only calls."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params
from jax.interpreters import partial_eval

from partition.tracing.reading.code import Body, Equation, Var
from partition.tracing.reading.folding import Folder
from partition.tracing.reading.rewrites import rewritten

_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
_ON_MESHES = {"shard_map", "custom_partitioning", "reshard"}

Calls = tuple[Any, ...]


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.extended)


def is_index(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.integer) or dtype == jnp.bool


def obstacle(jaxpr: Any) -> Equation | None:
    """An operation that must happen exactly once, or that uses several devices itself."""

    def search(jaxpr: Any, calls: Calls) -> Iterator[Equation]:
        for e in jaxpr.eqns:
            for inner in jaxprs_in_params(e.params) if e.primitive.name not in _ON_MESHES else ():
                yield from search(inner, (e.source_info, *calls))
            if e.effects or e.primitive.name in _ON_MESHES:
                yield Equation(e.primitive.name, [], [], (e.source_info, *calls))

    return next(search(jaxpr, ()), None)


class Reader:
    """`body.inputs` are the arguments, and then the arrays that the function closes over."""

    def __init__(self, closed: Any, readable: Sequence[bool]) -> None:
        self._equations: list[Equation] = []
        self._constants: dict[Any, Var] = {}
        self._folded: dict[Any, Equation] = {}
        self.fold = Folder()
        pairs = enumerate(zip(closed.in_avals, readable, strict=True))
        inputs = [Var(x.shape, x.dtype, 1 << i if known else None) for i, (x, known) in pairs]
        jaxpr = closed.jaxpr
        live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
        outputs = self._inline(live, inputs, (), closed.consts)
        self.body = Body([*inputs, *self._constants.values()], self._equations, outputs)

    def _constant(self, value: Any, aval: Any) -> Var:
        plain = not aval.shape and not is_key(aval.dtype) and not isinstance(value, jax.Array)
        key = (repr(value), aval.dtype) if plain else id(value)
        origin = None if is_key(aval.dtype) else 0
        return self._constants.setdefault(key, Var(aval.shape, aval.dtype, origin, value))

    def _inline(self, called: Any, inputs: Any, calls: Calls, consts: Any = None) -> list[Var]:
        jaxpr = getattr(called, "jaxpr", called)
        consts = getattr(called, "consts", ()) if consts is None else consts
        own = zip(jaxpr.constvars, consts, strict=True)
        known = {x: self._constant(value, x.aval) for x, value in own}
        known |= zip(jaxpr.invars, inputs, strict=True)

        def read(x: Any) -> Var:
            return self._constant(x.val, x.aval) if isinstance(x, Literal) else known[x]

        for e in jaxpr.eqns:
            outputs = [Var(x.aval.shape, x.aval.dtype) for x in e.outvars]
            params = e.params | dict.fromkeys(e.params.keys() & {"sharding", "out_sharding"})
            given = [*map(read, e.invars)], outputs, (e.source_info, *calls), e.primitive, params
            known |= zip(e.outvars, self._read(Equation(e.primitive.name, *given)), strict=True)
        return [*map(read, jaxpr.outvars)]

    def _read(self, e: Equation) -> Sequence[Var]:
        if not any(x.size or is_key(x.dtype) for x in e.outputs):  # as in a padding of no width
            return [self._constant(np.zeros(x.shape, x.dtype), x) for x in e.outputs]
        if e.name in _CALLS:
            apart = e.params.get("differentiated") and e.params["prevent_cse"]
            inputs = self._barrier(e) if apart else e.inputs
            return self._inline(e.params[_CALLS[e.name]], inputs, e.calls)
        if e.name == "optimization_barrier":
            return self._barrier(e)
        if function := rewritten(e, self.fold):
            traced = jax.make_jaxpr(function)(*(x.type for x in e.inputs))
            return self._inline(traced, e.inputs, e.calls)
        origins: list[Any] = [x.origin for x in e.inputs]
        foreign = "callback" in e.name or e.name == "ffi_call"
        if None in origins or foreign or any(is_key(x.dtype) for x in e.outputs):
            {"scan": self._scan, "while": self._while, "cond": self._cond}.get(e.name, id)(e)
        else:
            key = e.name, *e.inputs, *e.params.items()
            if (first := self._folded.setdefault(key, e)) is not e:
                return first.outputs
            for x in e.outputs:
                x.origin = reduce(or_, origins, 0)
        for x in e.outputs:
            x.equation = e
        self._equations.append(e)
        return e.outputs

    def _barrier(self, e: Equation) -> list[Var]:
        """It keeps the compiler from merging a recomputed value with the first one."""
        data = [x for x in dict.fromkeys(e.inputs) if x.origin is None]
        after = {x: Var(x.shape, x.dtype) for x in data}
        barrier = Equation("barrier", data, [*after.values()], e.calls)
        barrier.ties = [_tie(e, [x], [y]) for x, y in after.items()]
        self._equations += [barrier] * bool(data)
        return [after.get(x, x) for x in e.inputs]

    def _body(self, e: Equation, jaxpr: Any, shared: Any, own: Any = None) -> Body:
        if own is None:
            own = [Var(x.shape, x.dtype) for x in jaxpr.in_avals[len(shared) :]]
        around, folded = self._equations, self._folded
        self._equations, self._folded = [], dict(folded)
        outputs = self._inline(jaxpr, [*shared, *own], e.calls)
        body = Body(own, self._equations, outputs)
        self._equations, self._folded = around, folded
        return body

    def _scan(self, e: Equation) -> None:
        """Its ties are for the carried values, then the sequences, and then the stacked results."""
        jaxpr = e.params["jaxpr"]
        # A sequence has one more axis outside the body than inside.
        carried = sum(x.shape == y.shape for x, y in zip(e.outputs, jaxpr.out_avals, strict=True))
        shared = sum(x.shape == y.shape for x, y in zip(e.inputs, jaxpr.in_avals, strict=True))
        body = self._body(e, jaxpr, e.inputs[: shared - carried])
        e.inputs, e.bodies = e.inputs[shared - carried :], [body]
        e.params = e.params | {"carried": carried}
        ends = (
            [*zip(e.inputs, body.inputs, strict=True)],
            [*zip(body.outputs, e.outputs, strict=True)],
        )
        e.ties = [
            _tie(e, [a, c], [b, d])
            for (a, b), (c, d), _ in zip(*ends, range(carried), strict=False)
        ]
        e.ties += [_tie(e, [a], [b]) for each in ends for a, b in each[carried:]]

    def _while(self, e: Equation) -> None:
        p = e.params
        if p["cond_jaxpr"].out_avals[0].shape:  # under vmap, each example has its own condition
            return
        first, second = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
        body = self._body(e, p["body_jaxpr"], e.inputs[first:second])
        test = self._body(e, p["cond_jaxpr"], e.inputs[:first], body.inputs)
        e.inputs, e.bodies = e.inputs[second:], [test, body]
        ends = zip(e.inputs, body.outputs, body.inputs, e.outputs, strict=True)
        e.ties = [_tie(e, each[:2], each[2:]) for each in ends]

    def _cond(self, e: Equation) -> None:
        if e.params.get("branches_platforms"):
            return
        for number, branch in enumerate(e.params["branches"]):
            shared = (self._in_branch(x, e.inputs[0], number) for x in e.inputs[1:])
            e.bodies = [*e.bodies, self._body(e, branch, shared, [])]
        e.inputs = e.inputs[:1]
        e.ties = [_tie(e, [x.outputs[i] for x in e.bodies], [y]) for i, y in enumerate(e.outputs)]

    def _in_branch(self, x: Var, index: Var, number: int) -> Var:
        """A backward pass gets its indices from the forward pass's branch of the same number."""
        e = x.equation
        if not (e and e.name == "cond" and e.bodies and e.inputs[0] is index and is_index(x.dtype)):
            return x
        own = e.bodies[number].outputs[e.outputs.index(x)]
        return x if own.origin is None else self._again(own)

    def _again(self, x: Var) -> Var:
        if not (e := x.equation) or self._folded.get((e.name, *e.inputs, *e.params.items())) is e:
            return x
        outputs = [Var(y.shape, y.dtype) for y in e.outputs]
        copy = replace(e, inputs=[*map(self._again, e.inputs)], outputs=outputs)
        return self._read(copy)[e.outputs.index(x)]


def _tie(e: Equation, inputs: Sequence[Var], outputs: Sequence[Var]) -> Equation:
    return Equation("tie", inputs, outputs, e.calls, params={"of": e.name})
