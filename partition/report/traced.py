"""The sentences, the tables and the page of traced code's plan, all made of its summary."""

from collections import Counter
from collections.abc import Mapping
from html import escape
from string import Template
from typing import Any

import numpy as np
from rich.filesize import decimal

from partition.report import markup, text
from partition.report.charts import colour, memory_chart, owners_chart, speedup_chart

Summary = dict[str, Any]

_MOST_ROWS, _MOST_AXES = 120, 8


def headline(summary: Summary) -> str:
    operations = text.count(sum(x["operations"] for x in summary["groups"]), "operation")
    return f"{operations} on {text.count(summary['devices'], 'device')} ({summary['hardware']})"


def verdict(summary: Summary, advice: Summary | None = None) -> dict[str, str]:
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
    if rows := summary["block_rows"]:
        split += f" Connections are worked through in blocks of up to {rows:,}."
    if copied := summary["copied_bytes"]:
        split += (
            f" Every device gets {text.size(copied)} of results, since {summary['devices']:,} "
            "divides none of their lengths."
        )
    return {
        "Fits"
        if summary["fits"]
        else "Does not fit": f"Predicted memory a device: {used} of {room}.",
        "Speed": f"Predicted call: {text.duration(total)}{limit}.",
        "Split": split,
    } | (
        {"Advice": _recommendation(advice["useful_devices"], summary["devices"])} if advice else {}
    )


def _recommendation(best: int | None, devices: int) -> str:
    if not best:
        return f"It does not fit on {text.count(devices, 'device')} or on fewer; use more."
    if best < devices:
        return f"Use only {text.count(best, 'device')}: more would gain under 5%."
    return f"Use all {devices:,} devices." if devices > 1 else "Plan for more to see their gain."


def group_rows(summary: Summary, most: int) -> text.Cells:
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


def whole(summary: Summary, most: int) -> list[str]:
    """The largest first, and one line of the user's code only once for each operation."""
    keys = [(x["operation"], _place(x), x["reason"], x["fix"]) for x in summary["whole"]]
    sizes = {key: x["bytes"] for key, x in reversed([*zip(keys, summary["whole"], strict=True)])}
    lines = [
        f"{key[0]}{f' (×{count})' * (count > 1)} at {key[1]} holds {text.size(sizes[key])} whole, "
        f"since {key[2]}. To split it, {key[3]}."
        for key, count in Counter(keys).items()
    ]
    return lines[:most] + [f"The summary lists {len(lines) - most:,} more."] * (len(lines) > most)


def _place(whole: Summary) -> str:
    return whole["source"] + f" (in {whole['within']})" * (whole["within"] != whole["source"])


def axis(own: Mapping[str, Any]) -> str:
    how = "in slabs" if own["slabs"] else "by connectivity"
    return f"{own['length']:,} rows {how}, imbalance {own['imbalance']:.2f}"


def page(
    name: str,
    summary: Summary,
    lines: dict[str, str],
    advice: Summary,
    owners: Mapping[int, np.ndarray],
) -> str:
    best, most = advice["useful_devices"], _MOST_ROWS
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
        headline=escape(headline(summary)),
        verdict=markup.verdict(lines, summary["fits"]),
        whole="".join(f"<p>{escape(x)}</p>" for x in whole(summary, most)) or "<p>Nothing.</p>",
        causes=" ".join(markup.key(colour(i), x) for i, x in enumerate(text.CAUSES.values())),
        groups=markup.table(group_rows(summary, most), bars=bars),
        traffic=escape(text.traffic(summary, "call")),
        options=markup.table(options, marked="recommended"),
        speedup_chart=speedup_chart([x | {"parts_only": x} for x in advice["options"]]),
        memory_chart=memory_chart(summary["memory"], summary["capacity_bytes"]),
        axes="".join(
            f"<figure><figcaption>{axis(x)}</figcaption>{owners_chart(owners[x['length']])}</figure>"
            for x in summary["axes"][:_MOST_AXES]
        ),
        style=markup.asset("page.css"),
    )
