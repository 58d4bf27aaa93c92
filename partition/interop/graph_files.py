"""Connectivity from the files that graphs are published in."""

import io
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from partition.dsl.edges import as_text, checked_names, edge_matrix
from partition.errors import UsageError, check_name
from partition.formats import PathLike, local_path, open_unpacked, reading, unpacked_name
from partition.interop.adjacency_tables import read_adjacency
from partition.interop.edge_tables import Column, NoHeaderError, read_edges
from partition.interop.tables import NUMBER, Lines, lines_of
from partition.ir.connectivity import MOST_SITES

_USUAL = "source", "target", None
_WEIGHTED = re.compile(rf"(.*\S)\s*,\s*({NUMBER})")


class _Graph(NamedTuple):
    source: list[Any]
    target: list[Any]
    values: Any = None
    sources: Iterable[Any] | None = None  # all names, where the file has some without an edge
    targets: Iterable[Any] | None = None
    undirected: Sequence[bool] = ()


def read_graph(
    path: PathLike,
    *,
    source: Column = "source",
    target: Column = "target",
    value: Column | None = None,
    rows: Literal["sources", "targets"] | None = None,
    sources: Iterable[Any] | None = None,
    targets: Iterable[Any] | None = None,
    drop_unlisted: bool = False,
) -> tuple[Any, list[Any], list[Any]]:
    """The graph in a file, as `(matrix, sources, targets)`: see `edge_matrix`.

    It reads Matrix Market's `.mtx`, METIS's `.graph`, gene sets in `.gmt`, and otherwise a table.
    One with a row for each edge has the columns `source`, `target` and `value`, which are names in
    its header, or positions from 0 if it has none. Of an adjacency matrix with names on both sides,
    `rows` says what the rows are. `sources` and `targets` fix the order of the sites, and with
    `drop_unlisted`, which of them are kept.
    """
    path, columns = local_path(path), (source, target, value)
    kind = unpacked_name(path).suffix.lower()
    with reading(path, "a graph"):
        try:
            if rows is not None:
                check_name("rows", rows, ["sources", "targets"])
            if (kind in _FORMATS or rows) and columns != _USUAL:
                what = "an adjacency matrix" if rows else f"a {kind} file"
                raise UsageError(f"{what} has no columns; leave out source, target and value")
            if kind in _FORMATS and rows:
                raise UsageError(f"a {kind} file says which way its edges lead; leave out rows")
            if (text := _text(path)).startswith("%%MatrixMarket") and kind != ".mtx":
                raise UsageError("it is a Matrix Market file; end its name in .mtx")
            graph = _FORMATS[kind](text) if kind in _FORMATS else _table(text, columns, rows)
            if not graph.source:
                raise UsageError("it has no edges; check that it is the right file")
            listed = [
                None if given is None else checked_names(what, given, MOST_SITES)
                for what, given in (("sources", sources), ("targets", targets))
            ]
            return _matrix(graph, listed[0], listed[1], drop_unlisted)
        except UsageError as error:
            raise UsageError(f"{path}: {str(error).removeprefix('edge_matrix: ')}") from None


def _text(path: Path) -> str:
    with suppress(UnicodeDecodeError), open_unpacked(path, "rt", encoding="utf-8-sig") as file:
        if "\0" not in (text := file.read()):
            return text
    raise UsageError(
        'it is not UTF-8 text; unpack it, or save it as UTF-8 (in a spreadsheet, as "CSV UTF-8")'
    )


def _matrix(
    graph: _Graph, sources: list[Any] | None, targets: list[Any] | None, drop_unlisted: bool
) -> tuple[Any, list[Any], list[Any]]:
    # A file cannot tell 1 from "1", so its names are taken as the caller's lists have them.
    senders, receivers = ({as_text(x): x for x in own or ()} for own in (sources, targets))

    def fits(source: Any, target: Any) -> bool:
        return (not sources or as_text(source) in senders) and (
            not targets or as_text(target) in receivers
        )

    source, target, order = [*graph.source], [*graph.target], [*range(len(graph.source))]
    for edge in np.flatnonzero(graph.undirected).tolist():
        if (a := source[edge]) != (b := target[edge]) and fits(b, a):
            if fits(a, b):
                source.append(b)
                target.append(a)
                order.append(edge)
            else:
                source[edge], target[edge] = b, a
    return edge_matrix(
        [senders.get(as_text(name), name) for name in source] if senders else source,
        [receivers.get(as_text(name), name) for name in target] if receivers else target,
        values=None if graph.values is None else np.asarray(graph.values)[order],
        sources=graph.sources if sources is None else sources,
        targets=graph.targets if targets is None else targets,
        drop_unlisted=drop_unlisted,
    )


def _table(text: str, columns: tuple[Any, ...], rows: str | None) -> _Graph:
    lines = lines_of(text)
    try:
        if not rows:
            source, target, values, undirected = read_edges(lines, *columns)
            both = chain.from_iterable(zip(source, target, strict=True))
            names = [*dict.fromkeys(both)] if any(undirected) else None
            return _Graph(source, target, values, names, names, undirected)
    except NoHeaderError:
        if columns != _USUAL or not _is_symmetric(lines):  # for which `rows` changes nothing
            raise
    matrix, down, across = read_adjacency(lines)
    if rows == "targets":
        matrix, down, across = matrix.T, across, down
    found = matrix.tocoo()
    ends = [down[n] for n in found.row], [across[n] for n in found.col]
    return _Graph(*ends, found.data, down, across)


def _is_symmetric(lines: Lines) -> bool:
    with suppress(UsageError):
        matrix, down, across = read_adjacency(lines)
        return down == across and not (matrix != matrix.T).nnz
    return False


def _matrix_market(text: str) -> _Graph:
    from scipy import io as files
    from scipy import sparse

    content = "\n".join(filter(None, map(str.strip, text.split("\n")))).encode() + b"\n"
    rows, columns, entries, _, field, _ = files.mminfo(io.BytesIO(content))
    # SciPy would read "0,5", or "0.5" among integers, as 0.
    allowed = r"-+\d\s" if field == "integer" else r"-+\d\s.eE"
    if odd := re.search(rf"^(?![ \t]*%).*[^{allowed}].*", text, re.MULTILINE):
        raise UsageError(f"the line {odd[0][:60]!r} is not {field} entries; write plain numbers")
    if max(rows, columns) > MOST_SITES or entries > len(content):
        raise UsageError(
            f"its header promises {entries:,} entries of a {rows:,}×{columns:,} matrix; the limit "
            f"is {MOST_SITES:,} a side, and the file must hold them all"
        )
    matrix = sparse.coo_array(files.mmread(io.BytesIO(content), spmatrix=False))
    ends = (matrix.col + 1).tolist(), (matrix.row + 1).tolist()
    return _Graph(*ends, matrix.data, range(1, columns + 1), range(1, rows + 1))


def _metis(text: str) -> _Graph:
    """After the header, each line is a node: its size and weights if any, and its neighbours."""
    lines: list[tuple[int, list[int]]] = []
    for number, line in enumerate(text.rstrip().split("\n"), 1):
        if not line.lstrip().startswith("%") and (lines or line.strip()):
            if not re.fullmatch(r"[\d\s]*", line):
                raise UsageError(f"line {number} is {line[:60]!r}; METIS has only whole numbers")
            lines.append((number, [*map(int, line.split())]))
    if not lines or not 2 <= len(header := lines.pop(0)[1]) <= 4:
        raise UsageError("its first line is not METIS's header; give the nodes, and then the edges")
    nodes, edges, form, constraints = [*header, *[0, 0, 0, 1][len(header) :]]
    if not len(lines) <= nodes <= MOST_SITES:
        raise UsageError(
            f"its header promises {nodes:,} nodes, and it has {len(lines):,} lines for them; a "
            f"blank line is a node too, and the limit is {MOST_SITES:,}"
        )
    first = bool(form // 100) + bool(form // 10 % 10) * max(constraints, 1)
    step = 1 + bool(form % 10)
    graph = _Graph([], [], [] if step == 2 else None, range(1, nodes + 1), range(1, nodes + 1))
    for node, (number, entries) in enumerate(lines, 1):
        neighbours = entries[first::step]
        if len(entries[first:]) % step or not all(1 <= other <= nodes for other in neighbours):
            raise UsageError(
                f"line {number} does not list neighbours from 1 to {nodes:,}"
                f"{', each with a weight' * (step - 1)}; check it, and the header's format"
            )
        graph.source.extend(neighbours)
        graph.target.extend([node] * len(neighbours))
        if step == 2:
            graph.values.extend(entries[first + 1 :: 2])
    pairs = np.array([graph.source, graph.target], np.int64)
    forth, back = (np.sort(a * (nodes + 1) + b) for a, b in (pairs, pairs[::-1]))
    if len(forth) != 2 * edges or (forth != back).any():
        raise UsageError(
            f"its header promises {edges:,} edges, each listed by both of its nodes, and its "
            f"{len(graph.source):,} neighbours are not those; check that no line is missing or "
            "added, since a blank line is a node too"
        )
    return graph


def _gene_sets(text: str) -> _Graph:
    """Each line is a set's name, its description and its genes, between tabs."""
    sets: dict[str, dict[str, float]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        cells = [cell.strip().strip('"').strip() for cell in line.split("\t")]
        if not any(cells) or (line.startswith("#") and len(cells) < 3):
            continue
        if len(cells) < 2 or not cells[0] or cells[0] in sets:
            raise UsageError(
                f"line {number} is {line[:60]!r}; give a set's name, which no other set has, its "
                "description and its genes, with tabs between them"
            )
        sets[cells[0]] = _members(number, [*filter(None, cells[2:])])
    genes = [gene for members in sets.values() for gene in members]
    weights = [weight for members in sets.values() for weight in members.values()]
    return _Graph(genes, [name for name in sets for _ in sets[name]], weights, targets=[*sets])


def _members(number: int, entries: list[str]) -> dict[str, float]:
    """Enrichr puts a weight after each gene, as in "TP53,1.0"."""
    members: dict[str, float] = {}
    matches = [*map(_WEIGHTED.fullmatch, entries)]
    for entry, match in zip(entries, matches, strict=True):
        gene, weight = match.groups() if match else (entry, "1")
        if match and (_WEIGHTED.fullmatch(gene) or (weight.isdigit() and not all(matches))):
            raise UsageError(
                f"line {number} has {entry!r}, whose last number may be a weight or part of the "
                "name; give each gene a weight with a decimal point, as in TP53,1.0"
            )
        if members.setdefault(gene, float(weight)) != float(weight):
            raise UsageError(f"line {number} has two weights for {gene!r}; keep one")
    return members


_FORMATS = {".mtx": _matrix_market, ".graph": _metis, ".gmt": _gene_sets}
