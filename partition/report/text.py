"""The tables and sentences that the terminal and the page share. All of them are plain text."""

from typing import Any

from rich.filesize import decimal

from partition.planning.advice import advise
from partition.planning.fitting import devices_to_fit
from partition.planning.partitioning import Partitioning

# A title row, and then the rest.
Rows = list[list[str]]

_WAITS = {
    "arithmetic": "arithmetic",
    "memory": "memory bandwidth",
    "links": "link bandwidth",
    "latency": "the latency of messages",
    "overhead": "the fixed cost of each layer",
}


def count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:,.{int(seconds * scale < 100)}f} {unit}"


def headline(plan: Partitioning) -> str:
    hosts = -(-plan.devices // plan.hardware.devices_per_host)
    devices = count(plan.devices, "device") + f" in {hosts:,} hosts" * (hosts > 1)
    return (
        f"{count(plan.model.num_parameters, 'parameter')} on {devices} "
        f"({plan.hardware}), batch size {plan.batch_size}"
    ) + f", in {plan.dtype}" * (plan.dtype != "float32")


def layer_rows(plan: Partitioning) -> Rows:
    rows = [["layer", "output", "split by", "parameters", "halo", "imbalance", "time"]]
    for layer in plan.summary()["layers"]:
        rows.append(
            [
                layer["name"],
                "×".join(map(str, layer["output_shape"])),
                ("-" if layer["split"] == "none" else layer["split"])
                + f", {layer['steps']:,} steps" * (layer["steps"] > 1),
                f"{layer['parameters']:,}" if layer["parameters"] else "-",
                decimal(layer["needed_bytes"]) if layer["needed_bytes"] else "-",
                f"{layer['imbalance']:.2f}",
                duration(layer["step_seconds"]),
            ]
        )
    return rows


def traffic(plan: Partitioning) -> str:
    summary = plan.summary()
    needed, sent = decimal(summary["needed_bytes"]), decimal(summary["sent_bytes"])
    return f"Traffic a step: {needed} needed, {sent} sent with padding."


def memory(plan: Partitioning) -> str:
    costs = plan.costs
    used = f"Predicted memory a device: {decimal(sum(costs.memory))} of {decimal(costs.capacity())}"
    if again := len(plan.step.recomputed):
        return f"{used}, which fits since the backward pass recomputes {count(again, 'layer')}."
    if costs.fits():
        return f"{used}, which fits."
    if (enough := devices_to_fit(plan)) == plan.devices:
        return f"{used}, which does not fit; without pinned owners it would."
    if enough:
        return f"{used}, which does not fit; {count(enough, 'device')} would do."
    return (
        f"{used}, which does not fit, and no number of devices was found that does; try a "
        "smaller batch size."
    )


def memory_kinds(plan: Partitioning) -> dict[str, int]:
    return {k.replace("mizer", "miser"): v for k, v in plan.costs.memory._asdict().items()}


def bottleneck(plan: Partitioning) -> str:
    summary = plan.summary()
    layers, total = summary["layers"], summary["step_seconds"]
    waits = {wait: sum(layer["seconds"][wait] for layer in layers) for wait in _WAITS}
    wait = max(waits, key=waits.__getitem__)
    worst = max(layers, key=lambda layer: layer["seconds"][wait])
    uneven = wait in ("arithmetic", "memory") and worst["imbalance"] > 1.1
    return (
        f"Predicted step: {duration(total)}, limited by {_WAITS[wait]} "
        f"({waits[wait] / total:.0%}), most of all in {worst['name']!r}"
        + ", whose parts are uneven" * uneven
        + "."
    )


def option_rows(plan: Partitioning) -> Rows:
    advice = advise(plan)
    rows = [["parts", "replicas", "total batch", "memory", "step", "examples/s", "speed-up", ""]]
    for way in advice["options"]:
        notes = ["data parallel"] * (way["parts"] == 1 < way["replicas"])
        notes += ["recommended"] * (way == advice["recommended"])
        notes += ["does not fit"] * (not way["fits"])
        rows.append(
            [
                *(f"{n:,}" for n in (way["parts"], way["replicas"])),
                f"{way['replicas'] * plan.batch_size:,}",
                decimal(way["memory_bytes"]),
                duration(way["step_seconds"]),
                f"{way['examples_per_second']:,.{int(way['examples_per_second'] < 100)}f}",
                f"{way['speedup']:,.1f}",
                ", ".join(notes),
            ]
        )
    return rows


def curve_rows(plan: Partitioning) -> Rows:
    def speedup(way: dict[str, Any] | None) -> str:
        return f"{way['speedup']:,.1f}" if way and way["fits"] else "-"

    rows = [["devices", "parts only", "replicas only", "recommended", ""]]
    for point in advise(plan)["curve"]:
        best = point["recommended"]
        ways = map(speedup, (point["parts_only"], point["replicas_only"], best))
        rows.append([f"{point['devices']:,}", *ways, _division(best) if best else "none fits"])
    return rows


def recommendation(plan: Partitioning) -> str:
    advice = advise(plan)
    best, useful = advice["recommended"], advice["useful_parts"]
    if not best:
        return f"No way to divide {count(plan.devices, 'device')} fits."
    if (worth := advice["useful_devices"]) < plan.devices:
        way = next(point["recommended"] for point in advice["curve"] if point["devices"] == worth)
        use = f"Use only {count(worth, 'device')}, as {_division(way)}"
        return f"{use}: {plan.devices:,} would gain little or nothing."
    use = f"For {count(plan.devices, 'device')}, use {_division(best)}."
    if useful == plan.devices:
        gain = f"One replica by itself still gains at {count(useful, 'part')}."
    else:
        gain = (
            f"One replica by itself gains little beyond {count(useful or best['parts'], 'part')}."
        )
    return f"{use} {gain}"


def _division(way: dict[str, Any]) -> str:
    return f"{count(way['replicas'], 'replica')} of {count(way['parts'], 'part')}"
