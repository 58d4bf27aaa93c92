"""The plan of traced code, in a terminal and as a page. Both are made of its summary."""

from collections import Counter
from collections.abc import Mapping
from html import escape
from string import Template
from typing import Any

import numpy as np
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.text import Text

from partition.report import markup, terminal, text
from partition.report.charts import colour, memory_chart, owners_chart, speedup_chart

Summary = dict[str, Any]

_MOST_ROWS, _MOST_AXES = 12, 8


def _headline(summary: Summary) -> str:
    operations = text.count(sum(x["operations"] for x in summary["groups"]), "operation")
    return f"{operations} on {text.count(summary['devices'], 'device')} ({summary['hardware']})"


def _verdict(summary: Summary) -> dict[str, str]:
    used, room = decimal(summary["memory_bytes"][0]), decimal(summary["capacity_bytes"])
    waits = {k: sum(x["seconds"][k] for x in summary["groups"]) for k in text.CAUSES}
    wait, total = max(waits, key=waits.__getitem__), summary["step_seconds"]
    limit = f", limited by {text.CAUSES[wait]} ({waits[wait] / total:.0%})" if total else ""
    if summary["whole"]:
        split = f"{text.count(len(summary['whole']), 'operation')} on sites could not be split."
    elif summary["axes"]:
        split = "Every operation on sites is split."
    else:
        split = "No axis is divided, so a device does all of the work."
    return {
        "Fits"
        if summary["fits"]
        else "Does not fit": f"Predicted memory a device: {used} of {room}.",
        "Speed": f"Predicted call: {text.duration(total)}{limit}.",
        "Split": split,
    }


def _group_rows(summary: Summary, most: int) -> text.Cells:
    groups, rest = summary["groups"][:most], summary["groups"][most:]
    if rest:
        sums = {k: sum(x[k] for x in rest) for k in ("operations", "needed_bytes", "step_seconds")}
        groups = [*groups, {"name": f"and {len(rest):,} more", "repeats": 1} | sums]
    return [["group", "time", "operations", "traffic"]] + [
        [
            x["name"] + f" (×{x['repeats']:,})" * (x["repeats"] > 1),
            text.duration(x["step_seconds"]),
            f"{x['operations']:,}",
            text.size(x["needed_bytes"]),
        ]
        for x in groups
    ]


def _whole(summary: Summary, most: int) -> list[str]:
    """The largest first, and one line of the user's code only once for each operation."""
    keys = [(x["operation"], x["source"], x["reason"], x["fix"]) for x in summary["whole"]]
    sizes = {key: x["bytes"] for key, x in reversed([*zip(keys, summary["whole"], strict=True)])}
    lines = [
        f"{key[0]}{f' (×{count})' * (count > 1)} at {key[1]} holds {text.size(sizes[key])} whole, "
        f"since {key[2]}. To split it, {key[3]}."
        for key, count in Counter(keys).items()
    ]
    return lines[:most] + [f"The summary lists {len(lines) - most:,} more."] * (len(lines) > most)


def _axis(axis: Mapping[str, Any]) -> str:
    how = "in slabs" if axis["slabs"] else "by connectivity"
    return f"{axis['length']:,} rows {how}, imbalance {axis['imbalance']:.2f}"


def view(name: str, summary: Summary) -> RenderableType:
    kinds = ", ".join(f"{kind} {decimal(n)}" for kind, n in summary["memory"].items())
    whole = _whole(summary, _MOST_ROWS)
    return Group(
        Text(f"{name}: {_headline(summary)}\n"),
        *terminal.labelled(_verdict(summary)),
        *(Text("\n" * (i == 0) + f"  {line}") for i, line in enumerate(whole)),
        "",
        terminal.table(_group_rows(summary, _MOST_ROWS), left=1),
        "",
        *(Text(f"Axes of {_axis(x)}.") for x in summary["axes"][:3]),
        Text(text.traffic(summary, "call")),
        Text(f"Memory of each device: {kinds}."),
    )


def page(name: str, summary: Summary, advice: Summary, owners: Mapping[int, np.ndarray]) -> str:
    best, most = advice["useful_devices"], 10 * _MOST_ROWS
    use = f"{text.count(best, 'device')} would do." if best else "It fits on none of these."
    options = [["devices", "memory", "call", "speed-up", ""]] + [
        [
            f"{x['devices']:,}",
            decimal(x["memory_bytes"]),
            text.duration(x["step_seconds"]),
            f"{x['speedup']:,.1f}",
            "recommended" if x["devices"] == best else "does not fit" * (not x["fits"]),
        ]
        for x in advice["options"]
    ]
    times = [[*x["seconds"].values()] for x in summary["groups"][:most]]
    bars = markup.bars(times) + [""] * (len(summary["groups"]) > most)
    return Template(markup.asset("traced.html")).substitute(
        name=escape(name),
        headline=escape(_headline(summary)),
        verdict=markup.verdict(_verdict(summary) | {"Advice": use}, summary["fits"]),
        whole="".join(f"<p>{escape(x)}</p>" for x in _whole(summary, most)) or "<p>Nothing.</p>",
        causes=" ".join(markup.key(colour(i), x) for i, x in enumerate(text.CAUSES.values())),
        groups=markup.table(_group_rows(summary, most), bars=bars),
        traffic=escape(text.traffic(summary, "call")),
        options=markup.table(options, marked="recommended"),
        speedup_chart=speedup_chart([x | {"parts_only": x} for x in advice["options"]]),
        memory_chart=memory_chart(summary["memory"], summary["capacity_bytes"]),
        axes="".join(
            f"<figure><figcaption>{_axis(x)}</figcaption>{owners_chart(owners[x['length']])}</figure>"
            for x in summary["axes"][:_MOST_AXES]
        ),
        style=markup.asset("page.css"),
    )
