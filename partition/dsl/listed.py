"""The data for a `GraphInput`: lists with a matrix, or an array, for each example."""

import reprlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from partition.dsl import edges
from partition.errors import UsageError
from partition.ir.connectivity import Changing, On, ranges


@dataclass(frozen=True)
class Listed:
    """The rows of all examples, end to end."""

    values: Any
    counts: np.ndarray  # of each example's rows
    on: On

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(np.append([0], self.counts))

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, examples: Any) -> "Listed":
        counts = self.counts[examples]
        return Listed(self.values[ranges(self.starts[:-1][examples], counts)], counts, self.on)

    def each(self) -> list[Any]:
        return [self.values[a:b] for a, b in zip(self.starts, self.starts[1:], strict=False)]


@dataclass(frozen=True)
class Graphs:
    """Each example's matrix. Its sites have their own numbers, from 0."""

    degrees: Listed
    columns: Listed
    values: Listed

    def __len__(self) -> int:
        return len(self.degrees)

    def __getitem__(self, examples: Any) -> "Graphs":
        return Graphs(self.degrees[examples], self.columns[examples], self.values[examples])

    def counts(self, on: On) -> np.ndarray:
        return (self.columns if on.connections else self.degrees).counts


def flattened(batch: Mapping[str, Any]) -> dict[str, Any]:
    """With the rows of all examples as one array."""
    return {k: x.values if isinstance(x, Listed) else x for k, x in batch.items()}


def read_graphs(graph: Changing, given: Any, place: str, examples: Any = None) -> Graphs:
    """`examples` are their numbers, for messages."""
    if isinstance(given, Graphs):
        return given
    matrices = _each(given, place, "a SciPy sparse matrix")
    numbers = range(len(matrices)) if examples is None else examples
    if len(numbers) != len(matrices):
        raise UsageError(
            f"{place} has {len(matrices)} matrices for {len(numbers)} indices; give one for each"
        )
    if any(map(_is_traced, matrices)):
        raise UsageError(
            f"{place} is traced, but the host must read it; pass the graphs from outside jit, as "
            "pt.train does, or use pt.split with lists of edges"
        )
    if all(map(is_square_csr, matrices)) and _is_clean(found := _joined(graph, matrices)):
        return found
    pairs = zip(matrices, numbers, strict=True)
    return _joined(graph, [cleaned(x, f"{place} of example {n}") for x, n in pairs])


def is_square_csr(matrix: Any) -> bool:
    return getattr(matrix, "format", None) == "csr" and matrix.shape[:1] == matrix.shape[1:]


def cleaned(matrix: Any, place: str) -> Any:
    """As `Propagate` reads a fixed matrix. It may have no sites."""
    from scipy import sparse

    empty = getattr(matrix, "shape", None) == (0, 0)
    return sparse.csr_array((0, 0)) if empty else edges.square(place, matrix)


def _joined(graph: Changing, matrices: Sequence[Any]) -> Graphs:
    sites = np.array([len(x.indptr) - 1 for x in matrices], int)
    counts = np.array([len(x.indices) for x in matrices], int)
    starts, columns, values = (
        np.concatenate([np.zeros(0, np.int32), *(getattr(x, name) for x in matrices)])
        for name in ("indptr", "indices", "data")
    )
    degrees = np.delete(np.diff(starts), np.cumsum(sites + 1)[:-1] - 1)
    rows = (Listed(x, counts, On(graph, connections=True)) for x in (columns, values))
    return Graphs(Listed(degrees, sites, On(graph, connections=False)), *rows)


def _is_clean(graphs: Graphs) -> bool:
    """Whether the entries are the connections, in their order. It checks all matrices at once."""
    degrees, columns, values = graphs.degrees.values, graphs.columns.values, graphs.values.values
    if degrees.min(initial=0) < 0 or not degrees.sum() == len(columns) == len(values):
        return False
    sites, firsts = (
        graphs.degrees.counts.repeat(graphs.columns.counts),
        np.cumsum(degrees) - degrees,
    )
    ascends = np.diff(columns, prepend=-1) > 0
    ascends[firsts[degrees > 0]] = True
    real = values.dtype.kind == "f" or values.dtype.kind in "iu"
    good = (columns >= 0) & (columns < sites) & (values != 0)
    return real and bool((ascends & good & (abs(values) <= np.finfo(np.float32).max)).all())


def read_rows(on: On, graphs: Graphs, given: Any, place: str, examples: Any = None) -> Listed:
    """From one array for each example. Some may be traced."""
    counts = graphs.counts(on)
    if isinstance(given, Listed) and np.array_equal(given.counts, counts):
        return replace(given, on=on)
    arrays = given.each() if isinstance(given, Listed) else _each(given, place, "an array")
    numbers = range(len(counts)) if examples is None else examples
    if len(arrays) != len(counts):
        raise UsageError(
            f"{place} has {len(arrays)} arrays for {len(counts)} graphs; give one for each"
        )
    xp = next((x.__array_namespace__() for x in arrays if _is_traced(x)), np)
    for i, number in enumerate(numbers):
        try:
            dense = arrays[i].toarray() if hasattr(arrays[i], "toarray") else arrays[i]
            arrays[i] = xp.asarray(dense)
        except ValueError:
            raise UsageError(
                f"{place} has rows of unequal lengths in example {number}; give each row the "
                "same features"
            ) from None
    like = next((x for x in arrays if x.ndim and len(x)), None)
    for x, count, number in zip(arrays, counts.tolist(), numbers, strict=True):
        if x.shape[:1] != (count,):
            kind = "connections (repeated and zero entries are not counted)"
            raise UsageError(
                f"{place} has shape {x.shape} in example {number}, whose {on.graph.name!r} has "
                f"{count} {kind if on.connections else 'sites'}; give a row for each"
            )
        if like is not None and count and x.shape[1:] != like.shape[1:]:
            raise UsageError(
                f"{place} has shape {x.shape} in example {number}, but {like.shape} in another; "
                "give all examples the same features"
            )
    some = [x for x in arrays if len(x)] or arrays[:1] or [np.zeros(0)]
    return Listed(xp.concatenate(some), counts, on)


def _is_traced(x: Any) -> bool:
    return "jax" in sys.modules and isinstance(x, sys.modules["jax"].core.Tracer)


def fits(on: On, graphs: Graphs, given: Any) -> bool:
    """Whether that has an array with the right rows for each example."""
    if not isinstance(given, list | tuple | np.ndarray):
        return False
    lengths = [len(x) if isinstance(x, list) else next(iter(np.shape(x)), -1) for x in given]
    return lengths == graphs.counts(on).tolist()


def _each(given: Any, place: str, what: str) -> list[Any]:
    stacked = hasattr(given, "__array__") and (given.ndim > 1 or given.dtype == object)
    if not (isinstance(given, list | tuple) or stacked):
        raise UsageError(
            f"{place} is {reprlib.repr(given)}; give a list, with {what} for each example"
        )
    return [*given]
