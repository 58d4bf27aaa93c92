"""The differentiable operations, with backward passes that keep no patches."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from partition.kernels.buffers import Buffer, lengths, pieces
from partition.kernels.choice import KernelBackend
from partition.kernels.convolution import Convolution
from partition.kernels.cuda.schedule import Scheduled, plain
from partition.kernels.forms import Form, gradient, linear
from partition.kernels.order import after
from partition.kernels.protocol import Geometry
from partition.kernels.ragged import Ragged, Table, count_sites
from partition.kernels.tangents import filled, moves, with_tangent
from partition.kernels.varying import vary_alike, zeros

_X, _W, _Y = range(3)  # the arguments of a product's form
_FEW = 8


def table_of(tables: Mapping[str, Any]) -> Any:
    """A link's tables as the products take them."""
    table = Ragged(**tables["graph"]) if "graph" in tables else tables["taps"]
    return Scheduled(table, **tables["schedules"]) if "schedules" in tables else table


def local_product(
    backend: KernelBackend,
    table: Table,
    x: Buffer,
    w: Array,
    bias: Array,
    *,
    batch_first: bool = False,
    rectify: bool = False,
    boxes: Geometry | None = None,
) -> Array:
    """y[s, f, b] = bias[s, f] + Σ over t and c of w[s, t, c, f] x[table[s, t], c, b]

    A `w` of [taps, c, f] serves all sites, as does a bias of one row.
    With a ragged table it is [connections, c, f].
    An x that is `batch_first` is [b, site, c], of any type. `rectify` applies a ReLU.
    With `boxes` it is XLA's convolution, and the table is as `convolution` describes.
    """
    table, x, w, bias = vary_alike(table, x, w, bias)
    x = x if batch_first else _as(backend.dtype, x)
    return _product(_form(backend, batch_first, boxes), rectify, table, x, w, bias)


def narrow_product(
    backend: KernelBackend, table: Table, x: Buffer, w: Array, bias: Array, *, batch_first: bool
) -> Array:
    """`local_product` for weights in a `NARROW` type. It has no derivatives."""
    operands = vary_alike(table, x, w, bias)
    return backend.run("forward", *operands, batch_first=batch_first, rectify=False)


def transposed_product(
    backend: KernelBackend, table: Any, x: Array, w: Array, outputs: int, boxes: Geometry | None
) -> Array:
    """y[table[s, t], c, b] += Σ over f of w[s, t, c, f] x[s, f, b], on `outputs` sites"""
    table, x, w = vary_alike(table, x, w)
    like = partial(zeros, (outputs, w.shape[-2], x.shape[2]), x)
    return gradient(_form(backend, False, boxes), _X, table, like, (w, None), x)


def linear_product(backend: KernelBackend, x: Array, w: Array, bias: Array, rectify: bool) -> Array:
    """y[s, f, b] = bias[f] + Σ over c of w[c, f] x[s, c, b]"""
    x, w, bias = vary_alike(x, w, bias)
    return _product(_Linear(backend, False), rectify, (), x.astype(backend.dtype), w, bias)


def with_huge_pages(backend: KernelBackend, x: Array) -> Array:
    """`x`. A program that needs its gradient asks for huge pages for all its temporary memory."""
    return linear(lambda same: same, lambda dx: after(backend.run("huge_pages"), dx), x)


@with_tangent(lambda _, y, x, dx: jnp.where(y > 0, dx[0], 0), static=1)
def rectified(backend: KernelBackend, x: Array) -> Array:
    """A ReLU whose backward pass keeps only its result."""
    return backend.run("held", jnp.maximum(x, 0))


def dense_product(backend: KernelBackend, sums: str, w: Array, x: Array) -> Array:
    """The matrix product that `sums` spells, as for `einsum`."""
    w, x = vary_alike(w, x)  # before x is rounded, so that its gradient is summed in float32
    of_w, of_x, of_y = sums.replace("->", ",").split(",")
    sizes = dict(zip(of_w + of_x, w.shape + x.shape, strict=True))
    like = partial(zeros, tuple(map(sizes.__getitem__, of_y)), x)
    return gradient(_Dense(backend, (of_x, of_w, of_y)), _Y, (), x.astype(backend.dtype), w, like)


def max_pool(backend: KernelBackend, table: Array, x: Buffer) -> Array:
    """y[s] = the largest x[table[s, t]]. The first of equal taps gets the gradient."""
    table, x = vary_alike(table, x)
    return _largest(backend, table, _as(backend.dtype, x))


def sum_pool(backend: KernelBackend, table: Array, x: Buffer) -> Array:
    """y[s] = Σ over t of x[table[s, t]]"""
    table, x = vary_alike(table, x)
    like = partial(zeros, (len(table), *pieces(x)[0].shape[1:]), table)
    return gradient(_Pool(backend), 1, (table, None), x, like)


def transpose(backend: KernelBackend, x: Array, leading: int = 1) -> Array:
    """Moves the `leading` axes behind the others: the batch from first to last, or back.

    It keeps all axes, since XLA copies a result that it must reshape to one with an axis of size 1.
    """
    if 1 in (math.prod(x.shape[:leading]), math.prod(x.shape[leading:])):  # nothing moves
        return x.reshape(*x.shape[leading:], *x.shape[:leading])
    there, back = (
        partial(backend.run, "transpose", leading=n) for n in (leading, x.ndim - leading)
    )
    axes = *range(leading, x.ndim), *range(leading)
    return linear(there, back, x, like=lambda: jnp.transpose(x, axes))


def repeated(x: Array, count: int, axis: int) -> Array:
    """Along an axis of size 1. XLA's CPU adds a few slices sooner than it sums along an axis."""
    if not 1 < count <= _FEW:
        return jnp.repeat(x, count, axis)
    there = partial(jnp.repeat, repeats=count, axis=axis)
    return linear(there, lambda dy: reduce(jnp.add, jnp.split(dy, count, axis)), x)


@dataclass(frozen=True)
class _Product(Form):
    """Σ y·(w x + bias), of x, the pair (w, bias), and y. The table is fixed."""

    backend: KernelBackend | Convolution
    batch_first: bool
    biased: bool = True
    fused: bool = False  # with a ReLU, only for `_product`, which has a tangent of its own

    @property
    def batch_axes(self) -> tuple[int | None, ...]:
        return 0 if self.batch_first else 2, None, 2

    def result_shape(self, table: Any, x: Buffer, bias: Array) -> tuple[int, ...]:
        sites = len(bias) if isinstance(self.backend, Convolution) else count_sites(plain(table))
        return sites, bias.shape[1], pieces(x)[0].shape[0 if self.batch_first else 2]

    def along(self, argument: int) -> Form:
        return replace(self, biased=self.biased and argument != _X)

    def gradient(self, by: int, fixed: Any, *arguments: Any) -> Any:
        x, (w, bias), y = arguments
        run = partial(self.backend.run, batch_first=self.batch_first)
        if by == _X:
            return run("input_gradient", fixed, w, y, inputs=lengths(x, int(self.batch_first)))
        if by == _Y:
            bias = bias if self.biased and bias is not None else zeros((1, y.shape[1]), w)
            return run("forward", fixed, x, w, bias, rectify=self.fused)
        dw, dbias = run("weight_gradient", fixed, x, y, shape=w.shape)
        dbias = dbias.sum(0, keepdims=True) if bias is not None and bias.shape[0] == 1 else dbias
        return dw, None if bias is None else dbias if self.biased else jnp.zeros_like(dbias)


def _form(backend: KernelBackend, batch_first: bool, boxes: Geometry | None) -> _Product:
    return _Product(Convolution(backend, boxes) if boxes else backend, batch_first)


@dataclass(frozen=True)
class _Linear(_Product):
    """The same with one matrix for all sites, each of which reads itself."""

    def result_shape(self, table: Any, x: Any, bias: Array) -> tuple[int, ...]:
        return len(x), len(bias), x.shape[2]

    def gradient(self, by: int, fixed: Any, *arguments: Any) -> Any:
        (x, (w, bias), y), run = arguments, self.backend.run
        if by == _X:
            return run("linear", y, w.T, None, rectify=False)
        if by == _Y:
            return run("linear", x, w, bias if self.biased else None, rectify=self.fused)
        dw, dbias = run("linear_gradient", x, y)
        return dw, None if bias is None else dbias if self.biased else jnp.zeros_like(dbias)


def _product_tangent(form: _Product, rectify: bool, y: Array, operands: Any, tangents: Any) -> Any:
    (table, x, w, _), (_, dx, dw, dbias) = operands, tangents
    like, terms = partial(zeros, y.shape, y), []
    if moves(dx):
        terms.append(gradient(form.along(_X), _Y, table, filled(dx, x), (w, None), like))
    if moves((dw, dbias)):
        weights = filled(dw, w), dbias if moves(dbias) else None
        terms.append(gradient(form, _Y, table, x, weights, like))
    dy = reduce(jnp.add, terms).astype(y.dtype)
    return jnp.where(y > 0, dy, 0) if rectify else dy


@with_tangent(_product_tangent, static=2)
def _product(
    form: _Product, rectify: bool, table: Table, x: Buffer, w: Array, bias: Array
) -> Array:
    shape = form.result_shape(table, x, bias)
    y = gradient(replace(form, fused=rectify), _Y, table, x, (w, bias), partial(zeros, shape, w))
    return y.astype(form.backend.dtype)


@dataclass(frozen=True)
class _Dense(Form):
    """The sum of three matrices' products, whose `axes` are spelled as for `einsum`."""

    backend: KernelBackend
    axes: tuple[str, str, str]

    def gradient(self, by: int, fixed: Any, *arguments: Any) -> Any:
        # In the order that needs no transposing.
        others = sorted({_X, _W, _Y} - {by}, key=lambda i: self.axes[by][0] not in self.axes[i])
        sums = f"{','.join(self.axes[i] for i in others)}->{self.axes[by]}"
        return self.backend.run("dense", *(arguments[i] for i in others), sums=sums)


@dataclass(frozen=True)
class _Pool(Form):
    """Σ y·x over all taps of a window, or over the one where the fixed values are largest."""

    backend: KernelBackend

    def gradient(self, by: int, fixed: Any, *arguments: Any) -> Any:
        (table, values), (x, y) = fixed, arguments
        if by == 0:
            return self.backend.run("pool_gradient", table, values, y, inputs=lengths(x))
        if values is None:
            return self.backend.run("pool", table, x, largest=False)
        return self.backend.portable.run("pick", table, values, x)


def _largest_tangent(backend: KernelBackend, y: Array, operands: Any, tangents: Any) -> Array:
    table, x = operands
    fixed = table, lax.stop_gradient(x)
    return gradient(_Pool(backend), 1, fixed, filled(tangents[1], x), partial(zeros, y.shape, y))


@with_tangent(_largest_tangent, static=1)
def _largest(backend: KernelBackend, table: Array, x: Buffer) -> Array:
    return backend.run("pool", table, x, largest=True)


def _as(dtype: Any, x: Buffer) -> Buffer:
    return jax.tree.map(lambda piece: piece.astype(dtype), x)
