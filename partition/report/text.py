"""The tables and sentences that the terminal and the page share. All of them are plain text."""

from collections.abc import Iterable
from typing import Any

from rich.filesize import decimal

from partition.planning.advice import advise
from partition.planning.fitting import devices_to_fit
from partition.planning.plans import Plan
from partition.report.traffic import by_layer, needed

# A title row, and then the rest.
Cells = list[list[str]]
Way = dict[str, Any]  # to divide devices into parts and replicas

CHOICE = "Of the ways within 5% of the fastest, the one with the fewest replicas is chosen."
STRATEGY_CHOICE = (
    "DiLoCo is chosen where hosts train 1.5 times as fast with it as with Sync. Downpour is for "
    "devices of unequal speed, and Sandblaster, which updates once in a pass over the data, for "
    "smooth losses."
)
CAUSES = {
    "arithmetic": "arithmetic",
    "memory": "memory",
    "links": "links",
    "latency": "latency",
    "overhead": "fixed costs",
}
_STRATEGIES = {name.lower(): name for name in ("Sync", "Downpour", "DiLoCo", "Sandblaster")}
_WAITS = {
    "arithmetic": "arithmetic",
    "memory": "memory bandwidth",
    "links": "link bandwidth",
    "latency": "the latency of messages",
    "overhead": "the fixed costs of a step and its layers",
}


def count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:,.{int(seconds * scale < 100)}f} {unit}"


def times(ratio: float) -> str:
    return f"{ratio:,.1f}" if ratio >= 0.095 else f"1/{1 / ratio:,.0f}"


def scores(results: dict[str, Any], half: str) -> str:
    """Those of one set of examples, as in "test accuracy 91.20%, auc 0.9731"."""
    forms = {"accuracy": ".2%", "auc": ".4f", "r2": ".4f", "loss": "#.4g"}
    found = ((name, results.get(f"{half}_{name}"), form) for name, form in forms.items())
    text = ", ".join(f"{name} {value:{form}}" for name, value, form in found if value is not None)
    return text and f"{half} {text}"


def headline(plan: Plan) -> str:
    hosts = -(-plan.devices // plan.hardware.devices_per_host)
    devices = count(plan.devices, "device") + f" in {hosts:,} hosts" * (hosts > 1)
    return (
        f"{count(plan.model.num_parameters, 'parameter')} on {devices} "
        f"({plan.hardware}), batch size {plan.batch_size}"
    ) + f", in {plan.dtype}" * (plan.dtype != "float32")


def verdict(plan: Plan, advice: bool) -> dict[str, str]:
    """What a reader came to learn, each sentence under a word or two."""
    lines = {
        "Fits" if plan.costs.fits() else "Does not fit": memory(plan),
        "Speed": bottleneck(plan),
    }
    if not advice:
        return lines
    other, in_step = _strategy(plan), recommendation(plan) + _same_batch(plan)
    return lines | ({"Advice": other, "Under Sync": in_step} if other else {"Advice": in_step})


def outline(plan: Plan) -> str:
    """For a model that has no name."""
    outputs = plan.step.outputs
    ends = (plan.dataflow.inputs, [plan.dataflow.nodes[name] for name in outputs])
    given, made = (shape(first.shape) + " and more" * bool(rest) for first, *rest in ends)
    return f"{count(len(plan.dataflow.layers), 'layer')} from {given} to {made}"


def shape(sizes: Iterable[int]) -> str:
    return "×".join(map(str, sizes))


def size(number: float) -> str:
    return decimal(round(number)) if number else "-"


def layer_rows(plan: Plan) -> Cells:
    titles = "parameters", "halo", "other traffic", "imbalance", "time"
    rows, layers = [["layer", "output", "split by", *titles, ""]], plan.summary()["layers"]
    slowest = max(layers, key=lambda layer: layer["step_seconds"])
    for layer, moved in zip(layers, by_layer(plan).values(), strict=True):
        cause = CAUSES[max(layer["seconds"], key=layer["seconds"].get)]
        rows.append(
            [
                layer["name"],
                shape(layer["output_shape"]),
                ("-" if layer["split"] == "none" else layer["split"])
                + f", {layer['steps']:,} steps" * (layer["steps"] > 1),
                f"{layer['parameters']:,}" if layer["parameters"] else "-",
                size(needed(moved.halo)),
                f"{', '.join(moved.kinds)} {size(needed(moved.other))}".strip(),
                f"{layer['imbalance']:.2f}",
                duration(layer["step_seconds"]),
                f"slowest: {cause}" * (layer is slowest),
            ]
        )
    return rows


def traffic(summary: dict[str, Any], unit: str = "step") -> str:
    needed, sent = decimal(summary["needed_bytes"]), decimal(summary["sent_bytes"])
    return f"Traffic a {unit}: {needed} needed, {sent} sent with padding."


def memory(plan: Plan) -> str:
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


def memory_kinds(plan: Plan) -> dict[str, int]:
    return {k.replace("mizer", "miser"): v for k, v in plan.costs.memory._asdict().items()}


def bottleneck(plan: Plan) -> str:
    summary = plan.summary()
    layers, total = summary["layers"], summary["step_seconds"]
    waits = {wait: sum(layer["seconds"][wait] for layer in layers) for wait in _WAITS}
    wait = max(waits, key=waits.__getitem__)
    worst = max(layers, key=lambda layer: layer["seconds"][wait])
    uneven = wait in ("arithmetic", "memory") and worst["imbalance"] > 1.1
    return (
        f"Predicted step: {duration(total)} ({_speed(plan.batch_size / total)} examples/s), "
        f"limited by {_WAITS[wait]} "
        f"({waits[wait] / total:.0%})"
        + f", most of all in {worst['name']!r}" * (wait != "overhead")
        + ", whose parts are uneven" * uneven
        + "."
    )


def option_rows(plan: Plan) -> Cells:
    """The way that is recommended is among them, though it may use fewer devices."""
    ways, best = advise(plan)["options"], _advised(plan)
    chosen = "best for Sync" if _strategy(plan) else "recommended"
    rows = [["replicas × parts", "total batch", "memory", "step", "examples/s", "speed-up", ""]]
    for way in [best, *ways] if best and best not in ways else ways:
        notes = [chosen] * (way == best) + ["does not fit"] * (not way["fits"])
        notes += ["data parallel"] * (way["parts"] == 1 < way["replicas"])
        rows.append(
            [
                f"{way['replicas']:,} × {way['parts']:,}",
                f"{way['replicas'] * plan.batch_size:,}",
                decimal(way["memory_bytes"]),
                duration(way["step_seconds"]),
                _speed(way["examples_per_second"]),
                times(way["speedup"]),
                ", ".join(notes),
            ]
        )
    return rows


def curve_rows(plan: Plan) -> Cells:
    def speedup(way: Way | None) -> str:
        return times(way["speedup"]) if way and way["fits"] else "-"

    rows = [["devices", "parts only", "replicas only", "chosen mix", ""]]
    for point in advise(plan)["curve"]:
        best = point["recommended"]
        ways = map(speedup, (point["parts_only"], point["replicas_only"], best))
        rows.append([f"{point['devices']:,}", *ways, _division(best) if best else "none fits"])
    return rows


def strategy_rows(plan: Plan) -> Cells:
    found = advise(plan)["strategies"]
    rows = [["strategy", "replicas × parts", "inner steps", "examples/s", "speed-up", ""]]
    for way in found["options"]:
        rows.append(
            [
                _STRATEGIES[way["strategy"]],
                f"{way['replicas']:,} × {way['parts']:,}",
                f"{way['inner_steps'] or '-'}",
                _speed(way["examples_per_second"]),
                times(way["speedup"]),
                "recommended" * (way == found["recommended"]),
            ]
        )
    return rows


def network(plan: Plan) -> str:
    hardware = plan.hardware
    if plan.devices <= hardware.devices_per_host:
        return "on one host (set devices_per_host to plan for a network)"
    delay = duration(hardware.network_latency)
    return f"over a network of {decimal(round(hardware.network_bandwidth))}/s and {delay} each way"


def _strategy(plan: Plan) -> str:
    """Nothing, if that is Sync."""
    best, in_step = advise(plan)["strategies"]["recommended"], _advised(plan)
    if not (best and in_step and best["inner_steps"]):
        return ""
    return (
        f"Use DiLoCo with {best['inner_steps']} inner steps and {_division(best)} "
        f"({_speed(best['examples_per_second'])} examples/s), which is "
        f"{best['speedup'] / in_step['speedup']:,.1f} times as fast as Sync. That needs "
        f"epochs of at least {best['inner_steps'] * best['replicas'] * plan.batch_size:,} examples."
    )


def recommendation(plan: Plan) -> str:
    advice, best = advise(plan), _advised(plan)
    if not best:
        return (
            f"No way to divide {count(plan.devices, 'device')} fits; use more, or smaller batches."
        )
    if plan.devices == 1:
        return "Plan for more devices to see what they would gain."
    speed = f"{_speed(best['examples_per_second'])} examples/s"
    if (worth := _devices(best)) < plan.devices:
        how = f", as {_division(best)}" * (worth > 1)
        more = _compared(advice["recommended"], best)
        return f"Use only {count(worth, 'device')}{how} ({speed}): {plan.devices:,} would {more}."
    use = f"For {count(plan.devices, 'device')}, use {_division(best)} ({speed})."
    alone = {point["devices"]: point["parts_only"] for point in advice["curve"]}
    if (useful := advice["useful_parts"]) in (None, plan.devices):
        return use
    more = _compared(alone[plan.devices], alone[useful])
    enough = f"For one replica, {count(useful, 'part')} would do"
    return f"{use} {enough}: {plan.devices:,} would {more}."


def _same_batch(plan: Plan) -> str:
    """Replicas make the total batch larger, which not every model trains well with."""
    best, way = _advised(plan), advise(plan)["same_batch"]["recommended"]
    if not (best and way and best["replicas"] > 1):
        return ""
    return (
        f" To keep the total batch at {plan.batch_size:,} on {count(plan.devices, 'device')}, use "
        f"{_division(way)} ({_speed(way['examples_per_second'])} examples/s)."
    )


def _advised(plan: Plan) -> Way | None:
    """The best way on the fewest devices that are worth having."""
    advice = advise(plan)
    points = (point for point in advice["curve"] if point["devices"] == advice["useful_devices"])
    return next((point["recommended"] for point in points), None)


def _compared(more: Way | None, fewer: Way) -> str:
    if not (more and more["fits"]):
        return "not fit"
    if (ratio := more["speedup"] / fewer["speedup"]) < 0.99:
        return f"be {min(1 - ratio, 0.99):.0%} slower"
    return f"gain only {ratio - 1:.0%}" if ratio > 1.01 else "gain nothing"


def _speed(examples: float) -> str:
    return f"{examples:,.{int(examples < 100)}f}"


def _devices(way: Way) -> int:
    return way["parts"] * way["replicas"]


def _division(way: Way) -> str:
    return f"{count(way['replicas'], 'replica')} of {count(way['parts'], 'part')}"
