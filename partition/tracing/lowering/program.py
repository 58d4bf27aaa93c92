"""Traced code as one `shard_map` program, which takes and gives ordinary arrays."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from partition.ir.moves import Transfer
from partition.ir.slots import Slots, sharded
from partition.runtime.mesh.devices import PART, along
from partition.tracing.axes import Choice
from partition.tracing.blocks import Blocks
from partition.tracing.lowering.builder import Builder
from partition.tracing.lowering.control import Lowering
from partition.tracing.lowering.operations import Block, Held, Local, replaced
from partition.tracing.lowering.room import Room
from partition.tracing.reading.code import Body, Var
from partition.tracing.reading.folding import Folder

AnyMesh = Mesh | AbstractMesh


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Lowering makes so many objects that Python would spend most of its time looking for cycles
    among all of JAX's."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Program:
    """An input that is `fed` comes from the host, with each row at its owner already. Other inputs
    and all results are sharded as XLA would, so a result can be the next call's input as it is."""

    @_without_collecting()
    def __init__(
        self,
        body: Body,
        choice: Choice,
        blocks: Blocks | None,
        layouts: Mapping[int, Slots],
        fold: Folder,
        devices: int,
        room: Room,
        fed: Sequence[bool],
    ) -> None:
        self.body, self.devices, self.layouts = body, devices, layouts
        b, self._literals = Builder(devices, layouts, fold, room), {}
        for x, from_host in zip(body.inputs, fed, strict=True):
            axis = choice.axes.get(x)
            own = from_host or axis is None
            local = b.define(x, axis, None if own else sharded(x.shape[axis or 0], devices))
            if is_literal(x):
                self._literals[local] = np.asarray(x.constant, x.dtype)
        entering = dict(b.held)
        for x, (_, axis, _) in entering.items():
            if axis is not None:
                b.held[x] = Held(b.get(x, axis), axis, b.slots(x.shape[axis]))
        lowering, self.blocks = Lowering(b, choice), blocks
        lowering.in_blocks(blocks) if blocks else lowering.equations(body.equations)
        b.equation = None
        self.results = [self._leaving(b, y) for y in body.outputs]
        ends = zip(body.outputs, self.results, strict=True)
        self.copied_bytes = sum(y.nbytes for y, x in ends if x.axis != b.held[y].axis)
        self.block = Block([], b.operations, [y.local for y in self.results])
        used = set(self.block.free) - self._literals.keys()
        self.inputs = {
            i: entering[x] for i, x in enumerate(body.inputs) if entering[x].local in used
        }
        self.tables = {local: table for local, table in b.tables.items() if local in used}
        self.fed = {i for i, x in self.inputs.items() if fed[i] and x.axis is not None}
        vars(b).clear()  # a loop's operation refers to it, and that cycle would keep its arrays

    @cached_property
    @_without_collecting()
    def signature(self) -> tuple[Any, ...]:
        """Equal for programs of one function that differ only in the values of their tables."""
        numbers: dict[Local, int] = {}

        def number(x: Local) -> Any:
            return numbers.setdefault(x, len(numbers)), x.shape, x.dtype

        inputs = [(i, i in self.fed, x.axis, number(x.local)) for i, x in self.inputs.items()]
        given = *inputs, *map(number, [*self._literals, *self.tables])
        return *given, *self.block.signature(number), *(y.axis for y in self.results)

    def _leaving(self, b: Builder, y: Var) -> Held:
        if (axis := b.held[y].axis) is None or self._ordinary_axis(y, axis) is None:
            return Held(b.whole(y))
        slots = sharded(y.shape[axis], self.devices)
        local = b.get(y, axis, slots)
        if slots.padded:  # XLA moves it to another axis
            moved = Transfer(y.nbytes, local.nbytes * self.devices, local.nbytes, personal=True)
            local = b.emit(
                "leave", lambda x: x, [local], local.resized(axis, slots.size), transfers=[moved]
            )
        return Held(local, axis, slots)

    def _ordinary_axis(self, x: Var, axis: int | None) -> int | None:
        """JAX can shard an array only along an axis whose length the devices divide."""
        axes = () if axis is None else (axis, *range(len(x.shape)))
        return next((a for a in axes if x.shape[a] % self.devices == 0), None)

    def sharding(self, mesh: AnyMesh, position: int) -> NamedSharding:
        x, axis = self.body.inputs[position], self.inputs[position].axis
        return NamedSharding(
            mesh, _spec(axis if position in self.fed else self._ordinary_axis(x, axis))
        )

    def shape(self, position: int) -> tuple[int, ...]:
        """Of an input, as the program takes it."""
        x, (_, axis, slots) = self.body.inputs[position], self.inputs[position]
        fed = position in self.fed and axis is not None and slots is not None
        return replaced(x.shape, axis, slots.table.size) if fed else x.shape  # type: ignore[arg-type, union-attr]

    def result_shardings(self, mesh: AnyMesh) -> list[NamedSharding]:
        pairs = zip(self.body.outputs, self.results, strict=True)
        return [NamedSharding(mesh, _spec(self._ordinary_axis(y, x.axis))) for y, x in pairs]

    def feed(self, mesh: AnyMesh, position: int, array: np.ndarray) -> jax.Array:
        _, axis, slots = self.inputs[position]
        assert axis is not None and slots is not None

        def part(index: Any) -> np.ndarray:
            return array.take(
                slots.table[(index[axis].start or 0) // slots.size], axis, mode="clip"
            )

        return jax.make_array_from_callback(
            self.shape(position), self.sharding(mesh, position), part
        )

    def table_types(self, mesh: AnyMesh) -> list[jax.ShapeDtypeStruct]:
        sharding = along(mesh, PART)
        return [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in self.tables.values()
        ]

    def table_arrays(self, mesh: AnyMesh) -> list[jax.Array]:
        sharding = along(mesh, PART)
        return [
            jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
            for x in self.tables.values()
        ]

    def run(self, mesh: AnyMesh, tables: Sequence[Any], *inputs: Any) -> list[Any]:
        def on_device(tables: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
            values = dict(zip((x.local for x in self.inputs.values()), inputs, strict=True))
            values |= {local: table[0] for local, table in zip(self.tables, tables, strict=True)}
            return self.block(self._literals | values)

        padded = [*map(_padded, self.inputs.values(), inputs)]
        specs = PartitionSpec(PART), [_spec(x.axis) for x in self.inputs.values()]
        ends = [_spec(y.axis) for y in self.results]
        results = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=ends)(
            tables, padded
        )
        return [
            lax.slice(x, [0] * x.ndim, y.shape) if x.shape != y.shape else x
            for x, y in zip(results, self.body.outputs, strict=True)
        ]


def is_literal(x: Var) -> bool:
    return x.origin == 0 and not x.shape


def _spec(axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, PART)


def _padded(held: Held, x: Any) -> Any:
    if held.axis is None or held.slots is None or x.shape[held.axis] == held.slots.table.size:
        return x
    extra = held.slots.table.size - x.shape[held.axis]
    return lax.pad(
        x, np.zeros((), x.dtype), [(0, extra * (a == held.axis), 0) for a in range(x.ndim)]
    )
