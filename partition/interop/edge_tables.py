"""Tables with a row for each edge."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from partition.errors import UsageError, whole_number
from partition.interop import tables
from partition.interop.tables import Lines, fault, filled, is_comment, require, split

Column = str | int

_HEADINGS = {"source", "target", "from", "to", "src", "dst", "pre", "post"}


class NoHeaderError(UsageError):
    pass


class EdgeTable(NamedTuple):
    source: list[Any]
    target: list[Any]
    values: Any
    undirected: list[bool]  # by Gephi's column "Type"


def read_edges(lines: Lines, source: Column, target: Column, value: Column | None) -> EdgeTable:
    wanted = {"source": source, "target": target} | ({} if value is None else {"value": value})
    if named := all(isinstance(column, str) for column in wanted.values()):
        headings = [str(column).strip().casefold() for column in wanted.values()]
        above, separator, header = _find_header(lines, headings)
        positions = [*map(header.index, headings)]
        # Files that were joined have the header again.
        lines = {n: line for n, line in lines.items() if n > above and line != lines[above]}
    else:
        positions = [whole_number(f"with positions, {k}", x, 0) for k, x in wanted.items()]
    if len(set(positions)) < len(positions):
        raise UsageError(f"{wanted} names a column twice; give each its own")
    body = {number: line for number, line in lines.items() if not is_comment(line)}
    if not named:
        separator, header = tables.separator_of(body) if body else ",", []
    rows, places = split(body, separator), [*body]
    if rows and not named:
        header = [""] * filled(rows[0])
        if len(header) < (needed := max(positions) + 1):
            problem = f"has {len(header)} columns, and the positions need {needed}"
            raise fault(lines, places[0], problem)
    width = len(header)
    if 0 in positions[:2]:
        _check_comments(lines, separator, width)
    if not rows:
        return EdgeTable([], [], None, [])

    model = f"the {width} of {'the header' if named else 'the first line'}"
    fix = f"quote names that hold {separator!r}, and save no row names, attributes or titles"
    narrow = [not any(row[width:]) for row in rows]
    require(narrow, places, lines, f"has more columns than {model}; {fix}")
    if separator == " ":  # which cannot show which cell is blank
        wide = [len(row) >= width for row in rows]
        require(wide, places, lines, f"has fewer columns than {model}; fill them in")
    columns = [[row[n] if n < len(row) else "" for row in rows] for n in range(width)]
    if not named and _has_header(columns, columns[positions[0]], columns[positions[1]]):
        fix = "give its columns by name, or if it is an edge, add a header"
        raise fault(lines, places[0], f"looks like a header; {fix}")
    for what, position in zip(wanted, positions, strict=True):
        given = [*map(bool, columns[position])]
        require(given, places, lines, f"has no {what}; fill that in, or remove the line")

    ends = columns[positions[0]] + columns[positions[1]]
    plain = [
        "#" not in name or '"' in lines[n] or not re.search(r"\s#|#\s", name)
        for name, n in zip(ends, places * 2, strict=True)
    ]
    require(plain, places * 2, lines, "ends in a comment; give that a line, or quote the name")
    names = tables.names(ends, places * 2, lines)
    values = None if value is None else tables.numbers(columns[positions[2]], places, lines)
    types = columns[header.index("type")] if "type" in header else []
    undirected = [kind.casefold() == "undirected" for kind in types]
    return EdgeTable(names[: len(rows)], names[len(rows) :], values, undirected)


def _find_header(lines: Lines, headings: list[str]) -> tuple[int, str, list[str]]:
    """Its line's number, the separator that gives it those headings, and all of its own.

    It may be a comment, as SNAP's is, and so may a title that has the same words. So it is the last
    such line before the first row."""
    found: list[tuple[int, str, list[str]]] = []
    for number, line in lines.items():
        if all(heading in (text := line.casefold()) for heading in headings):
            present = [each for each in tables.SEPARATORS[:-1] if each in text.strip()] or [" "]
            for form, separator in ((x, y) for x in (text, text.lstrip("#% ")) for y in present):
                with suppress(UsageError):  # a title may have an open quote
                    if {*headings} <= {*(cells := split({number: form}, separator)[0])}:
                        found.append((number, separator, cells[: filled(cells)]))
        if found and found[-1][0] < number and not is_comment(line):
            break
    if not found:
        first = next((line for line in lines.values() if not is_comment(line)), "")
        raise NoHeaderError(
            f"no line has all of the columns {headings}, and the first is {first[:80]!r}; give "
            "your columns' names as source=, target= and value=, or with no header, source=0, "
            "target=1, or for an adjacency matrix, rows='sources' or rows='targets'"
        )
    number, _, cells = found[-1]
    if twice := [heading for heading in headings if cells.count(heading) > 1]:
        raise UsageError(f"line {number} has the column {twice[0]!r} twice; rename one")
    return found[-1]


def _check_comments(lines: Lines, separator: str, width: int) -> None:
    for number, line in lines.items():
        if re.match(r"\s*[#%]\w", line):
            cells = split({number: line.replace('"', "")}, separator)[0]
            if filled(cells) == width:
                raise UsageError(
                    f"line {number} is {line[:60]!r}, which may be a comment or an edge; put a "
                    "space after a comment's first character, quote a name, or name a header's "
                    "columns"
                )


def _has_header(columns: list[list[str]], sources: list[str], targets: list[str]) -> bool:
    """Whether the first row of a table that is said to have no header may be one after all."""
    is_number = re.compile(tables.NUMBER).fullmatch
    above_numbers = len(sources) > 2 and any(
        not is_number(first.replace(",", ".")) and all(is_number(x.replace(",", ".")) for x in rest)
        for first, *rest in columns
    )
    a, b = sources[0].casefold(), targets[0].casefold()
    numbered = len(a) > 1 and a[:-1] == b[:-1] and a[-1] + b[-1] in ("12", "ab") and a[0].isalpha()
    once = numbered and sum(name.casefold() in (a, b) for name in sources + targets) == 2
    return above_numbers or {a, b} <= _HEADINGS or once
