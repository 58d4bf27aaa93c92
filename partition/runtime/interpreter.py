"""Runs a step's operations on one device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, random

from partition.dsl.connectivity import Incoming
from partition.ir.layouts import Value
from partition.ir.links import Link
from partition.ir.moves import Move
from partition.ir.operations import Compute, Output
from partition.ir.steps import Loop, Recomputed, Step, Task
from partition.kernels.buffers import Buffer, joined, of_pieces, pieces, take
from partition.kernels.choice import KernelBackend
from partition.kernels.operations import repeated, transpose
from partition.kernels.order import after, apart
from partition.kernels.varying import vary_like
from partition.runtime.batches import BatchSlice
from partition.runtime.exchange import KEPT, Mover
from partition.runtime.layers import LayerContext, compute
from partition.runtime.narrow import SCALE, Narrow
from partition.runtime.ordering import read_before_update
from partition.runtime.tables import Tables
from partition.runtime.weights import WeightLayout

ByLayer = dict[str, dict[str, Array]]
Values = dict[Value, Any]

_KEEP = jax.checkpoint_policies.save_only_these_names(KEPT)  # so that no message is sent twice


@dataclass(frozen=True)
class Interpreter:
    backend: KernelBackend
    layouts: Mapping[str, Mapping[str, WeightLayout]]
    weights: ByLayer
    tables: Tables
    batch: BatchSlice
    key: Array | None  # for dropout
    measuring: tuple[str, ...]  # the layers that use the batch's statistics
    updated: tuple[str, ...]  # those whose weights the step will overwrite
    on_cpus: bool
    pulled: tuple[str, ...]  # those that are given only the touched rows of their kernels

    def run(self, step: Step, inputs: Mapping[str, Array]) -> tuple[dict[str, Array], ByLayer]:
        """The outputs, and the new running statistics."""
        values: Values = {step.inputs[name]: x for name, x in inputs.items()}
        statistics = self._run(step.schedule, values)
        return {name: values[op.result] for name, op in step.outputs.items()}, statistics

    def _run(self, schedule: Sequence[Task | Loop | Recomputed], values: Values) -> ByLayer:
        """Adds to the `values`, and gives the new running statistics."""
        statistics: ByLayer = {}
        for item in schedule:
            if isinstance(item, Loop):
                statistics |= self._loop(item, values)
            elif isinstance(item, Recomputed):
                statistics |= self._recomputed(item, values)
            else:
                with jax.named_scope(item.layer):
                    values[item.operation.result], running = self._task(item, values)
                statistics |= {item.layer: running} if running else {}
        return statistics

    def _task(self, task: Task, values: Values) -> tuple[Any, dict[str, Array]]:
        op = task.operation
        if isinstance(op, Compute):
            return self._compute(op, self._read(op, values))
        if isinstance(op, Output):
            return self._output(op, self.tables[task.layer], values[op.source]), {}
        assert isinstance(op, Move)
        with jax.named_scope(type(op).__name__):
            return Mover(self.backend, self.batch, self.tables[task.layer])(
                op, values[op.source]
            ), {}

    def _recomputed(self, segment: Recomputed, values: Values) -> ByLayer:
        made: list[Value] = []

        def run() -> tuple[list[Any], ByLayer]:
            own = dict(values)
            statistics = self._run(segment.body, own)
            made[:] = [value for value in own if value not in values]
            return [own[value] for value in made], statistics

        again = jax.checkpoint(run, policy=_KEEP)
        if self.on_cpus:
            table = next(x for x in jax.tree.leaves(self.tables) if x.size and x.dtype == jnp.int32)
            arrays, statistics = apart(again, table)
        else:
            arrays, statistics = again()
        values.update(zip(made, arrays, strict=True))
        return statistics

    def _loop(self, loop: Loop, values: Values) -> ByLayer:
        def named(ops: list[Compute], *how: str) -> dict[str, Compute]:
            return {op.place.node.name: op for op in ops if op.place.node.wiring.crosses in how}

        states, sequences = named(loop.entries, "state"), named(loop.entries, "sequence")
        nexts = {op.place.node.wiring.follows or "": op for op in loop.exits}
        # A state's last value is there anyway. Any other is carried along beside the states.
        lasts = {
            k: op for k, op in named(loop.exits, "last").items() if op not in map(nexts.get, states)
        }
        carried, stacked = {k: nexts[k] for k in states} | lasts, named(loop.exits, "all")
        values |= {op.result: self._compute(op, self._read(op, values))[0] for op in loop.entries}
        vary = self._varying(values)

        def result(op: Compute, own: Values) -> Array:
            return vary(joined(self._read(op, own)[0])).astype(self.backend.dtype)

        def step(carry: Any, given: Any) -> Any:
            (before, running), (number, slices) = carry, given
            own = values | {
                op.result: (before | slices)[k] for k, op in (states | sequences).items()
            }
            for op in named(loop.entries, "fixed").values():  # or its messages would be hoisted
                own[op.result] = after(number.astype(jnp.float32), own[op.result])
            weights = {k: own | running.get(k, {}) for k, own in self.weights.items()}
            key = None if self.key is None else random.fold_in(self.key, number)
            running = replace(self, weights=weights, key=key, updated=())._run(loop.body, own)
            later, stack = ({k: result(op, own) for k, op in x.items()} for x in (carried, stacked))
            return (later, running), stack

        start = {name: vary(values[op.result]) for name, op in states.items()}
        for name, op in lasts.items():
            shape = op.result.rows, op.place.node.features, self.batch.size
            start[name] = vary(jnp.zeros(shape, self.backend.dtype))
        measured = (t.operation.place.node for t in loop.body if isinstance(t.operation, Compute))
        running = {
            node.name: {name: self.weights[node.name][name] for name in node.wiring.running}
            for node in measured
            if node.name in self.measuring
        }
        given = lax.iota(jnp.int32, loop.steps), {k: values[x.result] for k, x in sequences.items()}
        body = jax.checkpoint(step, policy=_KEEP, prevent_cse=False)
        (last, running), stacks = lax.scan(body, (start, running), given)
        for op in loop.exits:
            node = op.place.node
            found = (last | stacks).get(node.name, last.get(node.wiring.follows or ""))
            values[op.result] = self._compute(op, [found])[0]
        return running

    def _varying(self, values: Values) -> Callable[[Array], Array]:
        """What a loop carries keeps one type, so it must vary wherever anything does."""
        known = jax.tree.leaves(([*values.values()], self.tables))
        return lambda x: vary_like(x, *known)

    def _read(self, op: Compute, values: Values) -> list[Buffer]:
        node, buffers = op.place.node, []
        tables = self.tables[node.name].get("links", {})
        for i, (link, value) in enumerate(zip(op.links, op.inputs, strict=True)):
            x = _as_read(link, tables.get(str(i)), values[value])
            scales = i > 0 and isinstance(node.wiring.reads[i], Incoming)  # which needs no copies
            if node.batched and not (value.node.batched or scales):
                x = self._for_each_example(x, value)
            buffers.append(x)
        return buffers

    def _for_each_example(self, x: Buffer, value: Value) -> Any:
        axis = 0 if value.layout.batch_first else 2
        return jax.tree.map(lambda piece: repeated(piece, self.batch.size, axis), x)

    def _compute(self, op: Compute, buffers: list[Buffer]) -> tuple[Array, dict[str, Array]]:
        node, wiring = op.place.node, op.place.node.wiring
        holders = dict.fromkeys(node.weights, node.name) | dict.fromkeys(
            wiring.borrowed, wiring.tied_to or ""
        )
        kernels = self.layouts[holders["kernel"]] if "kernel" in holders else {}
        holders |= {SCALE: holders["kernel"]} if SCALE in kernels else {}
        own = {name: self.weights[holder][name] for name, holder in holders.items()}
        if wiring.looks_up and node.name not in self.pulled:
            own["kernel"] = take(own["kernel"], buffers[0].ids)  # type: ignore[union-attr]
        if node.name in self.updated and buffers and not wiring.looks_up:
            learned = {k: w for k, w in own.items() if k not in wiring.running}
            first, *halo = pieces(buffers[0])
            first, learned = read_before_update(first, learned)
            buffers[0], own = of_pieces([first, *halo]), own | learned
        own = {name: self.layouts[holders[name]][name].unfold(w) for name, w in own.items()}
        batch = replace(self.batch, parts=op.result.layout.batch_parts)
        batch = batch if node.batched else replace(batch, total=batch.replicas)  # one for each
        mover = Mover(self.backend, self.batch, self.tables[node.name])
        measuring, narrow = node.name in self.measuring, isinstance(kernels.get("kernel"), Narrow)
        context = LayerContext(op, mover, own, batch, self.key, measuring, narrow)
        return compute(node.layer, context, *buffers).astype(self.backend.dtype), context.running

    def _output(self, op: Output, tables: Tables, y: Array) -> Array:
        y, node = y.astype(jnp.float32), op.source.node
        y = y if node.batched else self._for_each_example(y, op.source)
        if op.source.layout.batch_first:
            return y
        shape = node.shape
        if op.slabs:
            y = take(y, tables["links"]["output"]["taps"][:, 0])
            shape = (*op.slabs.shape, *shape[len(node.grid) :])
        return transpose(self.backend, y.reshape(*shape, y.shape[2]), len(shape))


def _as_read(link: Link, tables: Tables, x: Any) -> Buffer:
    """In float32, unless it is read in place. Sites that read their own find it in their slot."""
    if link.in_place:
        return x
    x = jax.tree.map(lambda piece: piece.astype(jnp.float32), x)
    return take(x, tables["taps"][:, 0]) if link.reorders else x
