"""The pieces of HTML that both pages use. What they are given is text, and is escaped."""

from collections.abc import Sequence
from html import escape
from importlib.resources import files

from partition.report.text import Cells


def asset(name: str) -> str:
    return files("partition.report").joinpath("assets", name).read_text("utf-8")


def key(colour: str, name: str) -> str:
    """One entry of a legend, which a line break never divides."""
    return (
        f'<span class="key"><i style="background:{colour}"></i><span>{escape(name)}</span></span>'
    )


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
