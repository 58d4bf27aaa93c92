"""The differentiable operations, with backward passes that keep no patches."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from partition.kernels.buffers import Buffer, pieces
from partition.kernels.choice import Kernel
from partition.kernels.order import after
from partition.kernels.ragged import Table
from partition.kernels.varying import vary_alike, zeros


def local_product(
    kernel: Kernel,
    table: Table,
    x: Buffer,
    w: Array,
    bias: Array,
    *,
    batch_first: bool = False,
    rectify: bool = False,
) -> Array:
    """y[s, f, b] = bias[s, f] + Σ over t and c of w[s, t, c, f] x[table[s, t], c, b]

    A `w` of [taps, c, f] serves all sites. With a ragged table it is [connections, c, f].
    An x that is `batch_first` is [b, site, c], of any type. `rectify` applies a ReLU.
    """
    table, x, w, bias = vary_alike(table, x, w, bias)
    x = x if batch_first else _as(kernel.dtype, x)
    return _product(kernel, batch_first, rectify, table, x, w, bias)


def transposed_product(kernel: Kernel, table: Array, x: Array, w: Array, outputs: int) -> Array:
    """y[table[s, t], c, b] += Σ over f of w[s, t, c, f] x[s, f, b], on `outputs` sites"""
    return _transposed(kernel, outputs, *vary_alike(table, x, w))


def with_huge_pages(kernel: Kernel, x: Array) -> Array:
    """`x`. The program that computes it asks for huge pages for all its temporary memory."""
    return after(kernel.run("huge_pages"), x)


def dense_product(kernel: Kernel, sums: str, w: Array, x: Array) -> Array:
    """The matrix product that `sums` spells, as for `einsum`."""
    w, x = vary_alike(w, x)  # before x is rounded, so that its gradient is summed in float32
    return _dense(kernel, sums, w, x.astype(kernel.dtype))


def max_pool(kernel: Kernel, table: Array, x: Buffer) -> Array:
    """y[s] = the largest x[table[s, t]]. The first of equal taps gets the gradient."""
    table, x = vary_alike(table, x)
    return _pool(kernel, True, _sizes(x), table, _as(kernel.dtype, x))


def sum_pool(kernel: Kernel, table: Array, x: Buffer) -> Array:
    """y[s] = Σ over t of x[table[s, t]]"""
    return _pool(kernel, False, _sizes(x), *vary_alike(table, x))


@partial(jax.custom_vjp, nondiff_argnums=(0, 2))
def transpose(kernel: Kernel, x: Array, leading: int = 1) -> Array:
    """Moves the `leading` axes behind the others: the batch from first to last, or back.

    It keeps all axes, since XLA copies a result that it must reshape to one with an axis of size 1.
    """
    return kernel.run("transpose", x, leading=leading)


transpose.defvjp(
    lambda kernel, x, leading: (transpose(kernel, x, leading), None),
    lambda kernel, leading, _, dy: (transpose(kernel, dy, dy.ndim - leading),),
)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _product(kernel: Kernel, batch_first: bool, rectify: bool, *operands: Any) -> Array:
    return kernel.run("forward", *operands, batch_first=batch_first, rectify=rectify).astype(
        kernel.dtype
    )


def _product_forward(
    kernel: Kernel, batch_first: bool, rectify: bool, *operands: Any
) -> tuple[Array, Any]:
    y = _product(kernel, batch_first, rectify, *operands)
    return y, (*operands[:3], y if rectify else None)


def _product_backward(
    kernel: Kernel, batch_first: bool, rectify: bool, saved: Any, dy: Array
) -> tuple[Any, ...]:
    table, x, w, y = saved
    dy, dx = (jnp.where(y > 0, dy, 0) if rectify else dy).astype(jnp.float32), None
    # Two calls, so that the compiler drops a gradient that nobody uses.
    run = partial(kernel.run, batch_first=batch_first)
    if jnp.issubdtype(dtype := pieces(x)[0].dtype, jnp.floating):
        dx = _as(dtype, run("input_gradient", table, w, dy, inputs=_sizes(x, int(batch_first))))
    return None, dx, *run("weight_gradient", table, x, dy, shape=w.shape)


_product.defvjp(_product_forward, _product_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _transposed(kernel: Kernel, outputs: int, table: Array, x: Array, w: Array) -> Array:
    return kernel.run("input_gradient", table, w, x, inputs=(outputs,), batch_first=False)


def _transposed_forward(kernel: Kernel, outputs: int, *operands: Array) -> tuple[Array, Any]:
    return _transposed(kernel, outputs, *operands), operands


def _transposed_backward(kernel: Kernel, _: int, saved: Any, dy: Array) -> tuple[Any, ...]:
    table, x, w = saved
    run = partial(kernel.run, batch_first=False)
    dx = run("forward", table, dy, w, zeros(x.shape[:2], x), rectify=False)
    return None, dx, run("weight_gradient", table, dy, x, shape=w.shape)[0]


_transposed.defvjp(_transposed_forward, _transposed_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _dense(kernel: Kernel, sums: str, w: Array, x: Array) -> Array:
    return kernel.run("dense", w, x, sums=sums)


def _dense_forward(kernel: Kernel, sums: str, *operands: Array) -> tuple[Array, Any]:
    return _dense(kernel, sums, *operands), operands


def _dense_backward(kernel: Kernel, sums: str, saved: Any, dy: Array) -> tuple[Any, ...]:
    (w, x), (of_w, of_x, of_y) = saved, sums.replace("->", ",").split(",")
    dx = kernel.run("dense", w, dy, sums=f"{of_w},{of_y}->{of_x}")
    factors = (dy, x) if of_w[0] in of_y else (x, dy)  # in the order that needs no transposing
    axes = (of_y, of_x) if of_w[0] in of_y else (of_x, of_y)
    return kernel.run("dense", *factors, sums=f"{','.join(axes)}->{of_w}"), dx.astype(x.dtype)


_dense.defvjp(_dense_forward, _dense_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _pool(kernel: Kernel, largest: bool, inputs: tuple[int, ...], table: Array, x: Buffer) -> Array:
    return kernel.run("pool", table, x, largest=largest)


def _pool_forward(
    kernel: Kernel, largest: bool, inputs: tuple[int, ...], table: Array, x: Buffer
) -> tuple[Array, Any]:
    return _pool(kernel, largest, inputs, table, x), (table, x if largest else None)


def _pool_backward(
    kernel: Kernel, largest: bool, inputs: tuple[int, ...], saved: Any, dy: Array
) -> tuple[Any, ...]:
    dx = kernel.run("pool_gradient", *saved, dy, inputs=inputs)
    return None, _as(kernel.dtype, dx) if largest else dx


_pool.defvjp(_pool_forward, _pool_backward)


def _as(dtype: Any, x: Buffer) -> Buffer:
    return jax.tree.map(lambda piece: piece.astype(dtype), x)


def _sizes(x: Buffer, axis: int = 0) -> tuple[int, ...]:
    return tuple(piece.shape[axis] for piece in pieces(x))
