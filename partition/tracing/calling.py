"""Calls a jaxpr on a mesh. Its derivatives are taken first, and are then split themselves, so
they follow the user's own rules."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from partition.hardware.presets import Hardware
from partition.kernels.forms import linear
from partition.kernels.tangents import moves, with_tangent
from partition.runtime.mesh.devices import PART, REPLICA, along, hardware_here
from partition.tracing.function import Function, is_readable, is_traced
from partition.tracing.lowering.program import AnyMesh
from partition.tracing.reading.code import Equation
from partition.tracing.reading.reader import obstacle

_hardware = cache(hardware_here)


def abstract(x: Any) -> Any:
    """Without a sharding, which would change the trace. JAX reports what is not an array."""
    if not isinstance(x, jax.Array | jax.ShapeDtypeStruct | np.ndarray):
        return x
    like = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
    return jax.ShapeDtypeStruct(like.shape, like.dtype, weak_type=like.weak_type)


def _floating(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


class Flat:
    """A function from a list of arrays to a list of arrays."""

    def __init__(self, closed: Any) -> None:
        self.closed = closed
        self._functions: dict[tuple[Any, ...], Function] = {}
        self._derivatives: dict[tuple[int, ...], Flat] = {}

    @classmethod
    def of(cls, function: Callable[..., Any], likes: Sequence[Any]) -> "Flat":
        types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in likes)
        return cls(jax.make_jaxpr(function)(*types))

    @classmethod
    def hoisted(cls, closed: Any) -> "Flat":
        """With the constants as its first arguments."""
        count, run = len(closed.consts), partial(jax.core.eval_jaxpr, closed.jaxpr)
        return cls.of(lambda *xs: run(xs[:count], *xs[count:]), [*closed.consts, *closed.in_avals])

    @cached_property
    def obstacle(self) -> Equation | None:
        return obstacle(self.closed.jaxpr)

    def function(
        self, arguments: Sequence[Any], devices: int, hardware: Hardware | None = None
    ) -> Function:
        readable, hardware = [*map(is_readable, arguments)], hardware or _hardware()
        if (key := (devices, hardware, *readable)) not in self._functions:
            self._functions[key] = Function(self.closed, readable, devices, hardware)
        return self._functions[key]

    def __call__(
        self,
        mesh: AnyMesh,
        arguments: Sequence[Any],
        donated: Sequence[bool] = (),
        stacked: Sequence[bool] = (),
    ) -> list[Any]:
        """Arguments that are `stacked` have a first axis for the mesh's replicas. If any does, so
        do the results."""
        if not (traced := [i for i, x in enumerate(arguments) if is_traced(x)]):
            return self._run(mesh, arguments, donated, stacked)
        # A backward pass reads them later, when the caller may have changed them.
        arguments = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]

        def every(values: Sequence[Any]) -> list[Any]:
            return [*(dict(enumerate(arguments)) | dict(zip(traced, values, strict=True))).values()]

        def tangent(results: Any, values: Any, tangents: Any) -> list[Any]:
            moving = {i: t for i, t in zip(traced, tangents, strict=True) if moves(t)}
            order, floating = sorted(moving), [y for y in results if _floating(y)]
            flags = stacked or [False] * len(arguments)

            def forward(ts: Any, _: Any, *values: Any) -> list[Any]:
                given = [*every(values), *ts], (), [*flags, *(flags[i] for i in order)]
                return self.derivative(order, backward=False)(mesh, *given)

            def backward(cts: Any, _: Any, *values: Any) -> list[Any]:
                given = [*every(values), *cts], (), [*flags, *[any(flags)] * len(cts)]
                found = self.derivative(order, backward=True)(mesh, *given)
                return [
                    x.sum(0) if any(flags) > flags[i] else x
                    for i, x in zip(order, found, strict=True)
                ]

            like = partial(jax.tree.map, jnp.zeros_like, floating)
            # If the results are not used, only this tells an outer `jit` which devices it needs.
            devices = jax.lax.with_sharding_constraint(np.int32(0), along(mesh, None))
            own = [moving[i] for i in order]
            found = iter(linear(forward, backward, own, devices, *values, like=like))
            return [next(found) if _floating(y) else np.zeros(y.shape, jax.float0) for y in results]

        call = with_tangent(tangent)(lambda *values: self._run(mesh, every(values), (), stacked))
        return call(*(arguments[i] for i in traced))

    def _run(
        self,
        mesh: AnyMesh,
        arguments: Sequence[Any],
        donated: Sequence[bool],
        stacked: Sequence[bool],
    ) -> list[Any]:
        if any(stacked):
            axes = [0 if flag else None for flag in stacked]
            each = jax.vmap(lambda *xs: self._run(mesh, xs, (), ()), axes, spmd_axis_name=REPLICA)
            return each(*arguments)
        if self.obstacle:
            return jaxpr_as_fun(self.closed)(*arguments)
        cut = self.function(arguments, mesh.shape[PART]).cut(arguments, runs=True)
        return cut.runner(mesh, arguments, donated or [False] * len(arguments))(arguments)

    def derivative(self, moving: Sequence[int], backward: bool) -> "Flat":
        """It takes the arguments, and then the tangents of those that are `moving`, or else the
        cotangents of the floating results."""
        inputs, count = self.closed.in_avals, len(self.closed.in_avals)

        def derive(*xs: Any) -> Any:
            def floating(*own: Any) -> list[Any]:
                given = dict(enumerate(xs[:count])) | dict(zip(moving, own, strict=True))
                return [y for y in jaxpr_as_fun(self.closed)(*given.values()) if _floating(y)]

            own, others = [xs[i] for i in moving], [*xs[count:]]
            return (
                jax.vjp(floating, *own)[1](others)
                if backward
                else jax.jvp(floating, own, others)[1]
            )

        if (key := (backward, *moving)) not in self._derivatives:
            outputs = [y for y in self.closed.out_avals if _floating(y)]
            more = outputs if backward else [inputs[i] for i in moving]
            self._derivatives[key] = Flat.of(derive, [*inputs, *more])
        return self._derivatives[key]
