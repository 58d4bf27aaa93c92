"""How many devices are worth having, how to divide them, and under which strategy."""

import math
from typing import Any
from weakref import WeakKeyDictionary

from partition.ir.placement import Split
from partition.planning.making import changed
from partition.planning.planner import estimate, owners_in, partition
from partition.planning.plans import Plan

# Speeds this close count as the same, and then fewer replicas or devices are better.
_AS_FAST = 0.95
_MOST_DIVISORS = 20
_WORTH_DILOCO = 1.5  # times Sync's speed, since it may need more examples for the same result

_known: WeakKeyDictionary[Plan, dict[str, Any]] = WeakKeyDictionary()


def advise(plan: Plan) -> dict[str, Any]:
    """Each replica takes the plan's batch size, except that under "same_batch" they divide it.
    Speed is in examples a second."""
    if plan not in _known:
        _known[plan] = _advise(plan)
    return _known[plan]


def _advise(plan: Plan) -> dict[str, Any]:
    divisors = [n for n in range(1, plan.devices + 1) if plan.devices % n == 0]
    divisors = sorted({*divisors[:: math.ceil(len(divisors) / _MOST_DIVISORS)], plan.devices})
    counts = sorted({*divisors, *(2**n for n in range(plan.devices.bit_length()))})
    ways: dict[int, list[dict[str, Any]]] = {count: [] for count in counts}
    shared = []
    for parts in counts:  # one plan at a time, for their memory
        own = plan if parts == plan.devices else estimate(plan, parts)
        if parts == 1:
            alone = plan.batch_size / own.costs.step_seconds()
        for replicas in (count // parts for count in counts if count % parts == 0):
            ways[parts * replicas].append(_way(own, replicas, alone))
        replicas, rest = divmod(plan.devices, parts)
        if not rest and plan.batch_size % replicas == 0:
            shared.append(_way(_with_batch(own, plan.batch_size // replicas), replicas, alone))
    alone_ways = [each[-1] for each in ways.values()]
    enough = fastest(alone_ways)
    worth = fastest([way for each in ways.values() for way in each])
    useful = worth and worth["parts"] * worth["replicas"]
    in_step = fastest(ways[useful][::-1]) if useful else None
    apart = plan.devices > plan.hardware.devices_per_host
    return {
        "options": ways[plan.devices],
        "recommended": fastest(ways[plan.devices][::-1]),
        "same_batch": {"options": shared, "recommended": fastest(shared[::-1])},
        "useful_parts": enough and enough["parts"],
        "useful_devices": useful,
        "strategies": _strategies(ways[plan.devices], in_step, apart),
        "curve": [
            {
                "devices": count,
                "parts_only": each[-1],
                "replicas_only": each[0],
                "recommended": fastest(each[::-1]),
            }
            for count, each in ways.items()
        ],
    }


def _with_batch(plan: Plan, batch: int) -> Plan:
    """It keeps its splits, unless one divides the examples."""
    if batch != plan.batch_size and any(x.split is Split.BATCH for x in plan.choices.values()):
        settings = plan.settings._replace(batch_size=batch)
        return partition(plan.model, settings, None, owners_in(plan))
    return changed(plan, plan.devices, batch, plan.hardware, plan.dtype)


def _way(plan: Plan, replicas: int, alone: float) -> dict[str, Any]:
    together = plan.costs.replicas(replicas)
    speeds = together.speeds(inner_steps := together.inner_steps())
    speed = speeds["sync"]
    return {
        "parts": plan.devices,
        "replicas": replicas,
        "batch_size": plan.batch_size,
        "memory_bytes": sum(plan.costs.memory),
        "fits": plan.costs.fits(replicas),
        "step_seconds": together.computing + together.summing,
        "examples_per_second": speed,
        "speedup": speed / alone,
        "strategies": speeds,
        "inner_steps": inner_steps,
    }


def _strategies(
    ways: list[dict[str, Any]], in_step: dict[str, Any] | None, apart: bool
) -> dict[str, Any]:
    """Each with its best of the `ways`. `in_step` is Sync's best on any number of devices, which
    stays the choice unless they are `apart`, on several hosts."""

    def under(strategy: str, way: dict[str, Any]) -> dict[str, Any]:
        speed = way["strategies"][strategy]
        return (
            {"strategy": strategy}
            | {key: way[key] for key in ("parts", "replicas", "fits")}
            | {
                "inner_steps": way["inner_steps"] if strategy == "diloco" else None,
                "examples_per_second": speed,
                "speedup": way["speedup"] * speed / way["examples_per_second"],
            }
        )

    several = [way for way in ways[::-1] if way["replicas"] > 1]
    found = {name: fastest([under(name, x) for x in several]) for name in ways[0]["strategies"]}
    found["sync"] = best = in_step and under("sync", in_step)
    if (
        apart
        and best
        and (other := found["diloco"])
        and other["speedup"] >= _WORTH_DILOCO * best["speedup"]
    ):
        best = other
    return {"options": [*filter(None, found.values())], "recommended": best}


def fastest(ways: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The first that fits and is about as fast as any."""
    fitting = [way for way in ways if way["fits"]]
    best = max((way["speedup"] for way in fitting), default=0)
    return next((way for way in fitting if way["speedup"] >= _AS_FAST * best), None)
