"""Traced code, with its calls inlined. A loop's body reads the values around it directly."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax

_LIBRARY = re.compile(r"[\\/](site|dist)-packages[\\/]|[\\/]lib[\\/]python3|^<frozen ")
_OURS = str(Path(__file__).parents[2] / "_")[:-1], str(Path(jax.__file__).parent / "_")[:-1]
_TRANSFORM = re.compile(r"\b(jvp|transpose|vmap)\(|\)")


@dataclass(eq=False)
class Var:
    shape: tuple[int, ...]
    dtype: Any
    # The integer arguments that it follows from, as bits. None if the host cannot work it out.
    origin: int | None = None
    constant: Any = None
    equation: Equation | None = field(default=None, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


class Body(NamedTuple):
    inputs: list[Var]
    equations: list[Equation]
    outputs: list[Var]

    def walk(self) -> Iterator[Equation]:
        for equation in self.equations:
            yield from equation.ties or [equation]
            for body in equation.bodies:
                yield from body.walk()


@dataclass(eq=False)
class Equation:
    """One of JAX's operations. Control flow has `bodies`, and `ties` that join their ends: each
    is an equation named "tie", whose values share a layout along their last axes."""

    name: str
    inputs: Sequence[Var]
    outputs: Sequence[Var]
    calls: tuple[Any, ...]  # JAX's source information, of itself and then of the calls around it
    primitive: Any = None
    params: dict[str, Any] = field(default_factory=dict)
    bodies: Sequence[Body] = ()
    ties: Sequence[Equation] = ()

    @property
    def values(self) -> tuple[Var, ...]:
        return *self.inputs, *self.outputs

    @property
    def folds(self) -> bool:
        return all(x.origin is not None for x in self.outputs)

    def bind(self, *operands: Any, **changed: Any) -> list[Any]:
        params = self.primitive.get_bind_params(self.params | changed)
        results = self.primitive.bind(*operands, **params)
        return results if self.primitive.multiple_results else [results]

    @cached_property
    def _frames(self) -> list[Any]:
        """Innermost first. A call's trace is cached, so its frames stop where that trace began."""
        found = []
        for call in self.calls:
            for frame in call.traceback.frames if call.traceback else ():
                if "trace_to_jaxpr" in frame.function_name:
                    break
                found += [frame] * (not frame.file_name.startswith(_OURS))
        return found

    @property
    def source(self) -> str:
        """The user's file and line, or else a library's."""
        own = (x for x in self._frames if not _LIBRARY.search(x.file_name))
        frame = next(own, next(iter(self._frames), None))
        return f"{frame.file_name}:{frame.line_num}" if frame else "unknown"

    @property
    def within(self) -> str:
        """The innermost file and line, which may be a library's."""
        return next((f"{x.file_name}:{x.line_num}" for x in self._frames), "unknown")

    @cached_property
    def scope(self) -> str:
        """Its module or named scope, the same in a forward and a backward pass."""
        stacks = (_TRANSFORM.sub("", str(call.name_stack)) for call in reversed(self.calls))
        names = (name for stack in stacks for name in stack.split("/"))
        return "/".join(x for x in names if x and "->" not in x and x != "rematted_computation")

    @property
    def function(self) -> str:
        """The nearest module's class, or the user's nearest function, for code without scopes."""
        names = [
            x.function_name.removesuffix(".__call__").split("<locals>.")[-1]
            for x in self._frames
            if x.function_name.endswith(".__call__") or not _LIBRARY.search(x.file_name)
        ]
        return next((name for name in names if name[0].isalpha()), "")
