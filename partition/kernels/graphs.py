"""The differentiable operations on a graph's connections.

A value on connections is `[connection, feature, batch]`. Those that are padding are never read, and
get zeros.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from partition.kernels.buffers import Buffer, lengths, pieces
from partition.kernels.choice import KernelBackend
from partition.kernels.forms import Form, gradient
from partition.kernels.ragged import End, Ragged
from partition.kernels.tangents import with_tangent
from partition.kernels.varying import vary_alike, zeros


def propagate(
    backend: KernelBackend, graph: Ragged, x: Buffer, w: Array, by_source: Array | None = None
) -> Array:
    """y[t, f, b] = Σ over e = (s → t) of w[e, the head of f, b] x[s, f, b]

    A `w` with one example serves all. The backward pass is quicker with a copy of it `by_source`.
    """
    graph, x, w, by_source = vary_alike(graph, x, w, lax.stop_gradient(by_source))
    like = partial(zeros, (len(graph.starts) - 1, *pieces(x)[0].shape[1:]), w)
    return gradient(_Propagation(backend, w.shape[2] == 1), 2, (graph, by_source), x, w, like)


def gather(backend: KernelBackend, end: End, x: Buffer) -> Array:
    """For each connection, the row at that end."""
    end, x = vary_alike(end, x)
    like = partial(zeros, (len(end.sites), *pieces(x)[0].shape[1:]), end.sites)
    return gradient(_Incidence(backend), 1, end, x, like)


def aggregate(backend: KernelBackend, end: End, e: Array) -> Array:
    """For each site at that end, the sum of its connections."""
    end, e = vary_alike(end, e)
    like = partial(zeros, (len(end.starts) - 1, *e.shape[1:]), e)
    return gradient(_Incidence(backend), 0, end, like, e)


def largest(backend: KernelBackend, targets: End, e: Array) -> Array:
    """For each target, the largest of its connections, or 0. Equal ones share the gradient."""
    return _largest(backend, *vary_alike(targets, e))


def for_comparing(backend: KernelBackend, x: Array) -> Array:
    """A copy without derivatives. XLA may compute x anew for each reader and round it differently,
    so that no value would equal their maximum."""
    each = lax.iota(jnp.int32, len(x) + 1)
    return aggregate(backend, End(each[:-1], each), lax.stop_gradient(x))


def softmax(backend: KernelBackend, targets: End, e: Array) -> Array:
    return _softmax(backend, *vary_alike(targets, e))


@dataclass(frozen=True)
class _Propagation(Form):
    """Σ y·w x, of x, w and y."""

    backend: KernelBackend
    shared: bool  # whether w serves all examples
    copied: bool = True  # whether w is still the one whose copy is fixed

    def along(self, argument: int) -> Form:
        return replace(self, copied=self.copied and argument != 1)

    @property
    def batch_axes(self) -> tuple[int | None, ...]:
        return 2, None if self.shared else 2, 2

    def gradient(self, by: int, fixed: Any, *arguments: Any) -> Any:
        (graph, copy), (x, w, y) = fixed, arguments
        if by == 1:
            return self.backend.run("propagation_gradient", graph, x, y, shape=w.shape)
        read, rows = (y, lengths(x)) if by == 0 else (x, lengths(y))
        if by == 0 and self.copied and copy is not None:
            return self.backend.run(
                "propagate", graph.reversed(), y, copy, rows=rows, backwards=False
            )
        return self.backend.run("propagate", graph, read, w, rows=rows, backwards=by == 0)


@dataclass(frozen=True)
class _Incidence(Form):
    """Σ over connections k of e[k]·x[the site at one end of k], of x and e."""

    backend: KernelBackend
    batch_axes = 2, 2

    def gradient(self, by: int, fixed: Any, *arguments: Any) -> Any:
        x, e = arguments
        if by == 1:
            return self.backend.run("gather", fixed.sites, x)
        return self.backend.run("aggregate", fixed, e, rows=lengths(x))


def _largest_tangent(backend: KernelBackend, y: Array, operands: Any, tangents: Any) -> Array:
    targets, e = operands
    e = for_comparing(backend, e)
    wins = e == gather(backend, targets, _largest(backend, targets, e))
    winners = aggregate(backend, targets, wins.astype(e.dtype))
    return aggregate(backend, targets, jnp.where(wins, tangents[1], 0)) / jnp.maximum(winners, 1)


@with_tangent(_largest_tangent, static=1)
def _largest(backend: KernelBackend, targets: End, e: Array) -> Array:
    return backend.run("largest", targets, e)


def _softmax_tangent(backend: KernelBackend, y: Array, operands: Any, tangents: Any) -> Array:
    targets, de = operands[0], tangents[1]
    return y * (de - gather(backend, targets, aggregate(backend, targets, y * de)))


@with_tangent(_softmax_tangent, static=1)
def _softmax(backend: KernelBackend, targets: End, e: Array) -> Array:
    return backend.run("softmax", targets, e)
