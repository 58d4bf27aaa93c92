"""The pieces of HTML that both pages use. What they are given is text, and is escaped."""

from collections.abc import Sequence
from html import escape
from importlib.resources import files

from partition.report.charts import colour
from partition.report.text import Cells


def asset(name: str) -> str:
    return files("partition.report").joinpath("assets", name).read_text("utf-8")


def key(paint: str, name: str) -> str:
    """One entry of a legend, which a line break never divides."""
    return f'<span class="key"><i style="background:{paint}"></i><span>{escape(name)}</span></span>'


def verdict(lines: dict[str, str], fits: bool) -> str:
    """The first line says whether it fits."""
    kinds = ["good" if fits else "bad", *[""] * (len(lines) - 1)]
    return "".join(
        f'<div class="{kind}"><dt>{label}</dt><dd>{escape(line)}</dd></div>'
        for (label, line), kind in zip(lines.items(), kinds, strict=True)
    )


def bars(rows: Sequence[Sequence[float]]) -> list[str]:
    """Each row's numbers end to end, in the colours of a legend."""
    most, piece = max(map(sum, rows), default=0) or 1, '<i style="width:{:.2%};background:{}"></i>'
    return ["".join(piece.format(x / most, colour(i)) for i, x in enumerate(row)) for row in rows]


def table(rows: Cells, marked: str | None = None, bars: Sequence[str] = ()) -> str:
    """A row stands out if its last cell holds the word `marked`. `bars` follow the second cells."""
    titles = [f'<th scope="col">{escape(title)}</th>' for title in rows[0]]
    titles[2:2] = ["<td></td>"] * bool(bars)
    lines = [f"<tr>{''.join(titles)}</tr>"]
    for number, (name, *cells) in enumerate(rows[1:]):
        shown = [f"<td>{escape(cell)}</td>" for cell in cells]
        if bars:
            shown.insert(1, f'<td><div class="bar">{bars[number]}</div></td>')
        kind = ' class="marked"' if marked and marked in cells[-1] else ""
        lines.append(f'<tr{kind}><th scope="row">{escape(name)}</th>{"".join(shown)}</tr>')
    return f'<div class="wide" tabindex="0"><table>{"".join(lines)}</table></div>'
