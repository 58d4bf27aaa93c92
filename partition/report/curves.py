"""What a report shows of some runs, for both of its views: a table, and charts against time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from partition.report.text import Cells, duration
from partition.storage import SavedRun
from partition.storage.runs import OWN_METRICS, is_number

Points = list[tuple[float, float]]

_TITLES = {
    "loss": "training loss",
    "test_accuracy": "test accuracy",
    "examples_per_second": "examples a second",
    "staleness": "mean staleness, in updates",
}
_MEASURED = "loss", "accuracy", "auc", "r2"
_FROM_ZERO = "examples_per_second", "staleness"
_MOST_POINTS = 1000


class Scale(NamedTuple):
    """From `low` to `high`, which are logarithms if it is `logarithmic`."""

    low: float
    high: float
    ticks: dict[float, str]
    logarithmic: bool = False

    def share(self, value: float) -> float:
        place = math.log10(value) if self.logarithmic else value
        return (place - self.low) / (self.high - self.low)


class Chart(NamedTuple):
    title: str
    x: Scale
    y: Scale
    lines: list[Points]  # for each run, as shares of the axes
    tips: list[list[str]]  # each point in words


def charts(runs: Sequence[SavedRun]) -> list[Chart]:
    """The usual four, as far as any run has their numbers, and then all that was logged."""
    logged = (key for run in runs for line in run.history for key in line if key not in OWN_METRICS)
    longest = max((line["seconds"] for run in runs for line in run.history), default=1)
    unit, name = (3600, "h") if longest > 18000 else (60, "min") if longest > 600 else (1, "s")
    x, found = _linear(0, longest / unit, f" {name}"), []
    measured = {"validation_": "validation ", "test_": "test "}
    titles = {f"{k}{x}": f"{half}{x}" for k, half in measured.items() for x in _MEASURED}
    for key, title in (_TITLES | {key: titles.get(key, key) for key in logged}).items():
        lines = [_points(run, key) for run in runs]
        if values := [value for line in lines for _, value in line]:
            y = _axis_for(key, min(values), max(values))
            shares = [[(x.share(t / unit), y.share(value)) for t, value in line] for line in lines]
            form = ".2%" if key in ("test_accuracy", "validation_accuracy") else ",.5g"
            tips = [
                [f"{title} {value:{form}} at {duration(t)}" for t, value in line] for line in lines
            ]
            found.append(Chart(title + " (log scale)" * y.logarithmic, x, y, shares, tips))
    return found


def run_rows(runs: Sequence[SavedRun]) -> Cells:
    titles = "run", "strategy", "state", "epochs", "steps", "seconds", "loss", "accuracy"
    columns = zip([*titles, "examples/s", "staleness", "rejected"], *map(_row, runs), strict=True)
    filled = (column for i, column in enumerate(columns) if i < 3 or {*column[1:]} != {"-"})
    return [[*row] for row in zip(*filled, strict=True)]


def _row(run: SavedRun) -> list[str]:
    summary = run.summary or {}
    facts = {"epoch": 0, "step": 0} | (run.history[-1] if run.history else {})
    if is_number(facts.get("examples")) and facts["seconds"]:  # the mean, as in a summary
        facts["examples_per_second"] = facts["examples"] / facts["seconds"]
    facts |= {"steps": facts["step"]} | summary
    strategy = "-"
    if "strategy" in summary:
        strategy = f"{summary['strategy']} {summary.get('replicas')}×{summary.get('devices')}"
        strategy += f", {summary.get('inner_steps')} inner steps" * ("inner_steps" in summary)
    state = str(summary.get("ended", "epochs")) if run.summary else "unfinished"
    if failed := summary.get("failed_replicas"):
        state += f", replicas lost: {failed}"
    stale, worst, rejected = (
        [line[key] for line in run.history if is_number(line.get(key))]
        for key in ("staleness", "worst_staleness", "rejected")
    )
    forms = {
        "epoch": ",.0f",
        "steps": ",.0f",
        "seconds": ",.1f",
        "loss": ".4g",
        "test_accuracy": ".2%",
    }
    return [
        *(str(run.path), strategy, state.replace("epochs", "finished")),
        *(_number(facts.get(key), form) for key, form in forms.items()),
        _number(facts.get("examples_per_second"), ",.0f"),
        f"{sum(stale) / len(stale):.1f} (max {max(worst or stale)})" if stale else "-",
        f"{sum(rejected):,}" if any(rejected) else "-",
    ]


def _number(value: Any, form: str) -> str:
    return format(value, form) if is_number(value) else "-"


def _points(run: SavedRun, key: str) -> Points:
    points = [(line["seconds"], line[key]) for line in run.history if is_number(line.get(key))]
    return points[:: -1 - len(points) // _MOST_POINTS][::-1]  # the last is always among them


def _axis_for(key: str, low: float, high: float) -> Scale:
    if key == "loss" and low > 0 and high > 20 * low:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        powers = range(first, last + 1, math.ceil((last - first) / 5))
        return Scale(first, last, {10.0**power: f"{10.0**power:g}" for power in powers}, True)
    if key in ("test_accuracy", "validation_accuracy"):
        return _linear(low, high, "%", scale=100)
    return _linear(min(low, 0) if key in _FROM_ZERO else low, high)


def _linear(low: float, high: float, suffix: str = "", scale: float = 1) -> Scale:
    """From one round number to another, with three to six ticks."""
    if high - low <= 1e-6 * abs(high):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if high else (0, 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = next(power * n for n in (1, 2, 5, 10) if power * n >= (high - low) / 4)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    ticks = {i * step: f"{i * step * scale:,.8g}{suffix}" for i in range(first, last + 1)}
    return Scale(first * step, last * step, ticks)
