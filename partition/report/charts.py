"""The pages' charts, as SVG."""

import colorsys
import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from rich.filesize import decimal

from partition.report.curves import Chart

_COLOURS = "#3b6fb6", "#e08a2e", "#3f9a63", "#a65bb0", "#8a8f98", "#c0392b", "#22a7b8", "#8c6239"
_WIDTH = 480
_MOST_DOTS, _MOST_TIPS = 60, 200


def colour(number: int) -> str:
    """No two are the same. Past the chosen ones, hues go in steps of the golden angle."""
    if (more := number - len(_COLOURS)) < 0:
        return _COLOURS[number]
    channels = colorsys.hls_to_rgb((0.16 + more * 0.382) % 1, (0.4, 0.7, 0.55)[more % 3], 0.85)
    return "#" + "".join(f"{round(255 * x):02x}" for x in channels)


def memory_chart(kinds: Mapping[str, int], capacity: int) -> str:
    """One bar for all devices, which padding makes equal, against the capacity; then each kind."""
    scale, x = (_WIDTH - 2) / max(sum(kinds.values()), capacity), 0.0
    shapes = [f'<rect y="24" width="{capacity * scale:.1f}" height="36" class="room"/>']
    for i, (kind, size) in enumerate(kinds.items()):
        fill = f'fill="{_COLOURS[i]}"'
        shapes.append(f'<rect x="{x:.1f}" y="24" width="{size * scale:.2f}" height="36" {fill}/>')
        shapes += [_text(0, 89 + 22 * i, kind), _text(190, 89 + 22 * i, decimal(size), "end")]
        long = (_WIDTH - 204) * size / max(kinds.values())
        shapes.append(f'<rect x="202" y="{78 + 22 * i}" width="{long:.1f}" height="12" {fill}/>')
        x += size * scale
    mark = capacity * scale
    shapes.append(f'<path d="M{mark:.1f} 18v48" class="limit"/>')
    anchor = "end" if mark > _WIDTH / 2 else "start"
    shapes.append(_text(mark, 13, f"capacity {decimal(capacity)}", anchor))
    return _svg("memory", "Memory of a device against its capacity", 190, shapes)


def speedup_chart(curve: list[dict[str, Any]]) -> str:
    """Both axes are logarithmic. A hollow point does not fit in memory."""
    left, right, top, bottom = 60, _WIDTH - 24, 34, 290
    names = [x for x in ("parts_only", "replicas_only", "recommended") if x in curve[0]]
    speedups = [point[name]["speedup"] for point in curve for name in names if point[name]]
    most = max(curve[-1]["devices"], 2)
    low, high = math.floor(math.log2(min(speedups))), math.ceil(math.log2(max(*speedups, most)))

    def at(devices: float, speedup: float) -> tuple[float, float]:
        x, y = math.log(devices, most), (math.log2(speedup) - low) / (high - low)
        return round(left + x * (right - left), 1), round(bottom - y * (bottom - top), 1)

    shapes = []
    for power in range(low, high + 1, math.ceil((high - low) / 7)):
        y = at(1, 2**power)[1]
        shapes.append(_line([(left, y), (right, y)], 'class="grid"'))
        shapes.append(_text(left - 6, y + 4, "1/" * (power < 0) + f"{2 ** abs(power):,}", "end"))
    for power in range(0, most.bit_length(), math.ceil(most.bit_length() / 8)):
        shapes.append(_text(at(2**power, 1)[0], bottom + 18, f"{2**power:,}", "middle"))
    shapes.append(_text((left + right) / 2, bottom + 36, "devices (dashed: ideal)", "middle"))
    shapes.append(_line([at(1, 1), at(most, most)], 'class="ideal"'))
    for i, name in reversed(list(enumerate(names))):
        ways = [(point["devices"], point[name]) for point in curve if point[name]]
        points = [at(devices, way["speedup"]) for devices, way in ways]
        wide = 'stroke-width="7" opacity=".45"' if name == "recommended" else 'stroke-width="2"'
        style = f'fill="none" stroke="{_COLOURS[i]}" {wide}'
        key, title = left + 135 * i, name.replace("_", " ").replace("recommended", "chosen mix")
        shapes += [_line(points, style), _line([(key, 10), (key + 18, 10)], style)]
        shapes.append(_text(key + 24, 14, title))
        for (x, y), (devices, way) in zip(points, ways, strict=True):
            fill = f'fill="{_COLOURS[i]}"' if way["fits"] else 'class="hollow"'
            tip = f"<title>{devices:,} devices: {way['speedup']:,.1f} times</title>"
            paint = f'{fill} stroke="{_COLOURS[i]}"'
            shapes.append(f'<circle cx="{x}" cy="{y}" r="3" {paint}>{tip}</circle>')
    return _svg("speedup", "Predicted speed-up against the number of devices", 332, shapes)


def owners_chart(owners: Any) -> str:
    """A strip of evenly spaced rows."""
    cells = min(len(owners), _WIDTH // 2)
    width, chosen = _WIDTH / cells, (owners[i * len(owners) // cells] for i in range(cells))
    cell = '<rect x="{:.1f}" width="{:.1f}" height="16" fill="{}"/>'
    shapes = [cell.format(i * width, width + 0.5, colour(x)) for i, x in enumerate(chosen)]
    return _svg(f"owners-{len(owners)}", "The owner of each row", 16, shapes)


def time_chart(name: str, chart: Chart, runs: Sequence[str]) -> str:
    """The names of the `runs` are escaped already."""
    left, right, top, bottom = 68, _WIDTH - 28, 10, 220

    def at(x: float, y: float) -> tuple[float, float]:
        return round(left + x * (right - left), 1), round(bottom - y * (bottom - top), 1)

    shapes = []
    for tick, text in chart.y.ticks.items():
        y = chart.y.share(tick)
        shapes += [_line([at(0, y), at(1, y)], 'class="grid"')]
        shapes += [_text(left - 6, at(0, y)[1] + 4, text, "end")]
    for tick, text in chart.x.ticks.items():
        x = chart.x.share(tick)
        shapes += [_line([at(x, 0), at(x, 1)], 'class="grid"')]
        shapes += [_text(at(x, 0)[0], bottom + 20, text, "middle")]
    for number, (run, shares) in enumerate(zip(runs, chart.lines, strict=True)):
        points = [at(*point) for point in shares]
        dots = [
            f'<circle cx="{x}" cy="{y}" r="1.5"/>' for x, y in points if len(points) <= _MOST_DOTS
        ]
        tips = [*zip(points, chart.tips[number], strict=True)][:: -1 - len(points) // _MOST_TIPS]
        for (x, y), tip in tips:
            title = f"<title>{run}: {escape(tip)}</title>"
            dots.append(f'<circle class="tip" cx="{x}" cy="{y}" r="6">{title}</circle>')
        paint = f'fill="{colour(number)}" stroke="{colour(number)}" stroke-width="2"'
        curve = _line(points, 'fill="none"')
        shapes += [f"<g {paint}><title>{run}</title>{curve}{''.join(dots)}</g>"] * bool(points)
    return _svg(name, f"{escape(chart.title)} against time", 246, shapes)


def _line(points: list[tuple[float, float]], style: str) -> str:
    return f'<polyline points="{" ".join(f"{x},{y}" for x, y in points)}" {style}/>'


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def _svg(name: str, label: str, height: int, shapes: list[str]) -> str:
    opening = f'<svg id="{name}" role="img" aria-label="{label}" viewBox="0 0 {_WIDTH} {height}">'
    return f"{opening}{''.join(shapes)}</svg>"
