"""Runs a function of rows on one block of a graph's connections at a time.

Its tangent and its backward pass are such loops too. They compute the function again, so nothing
that it makes on the way is ever kept.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from partition.kernels.blocks import Block, for_blocks
from partition.kernels.buffers import add_at, take
from partition.kernels.choice import KernelBackend
from partition.kernels.forms import linear
from partition.kernels.order import after
from partition.kernels.tangents import filled, with_tangent
from partition.kernels.varying import vary_alike, vary_like


class Arrays(NamedTuple):
    """The operands or the results of such a loop. Each field is a tree."""

    rows: Any  # on the connections
    ends: Any  # on sites. Each connection reads a row of an operand, or adds to one of a result
    shared: Any  # each block reads all of an operand, or adds to all of a result


class Ends(NamedTuple):
    """For each connection: its number, and its site in each of the `ends`. Padding has -1."""

    numbers: Array
    read: Any
    written: Any


@dataclass(frozen=True, eq=False)
class _Loop:
    backend: KernelBackend
    size: int
    function: Callable[[Any, Arrays], Arrays]  # on a block's numbers and `fresh`, and its operands
    results: Arrays  # their shapes


def in_blocks(
    backend: KernelBackend,
    size: int,
    function: Callable[[Array, Arrays], Arrays],
    ends: Ends,
    given: Arrays,
    sites: list[int],
) -> Arrays:
    """`function(numbers, operands)` on blocks of at most `size` rows. It may use no other array.

    Its results have no `shared`, and their `ends` are a list of sums on that many `sites`.
    """

    def once(block: Any, operands: Arrays) -> Arrays:
        numbers, fresh = block
        found = function(numbers, operands)
        return jax.tree.map(lambda y: jnp.where(fresh[:, None, None], y, 0), found)

    def on_all(ends: Ends, given: Arrays) -> Arrays:
        gathered = jax.tree.map(take, given.ends, ends.read)
        found = function(ends.numbers, given._replace(ends=gathered))
        return found._replace(ends=[*map(_on_sites, sites, found.ends)])

    operands = vary_alike(ends, given)
    return _run(_Loop(backend, size, once, _shapes(jax.eval_shape(on_all, *operands))), *operands)


def _on_sites(sites: int, y: Array) -> Array:
    return jnp.zeros((sites, *y.shape[1:]), y.dtype)


def _shapes(arrays: Arrays) -> Arrays:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)


def _side_by_side(first: Arrays, second: Arrays) -> Arrays:
    return Arrays(*zip(first, second, strict=True))


def _apart(both: Arrays) -> list[Arrays]:
    return [Arrays(*each) for each in zip(*both, strict=True)]


def _forwards(loop: _Loop, tangents: Arrays, ends: Ends, given: Arrays) -> Arrays:
    def function(block: Any, both: Arrays) -> Arrays:
        x, dx = _apart(both)
        return jax.jvp(partial(loop.function, block), (x,), (dx,))[1]

    ends = ends._replace(read=(ends.read, ends.read))
    return _run(replace(loop, function=function), ends, _side_by_side(given, tangents))


def _backwards(loop: _Loop, cotangents: Arrays, ends: Ends, given: Arrays) -> Arrays:
    def function(block: Any, both: Arrays) -> Arrays:
        x, dy = _apart(both)
        return jax.vjp(partial(loop.function, block), x)[1](dy)[0]

    ends = Ends(ends.numbers, (ends.read, ends.written), ends.read)
    back = replace(loop, function=function, results=_shapes(given))
    return _run(back, ends, _side_by_side(given, cotangents))


def _tangent(loop: _Loop, y: Arrays, operands: Any, tangents: Any) -> Arrays:
    there, back = partial(_forwards, loop), partial(_backwards, loop)
    return linear(there, back, filled(tangents[1], operands[1]), *operands, like=lambda: y)


def _rows_of(block: Block, flat: Array, like: Array) -> Array:
    return block.of(flat).reshape(block.size, *like.shape[1:])


@with_tangent(_tangent, static=1)
def _run(loop: _Loop, ends: Ends, given: Arrays) -> Arrays:
    def body(block: Block, y: Arrays) -> Arrays:
        numbers, read, written = jax.tree.map(block.of, ends)
        gathered = jax.tree.map(partial(loop.backend.run, "gather"), read, given.ends)
        rows = jax.tree.map(partial(_rows_of, block), flat, given.rows)
        operands = Arrays(rows, gathered, given.shared)
        new = loop.function((numbers, block.fresh), operands)
        return Arrays(
            jax.tree.map(block.put, y.rows, new.rows),
            jax.tree.map(add_at, y.ends, written, new.ends),
            jax.tree.map(lax.add, y.shared, new.shared),
        )

    # As matrices, or XLA would copy one example's to a layout that differs only in name.
    flat = jax.tree.map(lambda x: lax.collapse(x, 1), given.rows)
    # Zeros that wait for the operands, or XLA would make them once, keep them, and copy them.
    zero = reduce(
        lambda x, y: after(y, x), jax.tree.leaves(given), vary_like(jnp.float32(0), ends.numbers)
    )
    start = jax.tree.map(lambda x: lax.broadcast(zero.astype(x.dtype), x.shape), loop.results)
    return for_blocks(len(ends.numbers), loop.size, body, start)
