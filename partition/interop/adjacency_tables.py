"""Adjacency matrices with names above their columns and before their rows."""

import re
from collections import Counter
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np

from partition.errors import UsageError
from partition.interop import tables
from partition.interop.tables import Lines, fault, filled, is_comment, require, split


class Adjacency(NamedTuple):
    matrix: Any
    rows: list[Any]
    columns: list[Any]


def read_adjacency(lines: Lines) -> Adjacency:
    """If both sides have the same names, they get the order of the rows."""
    from scipy import sparse

    lines = {number: line for number, line in lines.items() if not is_comment(line)}
    if len(lines) < 2:
        raise UsageError("it has no matrix; give a line of names, and a line for each row")
    separator = tables.separator_of(dict(reversed(lines.items())))  # past any title
    # A title fills only its first cell.
    numbered = zip(lines, split(lines, separator), strict=True)
    if len(found := [*dropwhile(lambda line: filled(line[1]) < 2, numbered)]) < 2:
        raise UsageError("it has no matrix; give a line of names, and a line for each row")
    (top, *places), (header, *rows) = zip(*found, strict=True)
    if len(rows[0]) == len(header) + 1 and header[0]:  # R writes no corner
        header = ["", *header]
    if re.fullmatch(tables.NUMBER, header[0]):
        raise fault(lines, top, "starts with a number; put names above and before the matrix")
    width = filled(header)
    fitting = [len(row) == len(header) and not any(row[width:]) for row in rows]
    problem = f"has not a name and {width - 1} cells, as line {top} asks for; add or remove some"
    require(fitting, places, lines, problem)

    given, at = [row[0] for row in rows] + header[1:width], places + [top] * (width - 1)
    require([*map(bool, given)], at, lines, "lacks a name; give each row and column one")
    names = tables.names(given, at, lines)
    down, across = names[: len(rows)], names[len(rows) :]
    for what, own in ("rows", down), ("columns", across):
        if len(set(own)) < len(own):
            twice = Counter(own).most_common(1)[0][0]
            raise UsageError(f"two of its {what} are named {twice!r}; rename or merge them")
        if str(own[-1]).casefold() in ("all", "sum", "total", "grand total"):
            raise UsageError(
                f"the last of its {what} is {own[-1]!r}, which may hold the sums of the others; "
                "remove it, or if it is a site, move or rename it"
            )

    cells = np.array([row[1:width] for row in rows], object)
    where = np.nonzero((cells != "") & (cells != "0"))
    values = tables.numbers(cells[where], np.array(places)[where[0]], lines)
    matrix = sparse.csr_array((values, where), cells.shape)
    matrix.eliminate_zeros()
    if set(down) == set(across):
        positions = {name: position for position, name in enumerate(across)}
        return Adjacency(matrix[:, [positions[name] for name in down]], down, down)
    return Adjacency(matrix, down, across)
