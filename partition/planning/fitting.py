"""How many devices a model needs for its memory."""

import math
from collections.abc import Callable

from partition.errors import UsageError
from partition.planning.planner import partition
from partition.planning.plans import Plan
from partition.planning.settings import MOST_DEVICES


def devices_to_fit(
    plan: Plan,
    needed: Callable[[Plan], int] = lambda plan: sum(plan.costs.memory),
    room: Callable[[Plan], int] = lambda plan: plan.costs.capacity(),
) -> int | None:
    """A number of devices whose own plan fits, near the least; or None if none is found.

    Memory does not fall steadily with devices, so powers of two are tried first: they cut best.
    """

    def planned(devices: int) -> Plan:
        return partition(plan.model, plan.settings._replace(devices=devices))

    def fullness(each: Plan) -> float:
        return needed(each) / room(each)

    if (full := fullness(planned(1))) <= 1:
        return 1
    if full > MOST_DEVICES:
        return None
    high = 2 ** math.ceil(math.log2(full))
    try:
        while (found := fullness(planned(high))) > 1:
            if high == MOST_DEVICES or (high > 64 and found > 0.95 * full):
                return None
            high, full = 2 * high, found
    except UsageError:  # more devices are past a limit
        return None
    low, steps = high // 2, 1 if plan.dataflow.edges else 5  # a graph takes seconds to cut
    for _ in range(min(steps, low.bit_length() - 1)):
        middle = (low + high) // 2
        low, high = (middle, high) if fullness(planned(middle)) > 1 else (low, middle)
    return high
