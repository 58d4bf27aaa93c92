"""A plan as one HTML page, which loads nothing else. Users' names are always escaped."""

import json
from html import escape
from string import Template
from typing import Any

import numpy as np
from rich.filesize import decimal

from partition.planning.advice import advise
from partition.planning.plans import Plan
from partition.report import text, traffic
from partition.report.charts import colour, memory_chart, speedup_chart
from partition.report.markup import asset, bars, key, table, verdict
from partition.report.panels import Panel, pack, panels

_MOST_BINS = 256
_MOST_PAIRS = 100_000  # beyond which each device lists only its largest peers
_MOST_LAYER_BYTES = 500_000


def plan_page(plan: Plan, name: str = "") -> str:
    if code := plan.costs.traced:
        return code.page(name, plan.summary(), text.verdict(plan, advice=True))
    maps, arrays = panels(plan)
    moved = traffic.by_layer(plan)
    between = traffic.pairs(
        [x for own in moved.values() for x in own.halo + own.other], plan.devices
    )
    bins = min(plan.devices, _MOST_BINS)
    matrix = traffic.matrix(between, plan.devices, bins)
    data = {
        "devices": plan.devices,
        "perHost": plan.hardware.devices_per_host,
        "pictures": [panel.picture for panel in maps],
        "arrays": arrays,
        "matrix": {"bins": bins, "most": matrix.max(), "sizes": pack(matrix)},
        "peers": _peers(between, plan.devices),
        "layers": _layers(moved, plan.devices),
    }
    scripts = "decode.js", "maps.js", "traffic.js", "page.js"
    return Template(asset("page.html")).substitute(
        name=escape(name or text.outline(plan)),
        headline=escape(text.headline(plan)),
        verdict=verdict(text.verdict(plan, advice=True), plan.costs.fits()),
        options=table(text.option_rows(plan), marked="recommended"),
        choice=text.CHOICE,
        network=text.network(plan),
        strategies=table(text.strategy_rows(plan), marked="recommended"),
        strategy_choice=text.STRATEGY_CHOICE,
        curve=table(text.curve_rows(plan)),
        speedup_chart=speedup_chart(advise(plan)["curve"]),
        memory_chart=memory_chart(text.memory_kinds(plan), plan.costs.capacity()),
        causes=" ".join(key(colour(i), cause) for i, cause in enumerate(text.CAUSES.values())),
        times=_times(plan),
        layers=table([row[:-2] for row in text.layer_rows(plan)]),
        traffic=escape(text.traffic(plan.summary())),
        most=decimal(int(matrix.max())),
        last_device=plan.devices - 1,
        figures="\n".join(_figure(panel, moved[panel.place.node.name]) for panel in maps)
        or "<p>No layer is split by its sites, so there is no map.</p>",
        style=asset("page.css"),
        script="\n".join(map(asset, scripts)),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _figure(panel: Panel, moved: traffic.LayerTraffic) -> str:
    node, halo = panel.place.node, traffic.needed(moved.halo)
    return (
        f"<figure><figcaption><b>{escape(node.name)}</b> {text.shape(node.shape)}{panel.note}, "
        f"{f'halo {text.size(halo)}' if halo else 'no halo'}</figcaption>"
        '<canvas class="map" role="img" aria-label="The owner of each site"></canvas>'
        "<output></output></figure>"
    )


def _times(plan: Plan) -> str:
    seconds = plan.costs.seconds()
    slowest = max(seconds, key=lambda name: sum(seconds[name]))
    rows = [["layer", "time", *text.CAUSES.values(), ""]]
    for name, own in seconds.items():
        parts = (text.duration(each) if each else "-" for each in own)
        rows.append([name, text.duration(sum(own)), *parts, "slowest" * (name == slowest)])
    return table(rows, marked="slowest", bars=bars([*seconds.values()]))


def _peers(between: traffic.Pairs, devices: int) -> dict[str, Any]:
    """The largest pairs, and each device's totals, from which the page knows the rest."""
    sources, targets, sizes, spread = between
    by_size = np.lexsort((-sizes, sources))
    rank = np.arange(len(sizes)) - np.searchsorted(sources, sources)
    most = len(sizes) if len(sizes) <= _MOST_PAIRS else max(_MOST_PAIRS // devices, 2)
    kept = np.sort(by_size[rank < most])
    arrays = {"sources": sources[kept], "targets": targets[kept], "sizes": sizes[kept]}
    arrays |= {"sent": _total(sources, sizes, devices), "received": _total(targets, sizes, devices)}
    return {name: pack(array) for name, array in arrays.items()} | {"spread": spread}


def _layers(moved: dict[str, traffic.LayerTraffic], devices: int) -> dict[str, Any]:
    """What each device receives. Past a size, the remaining layers are given as their means."""
    arrays: dict[str, int] = {}

    def received(every: list[Any]) -> dict[str, Any]:
        if sum(map(len, arrays)) > _MOST_LAYER_BYTES:
            return {"even": traffic.needed(every) / devices}
        _, targets, sizes, spread = traffic.pairs(every, devices)
        own = arrays.setdefault(pack(_total(targets, sizes, devices)), len(arrays))
        return {"own": own, "even": spread}

    rows = [
        [name, received(own.halo), received(own.other)]
        for name, own in moved.items()
        if traffic.needed(own.halo + own.other)
    ]
    return {"rows": rows, "arrays": list(arrays)}


def _total(owners: np.ndarray, sizes: np.ndarray, devices: int) -> np.ndarray:
    return np.bincount(owners, sizes, devices).astype(float)
