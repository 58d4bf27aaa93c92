"""Graphs as users bring them: a matrix of connections, or two columns of names."""

import reprlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress, islice
from operator import length_hint
from typing import Any
from unicodedata import normalize
from weakref import WeakValueDictionary

import numpy as np

from partition.errors import UsageError
from partition.ir.arrays import Data
from partition.ir.connectivity import MOST_SITES, Edges

MOST_INDEX = 2**31 - 1
_FROM_LIST = "make its matrix with pt.edge_matrix(source, target, sources=..., targets=...)"


_in_use: WeakValueDictionary[str, Any] = WeakValueDictionary()


@dataclass(frozen=True)
class Weighted:
    edges: Edges
    values: Data  # of each connection


def edge_matrix(
    source: Iterable[Any],
    target: Iterable[Any],
    *,
    values: Iterable[float] | None = None,
    sources: Iterable[Any] | None = None,
    targets: Iterable[Any] | None = None,
    drop_unlisted: bool = False,
) -> tuple[Any, list[Any], list[Any]]:
    """A connectivity from two columns of names, as `(matrix, sources, targets)`.

    The SciPy matrix has a row for each of `targets`, and a column for each of `sources`. Those two
    lists follow the names' first appearance, unless you give them: `sources` must be in the order
    of the layer's input. Names are compared exactly. A repeated edge counts once, or with `values`,
    a number for each edge, its values add up. An edge with a name that a given list lacks is
    refused, or with `drop_unlisted` left out.

    >>> matrix, snps, genes = edge_matrix(["rs1", "rs2", "rs2"], ["APOE", "APOE", "TOMM40"])
    >>> matrix.toarray().tolist(), snps, genes
    ([[1.0, 1.0], [0.0, 1.0]], ['rs1', 'rs2'], ['APOE', 'TOMM40'])
    """
    from scipy import sparse

    source, target = checked_names("source", source), checked_names("target", target)
    if len(source) != len(target) or not target:
        raise UsageError(
            f"edge_matrix: source has {len(source)} names and target has {len(target)}; give one "
            "of each for every edge"
        )
    entries = np.ones(len(target), bool) if values is None else _values(values, len(target))
    sources = None if sources is None else checked_names("sources", sources, MOST_SITES)
    targets = None if targets is None else checked_names("targets", targets, MOST_SITES)
    if drop_unlisted:
        kept = _listed(source, sources) & _listed(target, targets)
        if not kept.any():
            raise UsageError(
                "edge_matrix: no edge has both of its names in sources and targets; the first is "
                f"from {source[0]!r} to {target[0]!r}, so name your sites in that way"
            )
        source, target, entries = (
            [*compress(source, kept)],
            [*compress(target, kept)],
            entries[kept],
        )
    columns, sources = _number("source", source, sources)
    rows, targets = _number("target", target, targets)
    shape = len(targets), len(sources)
    return sparse.csr_array((entries, (rows, columns)), shape).astype(np.float32), sources, targets


def _values(given: Any, count: int) -> np.ndarray:
    values = np.asarray([*islice(given, count + 1)] if isinstance(given, Iterable) else None)
    if values.shape != (count,) or values.dtype.kind not in "biuf":
        raise UsageError(
            f"edge_matrix: values is {reprlib.repr(given)}; give a number for each of the {count} "
            "edges"
        )
    if not (good := abs(values := values.astype(float)) <= np.finfo(np.float32).max).all():
        row = good.argmin()
        raise UsageError(
            f"edge_matrix: values[{row}] is {values[row]}; give a finite number, or drop that row"
        )
    return values


def checked_names(
    what: str, column: Any, most: int = MOST_INDEX, place: str = "edge_matrix"
) -> list[Any]:
    unordered = isinstance(column, str | bytes | set | frozenset)
    if unordered or not isinstance(column, Iterable) or getattr(column, "ndim", 1) != 1:
        raise UsageError(
            f"{place}: {what} is {reprlib.repr(column)}; give one column of names, in order"
        )
    if column[most:] if isinstance(column, range) else length_hint(column) > most:
        raise UsageError(f"{place}: {what} is {reprlib.repr(column)}; the limit is {most:,} names")
    names = column.tolist() if hasattr(column, "tolist") else list(column)
    # From there on, neighbouring whole numbers are the same float.
    dtype: Any = np.asarray(column).dtype if hasattr(column, "dtype") else np.dtype(float)
    exact = 2 ** (np.finfo(dtype if dtype.kind == "f" else float).nmant + 1)
    for row, name in enumerate(names):
        if isinstance(name, float) and name.is_integer() and abs(name) >= exact:
            raise UsageError(
                f"{place}: {what}[{row}] is the float {name!r}, which has lost digits; give "
                'integers or strings (in pandas, read the column with dtype="Int64" or dtype=str)'
            )
        # NaN is how pandas reads an empty cell, and also a name such as "NA".
        if not (name.strip() if isinstance(name, str) else _is_whole(name)):
            raise UsageError(
                f"{place}: {what}[{row}] is {name!r}; give a name or a whole number, or drop "
                'that row (pandas reads a name such as "NA" only with keep_default_na=False)'
            )
    return names


def _is_whole(name: Any) -> bool:
    return isinstance(name, int | np.integer) or (isinstance(name, float) and name.is_integer())


def as_text(name: Any) -> str:
    """A name as a file would hold it."""
    return str(int(name)) if _is_whole(name) else normalize("NFC", str(name).strip())


def _listed(column: list[Any], names: list[Any] | None) -> np.ndarray:
    """With those that differ from a listed name only in form, which are then refused."""
    known = {*map(as_text, names or ())}
    return np.array([names is None or as_text(name) in known for name in column])


def _number(what: str, column: list[Any], given: list[Any] | None) -> tuple[np.ndarray, list[Any]]:
    """Each name's position in the list of names, and that list."""
    names = list(dict.fromkeys(column)) if given is None else given
    # "A" beside "A ", or 1 beside "1", would silently be two sites.
    stripped = [as_text(name) for name in names]
    if len(set(stripped)) < len(names):
        twice = Counter(stripped).most_common(1)[0][0]
        forms = [name for name, bare in zip(names, stripped, strict=True) if bare == twice][:2]
        fix = "make all names strings, or all numbers"
        if all(isinstance(form, str) for form in forms):
            fix = "strip the spaces from the names, and give accents one Unicode form"
        fix = "list each name once" if forms[0] == forms[1] else fix
        raise UsageError(f"edge_matrix: the {what}s have both {forms[0]!r} and {forms[1]!r}; {fix}")
    positions = {name: position for position, name in enumerate(names)}
    numbers = np.array([positions.get(name, -1) for name in column], np.int64)
    if (numbers < 0).any():
        row = int(numbers.argmin())
        fix = "add it there, or leave out such edges with drop_unlisted=True"
        fix = "write it as it is there" if as_text(column[row]) in stripped else fix
        raise UsageError(
            f"edge_matrix: {what}[{row}] is {column[row]!r}, which is not in {what}s "
            f"({reprlib.repr(names)}); {fix}"
        )
    return numbers, names


def from_matrix(place: str, matrix: Any) -> Edges:
    """The nonzeros of a matrix of output sites by input sites."""
    if isinstance(matrix, Edges | Weighted):
        return matrix if isinstance(matrix, Edges) else matrix.edges
    from scipy import sparse

    given = matrix
    if not sparse.issparse(matrix):
        matrix = np.asarray(np.ma.filled(matrix, 0) if hasattr(matrix, "shape") else None)
    if matrix.ndim != 2 or matrix.dtype.kind not in "biufc":
        raise UsageError(
            f"{place} is {reprlib.repr(given)}; give a SciPy sparse matrix of output sites by "
            "input sites, such as the first result of pt.edge_matrix"
        )
    if min(matrix.shape) < 1 or max(matrix.shape) > MOST_SITES:
        raise UsageError(
            f"{place} has shape {matrix.shape}; each side needs 1 to {MOST_SITES:,} sites"
        )
    merged = matrix
    if not _is_clean(matrix):
        _check_entries(place, matrix)
        # Before duplicates merge, so that values cannot cancel.
        rows, columns = matrix.nonzero()
        merged = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), matrix.shape)
        merged.sum_duplicates()
    if merged.nnz > MOST_INDEX:
        raise UsageError(f"{place} has {merged.nnz:,} connections; the limit is {MOST_INDEX:,}")
    return _one_copy(Edges(merged.indptr, merged.indices, matrix.shape[1]))


def with_values(place: str, matrix: Any) -> Weighted:
    """The same with their values, of which duplicates add up."""
    if isinstance(matrix, Weighted):
        return Weighted(matrix.edges, matrix.values)
    from scipy import sparse

    edges = from_matrix(place, matrix)
    if _is_clean(matrix):
        values = matrix.data
    else:
        given = matrix if sparse.issparse(matrix) else np.asarray(np.ma.filled(matrix, 0))
        summed = sparse.csr_array(given.astype(np.result_type(given.dtype, float)))
        values = summed[edges.rows(), edges.columns] if len(edges.columns) else np.zeros(0)
    if not (good := np.isreal(values) & (abs(values) <= np.finfo(np.float32).max)).all():
        at = good.argmin()
        raise UsageError(
            f"{place} has {values[at]} in row {edges.rows()[at]}, column {edges.columns[at]}; give "
            "finite, real values (dividing by a degree of 0 gives others)"
        )
    return Weighted(edges, _one_copy(Data(values.real.astype(np.float32))))


def _is_clean(matrix: Any) -> bool:
    """Whether its entries are its connections, in their order. Then a large one is read quickly."""
    if getattr(matrix, "format", None) != "csr":
        return False
    # A new one, since SciPy remembers the answer even if the indices are then changed.
    fresh = type(matrix)((matrix.data, matrix.indices, matrix.indptr), matrix.shape)
    whole = len(matrix.data) == matrix.nnz
    return whole and fresh.has_canonical_format and bool((abs(matrix.data) > 0).all())


def _one_copy(x: Any) -> Any:
    """For all the layers that are given the same matrix."""
    return _in_use.setdefault(repr(x), x)


def _check_entries(place: str, matrix: Any) -> None:
    """Refuses two things whose nonzeros are not the connections that their user means."""
    rows, columns = (matrix != matrix).nonzero()
    if len(rows):
        raise UsageError(
            f"{place} has NaN in row {rows[0]}, column {columns[0]}, which is how pandas reads a "
            "blank cell; if a blank means no connection, give table.fillna(0)"
        )
    if isinstance(matrix, np.ndarray) and len(matrix) == 2 and matrix.dtype.kind in "iu":
        count = matrix.shape[1]
        if count > 2 and matrix.max() > 1 and np.isin(matrix, np.arange(count + 1)).all():
            raise UsageError(
                f"{place} has shape {matrix.shape} and holds whole numbers, as a list of edges "
                f"does; {_FROM_LIST}, or if it is a matrix, give connectivity != 0"
            )


def check_fit(edges: Edges, shape: tuple[int, ...], sites: int, what: str = "connectivity") -> None:
    """Refuses a matrix whose columns are not the `sites` of an input of `shape`."""
    rows, columns = edges.grid[0], edges.inputs
    if columns == sites:
        return
    if rows == sites:
        fix = (
            f"it looks transposed: pass {what}.T (or, if the layer leads from some sites to "
            "the same ones, give pt.edge_matrix one list as both sources= and targets=)"
        )
    elif sites == len(edges.columns) and what == "matrix":
        fix = "pt.Aggregate(matrix) brings a value from the connections to their targets"
    elif columns == np.prod(shape):
        fix = "a site's features share its connections; put pt.Flatten() first to connect each one"
    else:
        fix = "give it one column for each input site (see sources= of pt.edge_matrix)"
    fix += f". If it is a list of edges, {_FROM_LIST}" * (2 in (rows, columns))
    raise UsageError(
        f"its {what} has shape {(rows, columns)}, output sites by input sites, but its input "
        f"{shape} has {sites} sites; {fix}"
    )


def square(place: str, matrix: Any) -> Any:
    """A graph whose sources are its targets, in order of row and then column, with its values."""
    from scipy import sparse

    graph, values = (checked := with_values(place, matrix)).edges, checked.values
    if graph.grid != (graph.inputs,):
        raise UsageError(
            f"{place} has {graph.grid[0]} rows and {graph.inputs} columns; give a square matrix, "
            "such as pt.edge_matrix makes with one list as its sources and its targets"
        )
    return sparse.csr_array(
        (values.array, graph.columns, graph.starts), (graph.inputs,) * 2, copy=True
    )
