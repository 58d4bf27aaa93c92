"""Lowers a loop over blocks of a device's connections. Its last block overlaps the one before."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from partition.ir.slots import Slots
from partition.kernels.varying import vary_alike
from partition.tracing.axes import Choice
from partition.tracing.blocks import Blocks, Loop
from partition.tracing.lowering.builder import Builder
from partition.tracing.lowering.operations import Block, Held, Local
from partition.tracing.reading.code import Equation, Var
from partition.tracing.ways.way import Stages


def lower_loop(
    b: Builder, choice: Choice, blocks: Blocks, loop: Loop, report: Callable[[Equation], None]
) -> None:
    slots, made, whole = b.slots(blocks.length), set[Any](), dict[Equation, Any]()
    count = -(-slots.size // blocks.rows)
    size, number = -(-slots.size // count), Local((), np.dtype(np.int32))
    block = Slots(np.zeros((b.devices, size), np.int32), blocks.length, changes=True)
    ways, stages, operands = choice.ways, dict[Equation, Stages](), dict[Any, Local]()
    for e in loop.equations:  # every message is sent before the loop or after it
        b.equation, b.gathered, before = e, [], len(b.operations)
        stages[e] = ways[e].stages(b)
        pairs = [*zip(e.values, ways[e].axes, strict=True)]
        given = () if stages[e].table else pairs[: len(e.inputs)]
        whole[e] = {x: Held(b.whole(x)) for x, axis in given if axis is None}
        operands |= {key: b.get(*key) for key in ways[e].by_rows if key not in made}
        made.update(() if ways[e].adds_up else pairs[len(e.inputs) :])
        if len(b.operations) > before:
            report(e)
    sums = {e: x.start for e, x in stages.items() if x.start}
    carried, around, real = (
        {e: Local(x.shape, x.dtype) for e, x in sums.items()},
        dict(b.held),
        b.table(slots.real),
    )

    def sliced(x: Local, axis: int) -> Local:
        return b.emit("slice", partial(_block, axis, size), [number, x], x.resized(axis, size))

    with b.inside() as operations, b.rows_as(block, fresh := Local((size,), real.dtype)):
        b.emit("slice", partial(_fresh, size), [number, real], fresh)
        pieces = {key: Held(sliced(x, key[1]), key[1], block) for key, x in operands.items()}
        ends, results = {}, dict[Var, Held]()
        for e in loop.equations:
            b.equation, (_, table, axis, step, _) = e, stages[e]
            b.held |= whole[e] | {x: pieces[x, a] for x, a in ways[e].by_rows}
            table = table and sliced(table, axis)
            if table and e in sums:
                table = b.mask(table, axis, block, -1)
            ends[e] = step(carried.get(e), table)
            for y in () if e in sums else e.outputs:
                pieces[y, b.held[y].axis] = results[y] = b.held[y]
        kept = [results[y] for y in loop.kept]
        outputs = [*(ends[e] for e in sums), *(x.local for x in kept)]
        body = Block([number, *carried.values()], operations, outputs)
    b.held, axes = around, [x.axis or 0 for x in kept]
    outputs = [Local(x.shape, x.dtype) for x in sums.values()]
    outputs += [b.define(y, axis) for y, axis in zip(loop.kept, axes, strict=True)]

    def run(real: Any, *values: Any) -> Any:
        free, starts = dict(zip(body.free, values, strict=False)), values[len(body.free) :]

        def once(i: Any, state: list[Any]) -> list[Any]:
            found = vary_alike(body(free, i, *state[: len(sums)]), real)[0]
            pairs = zip(state[len(sums) :], found[len(sums) :], axes, strict=True)
            put = lax.dynamic_update_slice_in_dim
            return [*found[: len(sums)], *(put(x, y, i * size, a) for x, y, a in pairs)]

        empty = [jnp.zeros(y.shape, y.dtype) for y in outputs[len(sums) :]]
        return lax.fori_loop(
            np.int32(0), np.int32(count), once, vary_alike([*starts, *empty], real)[0]
        )

    inputs = [real, *body.free, *sums.values()]
    b.emit("blocks", run, inputs, *outputs, blocks=[body], times=count)
    for e, result in zip(sums, outputs, strict=False):
        b.equation = e
        stages[e].finish(result)


def _block(axis: int, size: int, number: Any, x: Any) -> Any:
    return lax.dynamic_slice_in_dim(x, number * size, size, axis, allow_negative_indices=False)


def _fresh(size: int, number: Any, real: Any) -> Any:
    """The block's rows that are no padding, and were not in the block before."""
    return _block(0, size, number, real) & (
        lax.iota(np.int32, size) >= (number + 1) * size - len(real)
    )
