"""Runs in a terminal: a table, and charts in which each run has a mark and a colour."""

import string
from collections.abc import Sequence
from itertools import pairwise

from rich.console import Group, RenderableType
from rich.text import Text

from partition.report.charts import colour
from partition.report.curves import Chart, charts, run_rows
from partition.report.terminal import table
from partition.storage import SavedRun

_WIDTH, _HEIGHT, _MARGIN = 64, 11, 9
_MARKS = string.ascii_uppercase + string.ascii_lowercase


def runs_view(runs: Sequence[SavedRun]) -> RenderableType:
    marks = [_MARKS[i % len(_MARKS)] for i in range(len(runs))]
    rows = [[mark, *row] for mark, row in zip(["", *marks], run_rows(runs), strict=True)]
    lines = [line for chart in charts(runs) for line in _draw(chart, marks)]
    return Group(table(rows, left=4), *(lines or [Text("\nNo epoch has ended yet.")]))


def _draw(chart: Chart, marks: Sequence[str]) -> list[Text]:
    """A mark is an epoch's end, and dots join them."""
    dots: dict[tuple[int, int], tuple[str, str]] = {}
    ends = dots.copy()
    for number, line in enumerate(chart.lines):
        cells = [(_cell(x, _WIDTH), _cell(y, _HEIGHT)) for x, y in line]
        ends |= dict.fromkeys(cells, (marks[number], colour(number)))
        for (x, y), (next_x, next_y) in pairwise(cells):
            for column in range(x + 1, next_x):
                row = round(y + (next_y - y) * (column - x) / (next_x - x))
                dots[column, row] = ".", colour(number)
    labels = {_cell(chart.y.share(tick), _HEIGHT): text for tick, text in chart.y.ticks.items()}
    margin, drawn = max(_MARGIN, *map(len, labels.values())), dots | ends
    lines = [Text(f"\n{chart.title}", style="bold")]
    for row in reversed(range(_HEIGHT)):
        edge = f"{labels.get(row, ''):>{margin}} {'┤' if row in labels else '│'}"
        lines.append(Text.assemble(edge, *(drawn.get((x, row), " ") for x in range(_WIDTH))))
    rule, below = ["─"] * _WIDTH, ""
    for tick, text in chart.x.ticks.items():
        column = _cell(chart.x.share(tick), _WIDTH)
        rule[column], below = "┬", below.ljust(margin + 2 + column - len(text) // 2) + text
    return [*lines, Text(f"{'':{margin}} └{''.join(rule)}"), Text(below)]


def _cell(share: float, cells: int) -> int:
    return min(max(round(share * (cells - 1)), 0), cells - 1)
