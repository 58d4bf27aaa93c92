"""A plan in a terminal. Every cell is `Text`, so that layers' names are never read as markup."""

import colorsys
import io
import string

from rich import box
from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from partition.planning.plans import Plan
from partition.report import text, traced
from partition.report.maps import Maps, drawn, shrink

_LABELS = string.digits + string.ascii_letters
_MAP_ROWS, _MAP_COLUMNS, _MOST_ROWS = 8, 24, 12
_WIDE = 10_000  # nothing is wrapped or cut


def plan_view(plan: Plan, name: str = "", advice: bool = False) -> RenderableType:
    kinds = ", ".join(f"{kind} {decimal(n)}" for kind, n in text.memory_kinds(plan).items())
    return Group(
        Text(f"{name}: " * bool(name) + text.headline(plan)),
        "",
        *_labelled(text.verdict(plan, advice)),
        "",
        *(_details(plan.summary()) if plan.dataflow.code else _layers(plan)),
        Text(text.traffic(plan.summary())),
        Text(f"Memory of each device: {kinds}."),
        *(_advice(plan) if advice else ()),
    )


def _layers(plan: Plan) -> list[RenderableType]:
    return [table(text.layer_rows(plan), left=3), "", *_map(plan)]


def call_view(name: str, summary: traced.Summary) -> RenderableType:
    kinds = ", ".join(f"{kind} {decimal(n)}" for kind, n in summary["memory"].items())
    return Group(
        Text(f"{name}: {traced.headline(summary)}\n"),
        *_labelled(traced.verdict(summary)),
        "",
        *_details(summary),
        Text(text.traffic(summary, "call")),
        Text(f"Memory of each device: {kinds}."),
    )


def _details(summary: traced.Summary) -> list[RenderableType]:
    """Of traced code."""
    return [
        *(Text(f"{line}\n") for line in traced.whole(summary, _MOST_ROWS)),
        table(traced.group_rows(summary, _MOST_ROWS), left=1),
        "",
        *(Text(f"Axes of {traced.axis(x)}.") for x in summary["axes"][:3]),
        *[Text(f"The summary lists {len(summary['axes']) - 3:,} more.")]
        * (len(summary["axes"]) > 3),
    ]


def _labelled(lines: dict[str, str]) -> list[Text]:
    width = max(map(len, lines)) + 2
    return [Text.assemble((label.ljust(width), "bold"), line) for label, line in lines.items()]


def _advice(plan: Plan) -> list[RenderableType]:
    return [
        Text(f"\nWays to use {text.count(plan.devices, 'device')}, with replicas under Sync:\n"),
        table(text.option_rows(plan)),
        Text("\nPredicted speed-up over one device:\n"),
        table(text.curve_rows(plan)),
        Text(f"\n{text.CHOICE}"),
        Text(f"\nStrategies, {text.network(plan)}:\n"),
        table(text.strategy_rows(plan), left=1),
        Text(f"\n{text.STRATEGY_CHOICE}"),
    ]


def as_text(view: RenderableType) -> str:
    return _render(view, colour=False)


def as_html(view: RenderableType) -> str:
    console = Console(file=io.StringIO(), width=_WIDE, force_jupyter=False, record=True)
    console.print(view)
    block = '<pre style="line-height: 1.2; white-space: pre; overflow-x: auto">{code}</pre>'
    return console.export_html(inline_styles=True, code_format=block)


def show(view: RenderableType) -> None:
    """In colour, if the output is a terminal that has it."""
    print(_render(view, colour=Console().color_system is not None), flush=True)


def _render(view: RenderableType, colour: bool) -> str:
    page = io.StringIO()
    colours = "256" if colour else None
    Console(file=page, width=_WIDE, force_jupyter=False, color_system=colours).print(view)  # type: ignore[arg-type]
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def table(rows: text.Cells, left: int = 0) -> Table:
    """The first `left` columns, and those without a title, hold text."""
    columns = (
        Column(title, justify="right" if title and i >= left else "left")
        for i, title in enumerate(rows[0])
    )
    made = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows[1:]:
        made.add_row(*map(Text, row))
    return made


def _map(plan: Plan) -> list[RenderableType]:
    """Of the layer with the most arithmetic, among those that lie in parts."""
    places = drawn(plan)
    if plan.devices == 1 or not places:
        return []
    place = max(places, key=lambda place: place.node.multiply_adds)
    maps = Maps(plan)
    picture = maps.owners(place)
    step = max(len(picture) / _MAP_ROWS, picture.shape[1] / _MAP_COLUMNS, 1)
    cells = shrink(picture, *(max(round(n / step), 1) for n in picture.shape))
    lines: list[RenderableType] = [Text(f"Owners of {place.node.name!r}{maps.note(place)}:")]
    for row in cells.tolist():
        lines.append(Text.assemble(" ", *(_cell(owner) for owner in row)))
    return [*lines, ""]


def _cell(owner: int) -> tuple[str, str]:
    if owner < 0:
        return "  ", ""
    red, green, blue = (round(255 * x) for x in colorsys.hls_to_rgb(owner * 0.382 % 1, 0.7, 0.6))
    return f"{_LABELS[owner % len(_LABELS)]} ", f"black on rgb({red},{green},{blue})"
