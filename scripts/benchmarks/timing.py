"""What the benchmarks share: how a step is timed, and the step of a `Network`."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

import partition as pt
from partition.benchmark.cores import only_cores

TURNS = 3

Step = Callable[[], Any]
# With a function that turns its result into y, dx, dkernel and dbias in our shapes.
Peer = tuple[Step, Callable[..., Any]]


def tune_allocator() -> None:
    """Starts this program again, with a glibc that keeps freed memory, in huge pages. PyTorch gains
    most by that. If GLIBC_TUNABLES is set, even to nothing, it is left as it is."""
    if "GLIBC_TUNABLES" not in os.environ:
        settings = "mmap_max=0", "arena_max=1", "hugetlb=1", "trim_threshold=100000000000"
        tunables = ":".join(f"glibc.malloc.{each}" for each in settings)
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": tunables})


def seconds(
    step: Step, pick: Callable[[list[float]], float] = statistics.median, least: float = 1
) -> float:
    """The `pick` of at least three calls and `least` seconds, after a first call."""
    step()
    times: list[float] = []
    while len(times) < 3 or sum(times) < least:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return pick(times)


def meets(name: str, found: float, target: float) -> bool:
    """Says whether a figure reaches its target."""
    print(f"{name}: {found:.2f} (target {target:g}){'' if found >= target else ', MISSED'}")
    return found >= target


def jax_step(function: Callable[..., Any], weights: Any, fixed: Any, x: Any, dy: Any) -> Step:
    """`function(weights, fixed, x)`, and the gradients of the weights and of x."""

    @jax.jit
    def step(weights: Any, fixed: Any, x: jax.Array, dy: jax.Array) -> Any:
        y, backward = jax.vjp(lambda w, x: function(w, fixed, x), weights, x)
        return y, *backward(dy)

    arguments = jax.device_put((weights, fixed, x, dy))
    return lambda: jax.block_until_ready(step(*arguments))


def network_step(net: pt.Network, x: np.ndarray, dy: np.ndarray) -> Peer:
    """Of a network of one layer."""
    structure, weights, tables = nnx.split(net, nnx.Param, ...)  # type: ignore[misc]

    def arrange(result: Any) -> list[Any]:
        y, dw, dx = result
        (gradients,) = nnx.merge(structure, dw, tables).get_weights().values()
        return [y, dx, *gradients.values()]

    return jax_step(lambda w, t, x: nnx.merge(structure, w, t)(x), weights, tables, x, dy), arrange


def in_turns(steps: Sequence[Step], least: float = 1) -> list[float]:
    """The seconds of each, such that all meet the same noise from the rest of the machine."""
    return np.median([[seconds(x, least=least) for x in steps] for _ in range(TURNS)], 0).tolist()


def ranked(
    expected: list[Any], peers: Mapping[str, Peer], tolerance: float = 1e-4
) -> dict[str, float]:
    """A first time of each, from the fastest on. Their results are checked."""
    first = {}
    for name, (peer, arrange) in peers.items():
        for ours, theirs in zip(expected, arrange(peer()), strict=True):
            ours, theirs = np.asarray(ours), np.asarray(theirs)
            error = np.abs(ours - theirs).max() / np.abs(theirs).max()
            assert ours.shape == theirs.shape and error <= tolerance, f"{name} is off by {error}"
        first[name] = seconds(peer)
    return dict(sorted(first.items(), key=lambda item: item[1]))


def race(
    net: pt.Network, x: np.ndarray, dy: np.ndarray, peers: Mapping[str, Peer]
) -> tuple[float, float, dict[str, float]]:
    """The seconds of a network of one layer and of its fastest peer, and a first time of each."""
    step, arrange = network_step(net, x, dy)
    first = ranked(arrange(step()), peers)
    ours, theirs = in_turns([step, peers[next(iter(first))][0]])
    return ours, theirs, first


def speed_up(name: str, rate: Callable[[int], float]) -> float:
    rates: dict[int, list[float]] = {1: [], 2: []}
    for _ in range(TURNS):
        for count, found in rates.items():
            with only_cores(count):
                found.append(rate(count))
    one, two = map(statistics.median, rates.values())
    print(f"{name}: {one:,.0f} examples a second on one core, and {two:,.0f} on two")
    return two / one
