"""Times one Local layer, forward and backward on one CPU device, beside PyTorch.

    python scripts/benchmarks/local.py [SHAPE ...] [--chart FILE.png]

Both sides take a batch-first input and a cotangent, and give the output and the gradients of the
input, the kernel and the bias. PyTorch runs `Tensor.unfold` and `einsum` in several memory layouts,
and the fastest of those also under `torch.compile`. The results are checked against each other. The
exit status is 1 if a figure is below its target.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from matplotlib.figure import Figure
from shapes import OTHER_SHAPES, SHAPES, Shape, network, operands, work
from timing import Step, in_turns, meets, network_step, ranked, seconds, tune_allocator
from torch_peer import torch_peers, torch_step

import partition as pt
from partition.benchmark.limits import StepWork, measure_limits
from partition.kernels.cpu.backend import builds
from partition.kernels.operations import local_product


class Result(NamedTuple):
    """Seconds, and what the three products ask of the machine."""

    native: float
    portable: float
    alone: float
    torch: float
    work: StepWork


def kernel_step(net: pt.Network, x: np.ndarray, dy: np.ndarray) -> Step:
    """The three products alone: on batch-last arrays, and into the last step's results."""
    layouts = net.program.layouts["a"]
    weights = {name: layouts[name].unfold(w.get_value()) for name, w in net.layers["a"].items()}
    tables, kernel = net.program.by_primitive(net.tables), net.program.backend
    table = tables["a"]["links"]["0"]["taps"].get_value()

    @jax.jit(donate_argnums=0, keep_unused=True)
    def step(_: Any, table: Any, x: Any, w: Any, bias: Any, dy: Any) -> Any:
        y, backward = jax.vjp(partial(local_product, kernel, table), x, w, bias)
        return y, *backward(dy)

    x_last, dy_last = (np.moveaxis(a.reshape(len(a), -1, a.shape[-1]), 0, -1) for a in (x, dy))
    arguments = jax.device_put((table, x_last, weights["kernel"], weights["bias"], dy_last))
    held = [step(None, *arguments)]
    return lambda: held.append(jax.block_until_ready(step(held.pop(), *arguments)))


def order_of(layout: str) -> Any:
    return tuple(layout.split())


def eager_over_compiled(shape: Shape, layout: str) -> float:
    arrays = operands(shape, network(shape))
    eager, compiled = (
        torch_step(shape, order_of(layout), arrays, compiled=x) for x in (False, True)
    )
    return seconds(eager[0]) / seconds(compiled[0])


def compiles_faster(shape: Shape, layout: str) -> bool:
    """In a process of its own, since PyTorch 2.13's code for `genome` overwrites the heap."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        try:
            return pool.submit(eager_over_compiled, shape, layout).result(timeout=900) > 1
        except BrokenProcessPool:
            print("torch.compile's code crashed", file=sys.stderr)
            return False


def compare(shape: Shape, compiling: bool) -> Result:
    net, portable = network(shape), network(shape, "xla")
    x, _, _, dy = arrays = operands(shape, net)
    peers = torch_peers(shape, arrays)
    (step, arrange), on_xla = network_step(net, x, dy), network_step(portable, x, dy)
    expected = arrange(step())
    ranked(expected, {"the portable kernel": on_xla})
    layout = next(iter(ranked(expected, peers)))
    compiled = compiling and compiles_faster(shape, layout)
    best = torch_step(shape, order_of(layout), arrays, compiled=True) if compiled else peers[layout]
    ranked(expected, {layout: best})
    print(f"PyTorch is fastest as {layout}" + ", compiled" * compiled, file=sys.stderr)
    times = in_turns([step, on_xla[0], kernel_step(net, x, dy), best[0]])
    return Result._make([*times, work(arrays)])


def draw(results: dict[str, Result], path: str) -> None:
    figure = Figure(figsize=(7, 0.42 * len(results) + 1), layout="constrained")
    axes, rows = figure.subplots(), np.arange(len(results))
    for kernel, offset, colour in (("native", -0.2, "#2b6cb0"), ("portable", 0.2, "#a0aec0")):
        ratios = [result.torch / getattr(result, kernel) for result in results.values()]
        bars = axes.barh(rows + offset, ratios, 0.4, color=colour, label=f"{kernel} kernel")
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, label="PyTorch")
    axes.set(
        yticks=rows, yticklabels=results, xlabel="times as fast as PyTorch, forward and backward"
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    shapes = SHAPES | OTHER_SHAPES
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(shapes))
    parser.add_argument("--chart", metavar="FILE.png")
    parser.add_argument("--eager", action="store_true", help="do not try torch.compile")
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(shapes):
        parser.error(f"unknown shapes {sorted(unknown)}; choose from {list(shapes)}")
    print(f"JAX {jax.__version__}, PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    results, limits = {}, measure_limits(1)
    for name in options.shapes or shapes:
        print(f"timing {name}", file=sys.stderr)
        results[name], limits = (
            compare(shapes[name], not options.eager),
            limits.or_higher(measure_limits(1)),
        )
    print(f"limits: {limits.flops / 1e9:.0f} GFLOP/s and {limits.bytes / 1e9:.0f} GB/s")
    print(
        "shape      PyTorch ms  native ms  speed-up  portable ms  speed-up  alone ms  of the limit"
    )
    for name, r in results.items():
        print(
            f"{name:<10} {r.torch * 1e3:10.1f} {r.native * 1e3:10.1f} {r.torch / r.native:9.1f} "
            f"{r.portable * 1e3:12.1f} {r.torch / r.portable:9.1f} {r.alone * 1e3:9.1f} "
            f"{limits.seconds(r.work) / r.alone:13.0%}"
        )
    if options.chart:
        draw(results, options.chart)
    five = [results[name] for name in SHAPES if name in results]
    mean, speed_ups = statistics.geometric_mean, [r.torch / r.native for r in five]
    targets: list[tuple[str, Callable[[list[float]], float], list[float], float]] = [
        ("geometric mean of the speed-ups", mean, speed_ups, 10 if "avx512" in builds() else 6),
        ("mean share of the limit", mean, [limits.seconds(r.work) / r.alone for r in five], 0.7),
    ]
    met = [meets(name, how(x), target) for name, how, x, target in targets if x]
    sys.exit(not all(met))


if __name__ == "__main__":
    tune_allocator()
    main()
