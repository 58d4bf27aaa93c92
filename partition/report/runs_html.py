"""Runs as one HTML page, which has no script and loads nothing. Users' names are always escaped."""

from collections.abc import Sequence
from html import escape
from string import Template

from partition.report.charts import colour, time_chart
from partition.report.curves import charts, run_rows
from partition.report.markup import asset, key, table
from partition.report.text import count
from partition.storage import SavedRun


def runs_page(runs: Sequence[SavedRun]) -> str:
    names = [escape(str(run.path)) for run in runs]
    sections = (
        f"<section><h2>{escape(chart.title)}</h2>{time_chart(f'chart-{i}', chart, names)}</section>"
        for i, chart in enumerate(charts(runs))
    )
    keys = (key(colour(i), str(run.path)) for i, run in enumerate(runs))
    return Template(asset("runs.html")).substitute(
        style=asset("page.css"),
        headline=names[0] if len(runs) == 1 else count(len(runs), "run"),
        table=table(run_rows(runs)),
        legend=" ".join(keys),
        charts="\n".join(sections) or "<p>No epoch has ended yet.</p>",
    )
