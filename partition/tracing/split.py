"""`pt.split`, which takes the place of `jax.jit`."""

import inspect
import reprlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial, update_wrapper
from types import MethodType
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh

from partition.errors import UsageError, whole_number
from partition.hardware.presets import Hardware, as_hardware, platform_of
from partition.planning.settings import MOST_DEVICES
from partition.runtime.mesh.absent import absent_mesh
from partition.runtime.mesh.devices import PART, hardware_here, part_mesh
from partition.runtime.mesh.processes import compile_alike
from partition.tracing.blocks import has_large_rows
from partition.tracing.calling import Flat, abstract
from partition.tracing.function import is_traced
from partition.tracing.plans import SplitPlan

_KEPT_TRACES = 32


class _Call(NamedTuple):
    flat: Flat
    arguments: list[Any]
    donated: list[bool]
    results: Any  # the structure of their tree


class _LargeError(Exception):
    """On one device, a function may be worth running in blocks."""


class Split:
    """A function that runs on several devices. Make one with `pt.split`."""

    def __init__(
        self,
        function: Callable[..., Any],
        devices: int | None,
        hardware: Hardware | None,
        static: tuple[tuple[int, ...], tuple[str, ...]],
        donate_argnums: int | Sequence[int],
    ) -> None:
        update_wrapper(self, function, updated=())
        self._devices, self._hardware, self._static = devices, hardware, static
        options = {"static_argnums": static[0], "static_argnames": static[1]}
        self._jitted = jax.jit(function, donate_argnums=donate_argnums, **options)  # type: ignore[call-overload]
        self._flat = lru_cache(_KEPT_TRACES)(Flat)

        def alone(*args: Any, **kwargs: Any) -> Any:
            """JAX traces it only for new shapes, so other calls cost what those of `jit` do."""
            if has_large_rows(self._jitted.trace(*args, **kwargs).jaxpr.jaxpr, hardware_here()):
                raise _LargeError
            return self._jitted(*args, **kwargs)

        alone = update_wrapper(alone, function, updated=())
        self._alone = jax.jit(alone, donate_argnums=donate_argnums, **options)  # type: ignore[call-overload]

    @property
    def devices(self) -> int:
        return self._devices or jax.device_count()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.devices == 1 and self._alone:
            try:
                return self._alone(*args, **kwargs)
            except _LargeError:
                self._alone = None
        mesh, call = part_mesh(self.devices), self._trace(args, kwargs)
        # Under a mesh of the user's own, a trace is bound to that mesh's devices.
        meshed = not jax.sharding.get_abstract_mesh().empty
        if self._is_plain(call, None) or (meshed and any(map(is_traced, call.arguments))):
            return self._jitted(*args, **kwargs)
        compile_alike()
        with ExitStack() as stack:
            if meshed:
                stack.enter_context(jax.core.eval_context())
                stack.enter_context(jax.set_mesh(None))
            return call.results.unflatten(call.flat(mesh, call.arguments, call.donated))

    def plan(self, *args: Any, **kwargs: Any) -> SplitPlan:
        """How a call with these arguments is split, and what it costs. It needs no devices, and
        floating arguments may be `jax.ShapeDtypeStruct`s."""
        call, name = self._trace(args, kwargs), getattr(self, "__name__", "function")
        hardware = self._hardware or hardware_here()
        return SplitPlan(name, [call[:3]], self.devices, hardware)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program, for the compiler's figures. Its `hardware` need not be there."""
        call, platform = self._trace(args, kwargs), jax.default_backend()
        wanted = platform_of(self._hardware) if self._hardware else platform
        if call.flat.obstacle or (wanted == platform and self._is_plain(call, self._hardware)):
            return self._jitted.trace(*args, **kwargs).lower()
        mesh: Any = AbstractMesh((self.devices,), (PART,))
        if self._hardware and wanted != platform:
            mesh = absent_mesh(self._hardware, self.devices) or mesh
        elif self.devices <= jax.device_count():
            mesh = part_mesh(self.devices)
        cut = call.flat.function(call.arguments, self.devices, self._hardware).cut(call.arguments)
        traced = cut.runner(mesh, call.arguments, call.donated).trace()
        return traced.lower(lowering_platforms=(wanted.replace("gpu", "cuda"),))

    def _is_plain(self, call: _Call, hardware: Hardware | None) -> bool:
        """Whether it runs as under `jax.jit`."""
        if call.flat.obstacle or self.devices > 1:
            return bool(call.flat.obstacle)
        return not call.flat.function(call.arguments, 1, hardware).blocks

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        numbers = {i % len(args) for i in self._static[0] if -len(args) <= i < len(args)}
        dynamic = (
            {i: x for i, x in enumerate(args) if i not in numbers},
            {name: x for name, x in kwargs.items() if name not in self._static[1]},
        )
        leaves, tree = jax.tree.flatten(dynamic)

        def call(function: Callable[..., Any], *leaves: Any) -> Any:
            by_position, by_name = jax.tree.unflatten(tree, leaves)
            return function(*(dict(enumerate(args)) | by_position).values(), **kwargs | by_name)

        types = [*map(abstract, leaves)]
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            traced = call(self._jitted.trace, *types)
        if len(traced.jaxpr.in_avals) > len(leaves):  # it closes over values that are being traced
            closed = jax.make_jaxpr(partial(call, self._jitted))(*types)
            flat, leaves = Flat.hoisted(closed), [*closed.consts, *leaves]
            return _Call(flat, leaves, [False] * len(leaves), traced.out_tree)
        donated = [x.donated for x in jax.tree.leaves(traced.args_info)]
        return _Call(self._flat(traced.jaxpr), leaves, donated, traced.out_tree)


def split(
    function: Callable[..., Any] | None = None,
    devices: int | None = None,
    *,
    hardware: Hardware | str | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Sequence[int] = (),
) -> Any:
    """Like `jax.jit`, but the work is split across `devices`, by default all, by its connectivity.

    The result takes and gives the same trees of arrays, and has the methods `plan` and `lower`.
    `hardware` is what those two describe, by default the devices that are present.

    >>> import jax.numpy as jnp
    >>> smooth = split(lambda u: (u[2:] + u[:-2]) / 2, devices=2)
    >>> smooth.plan(jnp.zeros(1000)).summary()["needed_bytes"]
    8
    """
    if devices is not None:
        devices = whole_number("split: devices", devices, most=MOST_DEVICES)
    target = None if hardware is None else as_hardware(hardware)

    def decorate(function: Callable[..., Any]) -> Split:
        if not callable(function):
            raise UsageError(
                f"split: function is {reprlib.repr(function)}; give the function itself, as in "
                "pt.split(f, devices=8), or write @pt.split(devices=8) above it"
            )
        static = _static(function, static_argnums, static_argnames)
        return Split(function, devices, target, static, donate_argnums)

    return decorate if function is None else decorate(function)


def _static(function: Any, numbers: Any, names: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """As in JAX, an argument that is static by position is so by name too, and the reverse."""
    numbers = (numbers,) if isinstance(numbers, int) else tuple(numbers or ())
    names = (names,) if isinstance(names, str) else tuple(names or ())
    if bool(numbers) == bool(names):
        return numbers, names
    parameters = enumerate(inspect.signature(function).parameters.values())
    both = {i: x.name for i, x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD}
    return (
        numbers or tuple(i for i in both if both[i] in names),
        names or tuple(both[i] for i in numbers if i in both),
    )
