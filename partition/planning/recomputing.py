"""Which layers the backward pass should compute again.

If a model does not fit, its layers are cut into segments. Only the values that cross a cut are
kept, and one segment's at a time (Chen et al. 2016).
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from partition.hardware.chips import CHIPS
from partition.hardware.presets import Hardware, platform_of
from partition.ir.chains import Blocks
from partition.ir.steps import Step
from partition.planning.cost.memory import crossing_bytes, kept_bytes

_TRIES = 2 ** (-np.arange(1, 17) / 2)  # the shares of all kept values that one segment may have


def in_blocks(step: Step, batch: int, hardware: Hardware, excess: Callable[[Step], float]) -> Step:
    """A CPU's cache repays most of the arithmetic that chains do twice. An accelerator's does not,
    so it gets them only for an `excess` of memory."""
    platform = platform_of(hardware)
    blocked = replace(step, blocks=Blocks(CHIPS[platform].chain_bytes, batch))
    return blocked if blocked.chains and (platform == "cpu" or excess(step) > 0) else step


def fitted(step: Step, batch: int, hardware: Hardware, excess: Callable[[Step], float]) -> Step:
    """The step as it is, unless it has an `excess` of memory and recomputing removes that."""
    if excess(step) <= 0 or len(step.operations) < 2:
        return step
    names, given = [*step.operations], (step, batch, hardware)
    kept = np.cumsum([0, *kept_bytes(*given)])
    costs = np.where(_within_loops(step), np.inf, crossing_bytes(*given))
    options = []
    for cuts in dict.fromkeys(_cheapest_cuts(kept, costs, share * kept[-1]) for share in _TRIES):
        segments = tuple(tuple(names[a:b]) for a, b in zip((0, *cuts), cuts, strict=False))
        options.append(replace(step, segments=segments))
    best = min(options, key=excess)
    return best if excess(best) <= 0 else step


def _within_loops(step: Step) -> np.ndarray:
    """For the cut before each primitive."""
    spans: dict[str, list[int]] = {}
    for i, compute in enumerate(step.computes.values()):
        if loop := compute.node.border:
            spans.setdefault(loop.name, []).append(i)
    within = np.zeros(len(step.operations), bool)
    for span in spans.values():
        within[span[0] + 1 : span[-1] + 1] = True
    return within


def _cheapest_cuts(kept: np.ndarray, costs: np.ndarray, most: float) -> tuple[int, ...]:
    """Where each segment after the first begins. None keeps over `most`, if it can be cut."""
    count, allowed = len(costs), np.flatnonzero(np.isfinite(costs))
    totals, before = np.append(costs, [0]), np.zeros(count + 1, int)
    for end in (*allowed[1:], count):
        nearest = allowed[np.searchsorted(allowed, end) - 1]
        first = min(np.searchsorted(kept, kept[end] - most), nearest)
        before[end] = first + totals[first:end].argmin()
        totals[end] += totals[before[end]]
    cuts = [count]
    while before[cuts[-1]]:
        cuts.append(int(before[cuts[-1]]))
    return tuple(cuts[:0:-1])
