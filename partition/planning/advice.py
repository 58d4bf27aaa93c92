"""How many devices are worth having, and how to divide them into parts and replicas."""

import math
from typing import Any
from weakref import WeakKeyDictionary

from partition.planning.planner import estimate
from partition.planning.plans import Plan

# Speeds this close count as the same, and then fewer replicas or devices are better.
_AS_FAST = 0.95
_MOST_DIVISORS = 20

_known: WeakKeyDictionary[Plan, dict[str, Any]] = WeakKeyDictionary()


def advise(plan: Plan) -> dict[str, Any]:
    """Each replica takes the plan's batch size, and speed is in examples a second."""
    if plan not in _known:
        _known[plan] = _advise(plan)
    return _known[plan]


def _advise(plan: Plan) -> dict[str, Any]:
    divisors = [n for n in range(1, plan.devices + 1) if plan.devices % n == 0]
    divisors = sorted({*divisors[:: math.ceil(len(divisors) / _MOST_DIVISORS)], plan.devices})
    counts = sorted({*divisors, *(2**n for n in range(plan.devices.bit_length()))})
    ways: dict[int, list[dict[str, Any]]] = {count: [] for count in counts}
    for parts in counts:  # one plan at a time, for their memory
        costs = (plan if parts == plan.devices else estimate(plan, parts)).costs
        if parts == 1:
            alone = plan.batch_size / costs.step_seconds()
        for replicas in (count // parts for count in counts if count % parts == 0):
            seconds = costs.step_seconds(replicas)
            speed = replicas * plan.batch_size / seconds
            ways[parts * replicas].append(
                {
                    "parts": parts,
                    "replicas": replicas,
                    "memory_bytes": sum(costs.memory),
                    "fits": costs.fits(replicas),
                    "step_seconds": seconds,
                    "examples_per_second": speed,
                    "speedup": speed / alone,
                }
            )
    alone_ways = [each[-1] for each in ways.values()]
    enough = fastest(alone_ways)
    worth = fastest([way for each in ways.values() for way in each])
    return {
        "options": ways[plan.devices],
        "recommended": fastest(ways[plan.devices][::-1]),
        "useful_parts": enough and enough["parts"],
        "useful_devices": worth and worth["parts"] * worth["replicas"],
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


def fastest(ways: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The first that fits and is about as fast as any."""
    fitting = [way for way in ways if way["fits"]]
    best = max((way["speedup"] for way in fitting), default=0)
    return next((way for way in fitting if way["speedup"] >= _AS_FAST * best), None)
