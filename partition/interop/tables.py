"""Delimited text as spreadsheets and people save it, read by the module `csv`."""

import csv
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from partition.errors import UsageError

Lines = dict[int, str]  # by their numbers in the file

SEPARATORS = "\t;,| "  # a name may hold those that come after its table's own
NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"

_WHOLE = r"(?:0|-?[1-9]\d{0,17})(?:\.0*)?"
_NO_NAMES = {
    r"[\d.,]+[eE]\+\d+": "has a name in scientific notation, which loses digits; write it in full",
    r"-?\d{16,}\.0*": "has a name that was saved as a float, which loses digits; save integers",
    r"#[A-Z/0]+[!?]|#N/A": "has a spreadsheet's error for a name; mend or remove the line",
    r"[-:<=>]{2,}": "has an arrow or a rule for a name; keep only the names",
}


def lines_of(text: str) -> Lines:
    """Without the empty ones, which a spreadsheet saves as their separators."""
    return {n: line for n, line in enumerate(text.split("\n"), 1) if line.strip(f'{SEPARATORS}"')}


def is_comment(line: str) -> bool:
    return line.lstrip().startswith(("#", "%"))


def split(lines: Lines, separator: str) -> list[list[str]]:
    """The cells of each line."""
    texts = (x.replace("\t", " ").strip() if separator == " " else x for x in lines.values())
    # An open quote takes in the next line, so the last line needs one too.
    reader = csv.reader([*texts, ""], delimiter=separator, skipinitialspace=True)
    rows = []
    for count, number in enumerate(lines, 1):
        try:
            rows.append([cell.strip() for cell in next(reader)])
        except csv.Error as error:
            raise fault(lines, number, f"cannot be read ({error}); check its quotes") from None
        if reader.line_num > count:
            raise fault(lines, number, "has an open quote; close it on that line")
    return rows


def filled(cells: list[str]) -> int:
    """The number of cells, up to the last that is not blank."""
    return len(cells) - next((n for n, cell in enumerate(reversed(cells)) if cell), len(cells))


def separator_of(lines: Lines) -> str:
    """That of the first line. Commas or bars that might be in names between spaces are refused."""
    bare = (re.sub(r'"[^"]*"', "x", line).strip() for line in lines.values())
    first = next(bare)
    separator = next((each for each in SEPARATORS if each in first), ",")
    between = re.compile(rf"[^\s{separator}] +[^\s{separator}]")
    if separator in ",|" and between.search(first) and all(map(between.search, bare)):
        problem = f"may have spaces or {separator!r} between its columns; use tabs, or add a header"
        raise fault(lines, next(iter(lines)), problem)
    return separator


def names(cells: Iterable[str], places: Any, lines: Lines) -> list[Any]:
    """As numbers, if all are whole numbers. `places` has the line of each."""
    column = _column(cells)
    for pattern, problem in _NO_NAMES.items():
        require(~column.str.fullmatch(pattern), places, lines, problem)
    missing = column.str.casefold().isin(["na", "n/a", "nan", "null"])
    if (column.str.fullmatch(_WHOLE) | missing).all():
        require(~missing, places, lines, "lacks a site's number; fill it in, or remove it")
        return [int(name.partition(".")[0]) for name in column.tolist()]
    return column.tolist()


def numbers(cells: Iterable[str], places: Any, lines: Lines) -> np.ndarray:
    """With decimal points, or else with decimal commas."""
    column = _column(cells)
    if (commas := column.str.contains(",", regex=False)).any():
        fix = "write all numbers alike, with no separator for thousands, such as 1234.5"
        if column[commas].str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all():
            require(~commas, places, lines, f"has a comma for decimals or for thousands; {fix}")
        if column.str.contains(".", regex=False).any():
            require(~commas, places, lines, f"has a comma, among numbers with points; {fix}")
        column = column.str.replace(",", ".", regex=False)
    values = column.where(column.str.fullmatch(NUMBER), "nan").to_numpy(float)
    problem = "has a value that is no finite number; give plain numbers, such as 1234.5"
    require(np.isfinite(values), places, lines, problem)
    return values


def _column(cells: Iterable[str]) -> Any:
    import pandas as pd

    return pd.Series([*cells], dtype=object)


def require(good: Any, places: Any, lines: Lines, problem: str) -> None:
    if not (good := np.asarray(good, bool)).all():
        raise fault(lines, np.asarray(places)[~good].min(), problem)


def fault(lines: Lines, number: int, problem: str) -> UsageError:
    return UsageError(f"line {number}, {lines[number][:60]!r}, {problem}")
