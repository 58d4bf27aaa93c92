"""Operations that do not mix the rows of an axis, and reductions over all of them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from partition.kernels.varying import vary_alike
from partition.tracing.lowering.builder import Builder
from partition.tracing.lowering.operations import Local, replaced
from partition.tracing.reading.code import Equation
from partition.tracing.ways.way import Total, Way, identity

ELEMENTWISE = {
    *"""abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp clz complex conj convert_element_type cos cosh digamma div eq eq_to erf erf_inv erfc exp
    exp2 expm1 floor ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma
    log log1p log2 logistic lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or
    polygamma population_count pow real reduce_precision regularized_incomplete_beta rem round rsqrt
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan
    tanh threefry2x32 xor zeta""".split()  # noqa: SIM905
}
_REDUCTIONS = {f"reduce_{how}": how for how in ("sum", "prod", "max", "min", "and", "or", "xor")}
_SCANS = {"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"}
_ON_MATRICES = {"cholesky", "eig", "eigh", "lu", "qr", "svd", "triangular_solve"}
_ON_MATRICES |= {"geqrf", "householder_product", "tridiagonal_solve"}


def row_ways(e: Equation) -> Iterator[Way]:
    p, shape = e.params, e.outputs[0].shape
    first = e.inputs[0].shape if e.inputs else ()
    if e.name in ELEMENTWISE:
        for a, length in enumerate(shape):
            yield Way(e, [a if x.shape[a : a + 1] == (length,) else None for x in e.values])
    elif e.name == "tie":
        for a in range(-min(len(x.shape) for x in e.values), 0):
            yield Way(e, [len(x.shape) + a for x in e.values])
    elif e.name == "broadcast_in_dim":
        kept = {b: a for a, b in enumerate(p["broadcast_dimensions"]) if first[a] == shape[b]}
        yield from (Way(e, [kept.get(a), a], lengths={"shape": a}) for a in range(len(shape)))
    elif e.name == "iota":
        for a in range(len(shape)):
            yield _Numbers(e, [a]) if a == p["dimension"] else Way(e, [a], lengths={"shape": a})
    elif e.name == "transpose":
        yield from (Way(e, [old, new]) for new, old in enumerate(p["permutation"]))
    elif e.name == "squeeze":
        yield from (Way(e, pair) for pair in _remaining(len(first), p["dimensions"]))
    elif e.name in _REDUCTIONS or e.name in ("argmax", "argmin"):
        yield from (Way(e, pair) for pair in _remaining(len(first), p["axes"]))
        for a in p["axes"]:
            how = _REDUCTIONS.get(e.name)
            yield Total(e, [a, None], how) if how else _Extreme(e, [a, None], e.name[3:])
    elif e.name == "reduce":
        count = len(e.outputs)
        for old, new in _remaining(len(first), p["dimensions"]):
            yield Way(e, [*[old] * count, *[None] * count, *[new] * count])
    elif (mixed := _mixed(e, len(first))) is not None:
        for a in range(len(first)):
            if a not in mixed:
                yield (_Fourier if e.name == "fft" else Way)(e, [a] * len(e.values))


def _remaining(rank: int, removed: Collection[int]) -> list[tuple[int, int]]:
    return [(old, new) for new, old in enumerate(a for a in range(rank) if a not in removed)]


def _mixed(e: Equation, rank: int) -> Collection[int] | None:
    """For an operation that treats its other axes as a batch."""
    if e.name in _SCANS or e.name == "top_k":
        return [e.params.get("axis", -1) % rank]
    if e.name == "sort":
        return [e.params["dimension"]]
    if e.name == "fft":
        return range(rank - len(e.params["fft_lengths"]), rank)
    if e.name == "bitcast_convert_type":
        return range(len(e.outputs[0].shape), rank)
    if e.name == "lu_pivots_to_permutation":
        return [rank - 1]
    if e.name in _ON_MATRICES:
        return range(max(len(x.shape) for x in e.inputs) - 2, rank)
    return None


class _Fourier(Way):
    """Without batch axes of length 1, which XLA for CPUs may give a layout that it fails on."""

    def lower(self, b: Builder) -> None:
        e, result = self.e, b.define(self.e.outputs[0], self.axes[1])
        batch = result.shape[: -len(e.params["fft_lengths"])]
        single = [a for a, length in enumerate(batch) if length == 1]

        def run(x: Any) -> Any:
            return e.bind(lax.squeeze(x, single))[0].reshape(result.shape)

        b.emit("fft", run, self.operands(b), result)


class _Numbers(Way):
    """An iota along the divided axis."""

    def lower(self, b: Builder) -> None:
        (y,), (axis,) = self.e.outputs, self.axes
        assert axis is not None
        result, rows = b.define(y, axis), b.table(b.slots(y.shape[axis]).table)

        def run(rows: Any) -> Any:
            return lax.broadcast_in_dim(rows.astype(y.dtype), result.shape, [axis])

        b.emit("broadcast_in_dim", run, [rows], result)


@dataclass
class _Extreme(Total):
    """`argmax` or `argmin`. As in JAX, a NaN wins, and the first of equal values."""

    def lower(self, b: Builder) -> None:
        (x,), (y,), axis = self.e.inputs, self.e.outputs, self.axes[0]
        assert axis is not None
        slots, worst = b.slots(x.shape[axis]), identity(self.how, x.dtype)
        better = lax.gt if self.how == "max" else lax.lt

        def choose(one: Any, other: Any) -> Any:
            (u, i), (v, j) = one, other
            wins, ties = better(u, v) | ((u != u) & (v == v)), (u == v) | ((u != u) & (v != v))
            first = wins | (ties & (i < j))
            return lax.select(first, u, v), lax.select(first, i, j)

        def best(axis: int, values: Any, rows: Any) -> Any:
            start = jnp.asarray(worst, x.dtype), np.int32(slots.length)
            operands, start = vary_alike((values, rows), start)
            return lax.reduce(operands, start, choose, [axis])

        def own(values: Any, rows: Any) -> Any:
            return best(axis, values, lax.broadcast_in_dim(rows, values.shape, [axis]))

        rows = b.table(np.where(slots.real, slots.table, np.int32(slots.length)))
        found = [Local(y.shape, x.dtype), Local(y.shape, rows.dtype)]
        b.emit("reduce", own, [*self.operands(b, worst), rows], *found)
        b.combine(lambda *both: best(0, *both)[1].astype(y.dtype), found, b.define(y))


def alike(e: Equation, axis: int, **lengths: int) -> Way:
    """The same axis of every value that is not a scalar."""
    return Way(e, [axis if x.shape else None for x in e.values], lengths=lengths)


def with_entry(e: Equation, axis: int, **entries: Any) -> dict[str, Any]:
    """Parameters that have an entry for each axis, with new ones for one axis."""
    return {name: replaced(e.params[name], axis, value) for name, value in entries.items()}
