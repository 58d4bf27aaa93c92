"""One jaxpr on a number of devices: its axes, tables for each set of indices, and the few programs
that take them."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import lax

from partition.hardware.presets import Hardware
from partition.ir.slots import sharded
from partition.runtime.mesh.devices import shares_threads, spans_processes, to_host
from partition.runtime.mesh.processes import check_same
from partition.tracing.axes import Choice, Chooser
from partition.tracing.blocks import choose_blocks
from partition.tracing.lowering.program import AnyMesh, Program
from partition.tracing.lowering.room import Room
from partition.tracing.owners import Owners
from partition.tracing.reading.folding import Folder
from partition.tracing.reading.reader import Reader, is_index, is_key

_KEPT_CUTS, _KEPT_PROGRAMS = 4, 8


def is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_readable(x: Any) -> bool:
    """Whether an argument may hold indices that the host can read."""
    abstract = is_traced(x) or isinstance(x, jax.ShapeDtypeStruct)
    return not abstract and is_index(jax.typeof(x).dtype)


def _on_host(x: Any) -> bool:
    spread = isinstance(x, jax.Array) and (is_traced(x) or len(x.sharding.device_set) > 1)
    return not spread


def _numpy(x: Any, dtype: Any) -> np.ndarray:
    return np.asarray(to_host(x) if isinstance(x, jax.Array) else x, dtype)


class Function:
    def __init__(
        self, closed: Any, readable: Sequence[bool], devices: int, hardware: Hardware
    ) -> None:
        self.closed, self.devices = closed, devices
        reader = Reader(closed, readable)
        self.body, chooser = reader.body, Chooser(reader.body, reader.fold)
        self.choice = chooser.choose(max(devices, 2))
        self.blocks = choose_blocks(self.body, self.choice, devices, hardware)
        if devices == 1 and not self.blocks:
            self.choice = Choice({}, {})
        folded = [x.e.inputs[x.folded] for x in self.choice.ways.values() if x.folded is not None]
        origins = {x.origin or 0 for x in folded}
        self._indices = [i for i in range(len(readable)) if any(x >> i & 1 for x in origins)]
        self._cuts: list[Cut] = []  # that have run, from the latest on
        self._newest: Cut | None = None  # of those, from which the next takes its owners and room
        self._planned: Cut | None = None  # which changes nothing until it runs
        self._compiled: dict[Any, Any] = {}

    def cut(self, arguments: Sequence[Any], runs: bool = False) -> "Cut":
        """For these arguments' indices. It keeps copies, since an array may change in place."""
        indices = [_numpy(arguments[i], self.body.inputs[i].dtype) for i in self._indices]
        known = filter(None, [*self._cuts, self._planned])
        found = next((x for x in known if all(map(np.array_equal, x.indices, indices))), None)
        if not found:
            self._planned = found = self._new_cut([x.copy() for x in indices], arguments)
        if runs:
            if found is self._planned:
                self._newest, self._planned = found, None
            self._cuts = [found, *(x for x in self._cuts if x is not found)][:_KEPT_CUTS]
        return found

    def _new_cut(self, indices: list[np.ndarray], arguments: Sequence[Any]) -> "Cut":
        fold = Folder({self.body.inputs[i]: x for i, x in zip(self._indices, indices, strict=True)})
        before, room = (self._newest.owners, self._newest.room) if self._newest else (None, None)
        owners = Owners(self.choice.ways.values(), fold, self.devices, before)
        found = Cut(self, indices, fold, owners, Room(room))
        if room:
            found.program(arguments, any(map(is_traced, arguments)))
        if found.room.outgrown:
            return Cut(self, indices, fold, owners, Room(room, generous=True))
        return found


class Cut:
    def __init__(
        self,
        function: Function,
        indices: list[np.ndarray],
        fold: Folder,
        owners: Owners,
        room: Room,
    ) -> None:
        self.indices, self._fold, self.owners, self.room = indices, fold, owners, room
        self._body, self._choice, self._devices = function.body, function.choice, function.devices
        self._blocks = function.blocks
        self._weak = [x.weak_type for x in function.closed.out_avals]
        self._layouts, self._compiled = owners.layouts(room), function._compiled
        self._programs: dict[tuple[bool, ...], Program] = {}
        self._runners: dict[tuple[Any, ...], Runner] = {}
        self._irregular = [
            (a := self._choice.axes.get(x)) is not None and not self._is_sharded(x.shape[a])
            for x in self._body.inputs
        ]

    def _is_sharded(self, length: int) -> bool:
        return length % self._devices == 0 and self._layouts[length] == sharded(
            length, self._devices
        )

    def program(self, arguments: Sequence[Any], traced: bool = False) -> Program:
        constants = [x.constant for x in self._body.inputs[len(arguments) :]]
        pairs = zip([*arguments, *constants], self._irregular, strict=True)
        fed = tuple(irregular and not traced and _on_host(x) for x, irregular in pairs)
        if fed not in self._programs:
            given = self._body, self._choice, self._blocks, self._layouts, self._fold, self._devices
            self._programs[fed] = Program(*given, self.room, fed)
        return self._programs[fed]

    def runner(self, mesh: AnyMesh, arguments: Sequence[Any], donated: Sequence[bool]) -> "Runner":
        if self.indices and spans_processes(mesh):
            with jax.core.eval_context():
                check_same("the indices", zlib.crc32(b"".join(x.tobytes() for x in self.indices)))
        program = self.program(arguments, any(map(is_traced, arguments)))
        if (key := (program, mesh, *donated)) not in self._runners:
            alike = program.signature, mesh, *donated
            jitted = self._compiled.pop(alike, None) or _jitted(program, mesh, donated, self._weak)
            self._compiled[alike] = jitted
            if len(self._compiled) > _KEPT_PROGRAMS:
                del self._compiled[next(iter(self._compiled))]
            self._runners[key] = Runner(program, mesh, len(donated), jitted)
        return self._runners[key]


def _jitted(program: Program, mesh: AnyMesh, donated: Sequence[bool], weak: Sequence[bool]) -> Any:
    """It serves every program with the same signature."""
    ends, given = program.result_shardings(mesh), []
    free = [(y.type, each) for y, each in zip(program.body.outputs, ends, strict=True)]
    for position, i in enumerate(program.inputs, 1):
        like = program.body.inputs[i].type, program.sharding(mesh, i)
        if i < len(donated) and donated[i] and i not in program.fed and like in free:
            free.remove(like)
            given.append(position)

    def split(tables: Sequence[Any], *inputs: Any) -> list[Any]:
        results = [*map(_with_weakness, program.run(mesh, tables, *inputs), weak)]
        return lax.with_sharding_constraint(results, ends)

    return jax.jit(split, donate_argnums=given)


class Runner:
    """A program on a mesh, with its tables and constants on their devices."""

    def __init__(self, program: Program, mesh: AnyMesh, arguments: int, jitted: Any) -> None:
        self._program, self._mesh, self._count, self._jitted = program, mesh, arguments, jitted
        self._shardings = {i: program.sharding(mesh, i) for i in program.inputs}

    @cached_property
    def _fixed(self) -> tuple[list[Any], list[Any]]:
        inputs = self._program.body.inputs
        with jax.core.eval_context():
            constants = [
                self._put(i, inputs[i].constant) for i in self._shardings if i >= self._count
            ]
            return self._program.table_arrays(self._mesh), constants

    def _put(self, i: int, x: Any) -> Any:
        dtype, sharding = self._program.body.inputs[i].dtype, self._shardings[i]
        if is_traced(x):
            return x
        if not _on_host(x):
            placed = x.sharding.is_equivalent_to(sharding, x.ndim)
            return x if placed else jax.device_put(x, sharding)
        if i in self._program.fed:
            return self._program.feed(self._mesh, i, _numpy(x, dtype))
        if is_key(dtype) or (isinstance(x, jax.Array) and not spans_processes(self._mesh)):
            return jax.device_put(x, sharding)
        return jax.make_array_from_callback(np.shape(x), sharding, _numpy(x, dtype).__getitem__)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        if any(map(is_traced, arguments)):  # a trace cannot close over other processes' arrays
            tables = [*self._program.tables.values()]
            constants = [
                self._program.body.inputs[i].constant for i in self._shardings if i >= self._count
            ]
        else:
            tables, constants = self._fixed
        inputs = [self._put(i, arguments[i]) for i in self._shardings if i < self._count]
        results = self._jitted(tables, *inputs, *constants)
        if shares_threads(self._mesh):
            jax.block_until_ready(results)  # unless they are traced
        return results

    def trace(self) -> Any:
        program = self._program
        inputs = [
            jax.ShapeDtypeStruct(program.shape(i), program.body.inputs[i].dtype, sharding=sharding)
            for i, sharding in self._shardings.items()
        ]
        return self._jitted.trace(program.table_types(self._mesh), *inputs)


def _with_weakness(x: Any, weak: bool) -> Any:
    if jax.typeof(x).weak_type == weak:
        return x
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=weak, sharding=None)
