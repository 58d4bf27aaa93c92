"""Runs a step's operations on one device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, random

from partition.ir.chains import Chain
from partition.ir.layouts import Value
from partition.ir.links import Link
from partition.ir.operations import Compute, Instruction, Operation, Output, Target
from partition.ir.primitive import Primitive
from partition.ir.steps import Loop, Recomputed, Step
from partition.ir.tables import Tables
from partition.kernels.buffers import Buffer, joined, of_pieces, pieces, take
from partition.kernels.chains import Arrays, Ends, in_blocks
from partition.kernels.choice import KernelBackend
from partition.kernels.operations import repeated, transpose
from partition.kernels.order import after, apart
from partition.kernels.varying import vary_like
from partition.runtime.communication.moves import KEPT, Mover
from partition.runtime.execution.batches import BatchSlice
from partition.runtime.execution.context import Context, result_shape
from partition.runtime.execution.ordering import read_before_update
from partition.runtime.weights.layouts import WeightLayout
from partition.runtime.weights.narrow import SCALE

ByLayer = dict[str, dict[str, Array]]
Values = dict[Value, Any]

_KEEP = jax.checkpoint_policies.save_only_these_names(KEPT)  # so that no message is sent twice


@dataclass(frozen=True)
class Interpreter:
    backend: KernelBackend
    target: Target
    layouts: Mapping[str, Mapping[str, WeightLayout]]
    weights: ByLayer
    tables: Tables
    batch: BatchSlice
    key: Array | None  # for dropout
    measuring: tuple[str, ...]  # the layers that use the batch's statistics
    updated: tuple[str, ...]  # those whose weights the step will overwrite
    pulled: tuple[str, ...]  # those that are given only the touched rows of their kernels

    def run(self, step: Step, inputs: Mapping[str, Array]) -> tuple[dict[str, Array], ByLayer]:
        """The outputs, and the new running statistics."""
        values: Values = {step.inputs[name]: x for name, x in inputs.items()}
        statistics = self._run(step.schedule, values)
        return {name: values[op.result] for name, op in step.outputs.items()}, statistics

    def _run(
        self, schedule: Sequence[Instruction | Chain | Loop | Recomputed], values: Values
    ) -> ByLayer:
        """Adds to the `values`, and gives the new running statistics."""
        statistics: ByLayer = {}
        for item in schedule:
            if isinstance(item, Loop):
                found = self._loop(item, values)
            elif isinstance(item, Recomputed):
                found = self._recomputed(item, values)
            elif isinstance(item, Chain):
                found = self._chain(item, values)
            else:
                with jax.named_scope(item.primitive.partition("\t")[0]):
                    values[item.operation.result], found = self._one(*item, values)
            statistics |= {layer: statistics.get(layer, {}) | own for layer, own in found.items()}
        return statistics

    def _one(self, primitive: str, op: Operation, values: Values) -> tuple[Any, ByLayer]:
        if isinstance(op, Compute):
            return self._compute(op, self._read(op, values))
        tables, x = self.tables[primitive], values[op.source]
        if isinstance(op, Output):
            return self._output(op, tables, x), {}
        with jax.named_scope(type(op).__name__):
            return Mover(self.backend, self.batch, tables)(op, x), {}

    def _recomputed(self, segment: Recomputed, values: Values) -> ByLayer:
        made: list[Value] = []

        def run() -> tuple[list[Any], ByLayer]:
            own = dict(values)
            statistics = self._run(segment.body, own)
            made[:] = [value for value in own if value not in values]
            return [own[value] for value in made], statistics

        again = jax.checkpoint(run, policy=_KEEP)
        if self.backend.on_cpus:
            table = next(x for x in jax.tree.leaves(self.tables) if x.size and x.dtype == jnp.int32)
            arrays, statistics = apart(again, table)
        else:
            arrays, statistics = again()
        values.update(zip(made, arrays, strict=True))
        return statistics

    def _chain(self, chain: Chain, values: Values) -> ByLayer:
        bare = replace(self, weights={}, tables={}, key=None, updated=())

        def block(numbers: Array, given: Arrays) -> Arrays:
            tables = {op.node.name: {"sites": numbers} for op in chain.computes}
            own = dict(zip(chain.given, given.rows, strict=True))
            for op, x in zip(chain.gathers, given.ends, strict=True):
                own[op.result] = x.astype(bare.backend.dtype)
            local = replace(bare, weights=given.shared, tables=tables)
            local._run([Instruction(op.node.name, op) for op in chain.rows], own)
            sums = [local._read(op, own)[0] for op in chain.sums]
            return Arrays([own[x] for x in chain.results], sums, {})

        weights: ByLayer = {}
        for node in (op.node for op in chain.rows):
            for name, holder in _holders(node).items():
                weights.setdefault(holder, {})[name] = self.weights[holder][name]
        gathered = [joined(self._read(op, values)[0]) for op in chain.gathers]
        given = Arrays([values[x] * 1.0 for x in chain.given], gathered, weights)
        read, written = (
            [op.node.end(self.tables[op.node.name]) for op in ops]
            for ops in (chain.gathers, chain.sums)
        )
        ends = Ends(self.tables[chain.rows[0].node.name]["sites"], read, written)
        sites = [len(self.tables[op.node.name]["graph"]["starts"]) - 1 for op in chain.sums]
        found = in_blocks(self.backend, chain.size, block, ends, given, sites)
        values.update(zip(chain.results, found.rows, strict=True))
        for op, sums in zip(chain.sums, found.ends, strict=True):
            values[op.result] = self._compute(op, [sums], op.node.finish)[0]
        return {}

    def _loop(self, loop: Loop, values: Values) -> ByLayer:
        def named(ops: list[Compute], *how: str) -> dict[str, Compute]:
            return {op.node.name: op for op in ops if op.node.crosses in how}

        states, sequences = named(loop.entries, "state"), named(loop.entries, "sequence")
        nexts = {op.node.follows or "": op for op in loop.exits}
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
            shape = result_shape(op, self.tables[op.node.name], self.batch.size)
            start[name] = vary(jnp.zeros(shape, self.backend.dtype))
        body_ops = (x.operation for x in loop.body if isinstance(x, Instruction))
        measured = (op.node for op in body_ops if isinstance(op, Compute))
        running: ByLayer = {}
        for node in (x for x in measured if x.scope in self.measuring):
            for name in node.running:
                running.setdefault(node.scope, {})[name] = self.weights[node.scope][name]
        given = lax.iota(jnp.int32, loop.steps), {k: values[x.result] for k, x in sequences.items()}
        body = jax.checkpoint(step, policy=_KEEP, prevent_cse=False)
        (last, running), stacks = lax.scan(body, (start, running), given)
        for op in loop.exits:
            node = op.node
            found = (last | stacks).get(node.name, last.get(node.follows or ""))
            values[op.result] = self._compute(op, [found])[0]
        return running

    def _varying(self, values: Values) -> Callable[[Array], Array]:
        """Marks a value as differing between devices, since a loop's carry must keep one type."""
        known = jax.tree.leaves(([*values.values()], self.tables))
        return lambda x: vary_like(x, *known)

    def _read(self, op: Compute, values: Values) -> list[Buffer]:
        node, buffers = op.node, []
        tables = self.tables[node.name].get("links", {})
        for i, (link, value) in enumerate(zip(op.links, op.inputs, strict=True)):
            x = _as_read(link, tables.get(str(i)), values[value])
            if node.repeats(i) and not value.node.batched:
                x = self._for_each_example(x, value)
            buffers.append(x)
        return buffers

    def _for_each_example(self, x: Buffer, value: Value) -> Any:
        axis = 0 if value.layout.batch_first else 2
        return jax.tree.map(lambda piece: repeated(piece, self.batch.size, axis), x)

    def _compute(
        self, op: Compute, buffers: list[Buffer], rule: Any = None
    ) -> tuple[Array, ByLayer]:
        """By the primitive's `run`, or by another `rule` of it."""
        node, layer, holders = op.node, op.node.scope, _holders(op.node)
        if "kernel" in holders and SCALE in self.layouts[holders["kernel"]]:
            holders[SCALE] = holders["kernel"]
        own = {name: self.weights[holder][name] for name, holder in holders.items()}
        if node.source.sparse and layer not in self.pulled:
            own["kernel"] = take(own["kernel"], buffers[0].ids)  # type: ignore[union-attr]
        if layer in self.updated and buffers and node.trains and not node.source.sparse:
            first, *halo = pieces(buffers[0])
            first, own = read_before_update(first, own)
            buffers[0] = of_pieces([first, *halo])
        own = {name: self.layouts[holders[name]][name].unfold(w) for name, w in own.items()}
        batch = replace(
            self.batch, parts=max(x.layout.batch_parts for x in (op.result, *op.inputs))
        )
        if not any(x.batched for x in (node, *node.operands)):
            batch = replace(batch, total=batch.replicas)  # one example for each
        # A layer's intermediate values stay in float32.
        backend = replace(self.backend, dtype="float32") if node.inside else self.backend
        mover, scale = Mover(backend, self.batch, self.tables[node.name]), own.pop(SCALE, None)
        given = op, backend, self.target, mover, own, scale, batch, self.key
        context = Context(*given, measuring=layer in self.measuring)
        y = (rule or node.run)(context, *buffers).astype(backend.dtype)
        return y, {layer: context.running} if context.running else {}

    def _output(self, op: Output, tables: Tables, y: Array) -> Array:
        y, node = y.astype(jnp.float32), op.source.node
        if node.on:  # so that no gradient comes from a loss on the padding
            return jnp.where(tables["sites"][:, None] >= 0, y[:, :, 0], 0)
        y = y if node.batched else self._for_each_example(y, op.source)
        if op.source.layout.batch_first:
            return y
        shape = node.shape
        if op.slabs:
            y = take(y, tables["links"]["output"]["taps"][:, 0])
            shape = (*op.slabs.shape, *shape[len(node.grid) :])
        return transpose(self.backend, y.reshape(*shape, y.shape[2]), len(shape))


def _holders(node: Primitive) -> dict[str, str]:
    """The layer that holds each of its weights."""
    return {name: param.tied_to or node.scope for name, param in node.params.items()}


def _as_read(link: Link, tables: Tables, x: Any) -> Buffer:
    """In float32, unless it is batch-first.

    Where each site reads one row, those are put in order."""
    if link.batch_first:
        return x
    x = jax.tree.map(lambda piece: piece.astype(jnp.float32), x)
    return take(x, tables["taps"][:, 0]) if link.reorders else x
