"""Times one Local layer, forward and backward on one CPU device, beside PyTorch.

    python scripts/benchmark_local.py [SHAPE ...] [--chart FILE.png]

Both sides take a batch-first input and a cotangent, and give the output and the gradients of the
input, the kernel and the bias. PyTorch runs `Tensor.unfold` and `einsum` in several memory layouts,
and its fastest counts. The results are checked against each other. The exit status is 1 if a
figure is below its target.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from flax import nnx
from matplotlib.figure import Figure
from timing import Step, in_turns, meets, network_step, ranked

import partition as pt
from partition.benchmark.limits import Work, measure_limits
from partition.kernels import local_product


class Shape(NamedTuple):
    batch: int
    input: tuple[int, ...]
    features: int
    window: int
    stride: int = 1


class Result(NamedTuple):
    """Seconds, and what the three products ask of the machine."""

    native: float
    portable: float
    alone: float
    torch: float
    work: Work


SHAPES = {
    "deepface": Shape(64, (63, 63, 16), 16, 9),
    "cifar": Shape(128, (8, 8, 64), 64, 3),
    "le": Shape(32, (96, 96, 3), 8, 18),
    "small": Shape(128, (28, 28, 8), 16, 5),
    "genome": Shape(64, (100_000, 4), 4, 16, 16),
}
# Layers of All-TNN and of DistBelief's image model, on smaller grids where PyTorch needs that.
OTHER_SHAPES = {
    "tnn_1": Shape(50, (150, 150, 3), 64, 7, 3),
    "tnn_2": Shape(24, (24, 24, 64), 81, 3),
    "image_1": Shape(24, (60, 60, 3), 36, 10),
    "image_2": Shape(50, (24, 24, 36), 36, 10),
    "odd": Shape(50, (28, 28, 7), 13, 5),
    "serving": Shape(1, (40, 40, 16), 16, 9),
}

# The order of the axes in PyTorch's memory, for activations and for the kernel: batch, grid,
# window, channels and features.
LAYOUTS = [("bgc", "gwcf"), ("bgc", "gcwf"), ("bcg", "gcwf"), ("bcg", "gfcw"), ("gcb", "gwcf")]


def torch_step(
    shape: Shape, layout: tuple[str, str], arrays: list[np.ndarray]
) -> Callable[[], list[np.ndarray]]:
    rank = len(shape.input) - 1

    def axes(order: str) -> str:
        return order.replace("g", "xy"[:rank]).replace("w", "ij"[:rank])

    orders = [layout[0], layout[1], "gf", layout[0].replace("c", "f")]
    usual = ["bgc", "gwcf", "gf", "bgf"]
    x, kernel, bias, dy = (
        torch.einsum(f"{axes(a)}->{axes(b)}", torch.from_numpy(array)).contiguous()
        for array, a, b in zip(arrays, usual, orders, strict=True)
    )
    leaves = [leaf.requires_grad_() for leaf in (x, kernel, bias)]
    equation = axes(f"{orders[0]}w,{orders[1]}->bgf")

    def step() -> list[np.ndarray]:
        patches = x
        for axis in range(rank):
            patches = patches.unfold(orders[0].index("g") + axis, shape.window, shape.stride)
        y = torch.einsum(equation, patches, kernel) + bias
        gradients = torch.autograd.grad(y, leaves, torch.einsum(axes(f"{orders[3]}->bgf"), dy))
        views = (
            torch.einsum(axes(f"{b}->{a}"), g)
            for g, a, b in zip(gradients, usual, orders, strict=False)
        )
        return [tensor.detach().numpy() for tensor in (y, *views)]

    return step


def kernel_step(net: pt.Network, x: np.ndarray, dy: np.ndarray) -> Step:
    """The three products alone: on batch-last arrays, and into the last step's results."""
    weights = {name: variable.get_value() for name, variable in net.layers["a"].items()}
    table, kernel = net.tables["a"]["links"]["0"]["taps"].get_value(), net._program.kernel

    @jax.jit(donate_argnums=0, keep_unused=True)
    def step(_: Any, table: Any, x: Any, w: Any, bias: Any, dy: Any) -> Any:
        y, backward = jax.vjp(partial(local_product, kernel, table), x, w, bias)
        return y, *backward(dy)

    x_last, dy_last = (np.moveaxis(a.reshape(len(a), -1, a.shape[-1]), 0, -1) for a in (x, dy))
    arguments = jax.device_put((table, x_last, weights["kernel"], weights["bias"], dy_last))
    held = [step(None, *arguments)]
    return lambda: held.append(jax.block_until_ready(step(held.pop(), *arguments)))


def compare(shape: Shape) -> Result:
    layer = pt.Local(shape.features, shape.window, strides=shape.stride, padding="VALID", name="a")
    plan = pt.plan(pt.sequential(shape.input, layer), 1, shape.batch)
    net, portable = (pt.Network(plan, rngs=nnx.Rngs(0), kernel=name) for name in ("auto", "xla"))
    weights, rng = net.get_weights()["a"], np.random.default_rng(0)
    x = rng.standard_normal((shape.batch, *shape.input), np.float32)
    dy = rng.standard_normal((shape.batch, *weights["bias"].shape), np.float32)

    arrays = [x, weights["kernel"], weights["bias"], dy]
    peers = {" ".join(layout): (torch_step(shape, layout, arrays), list) for layout in LAYOUTS}
    (step, arrange), on_xla = network_step(net, x, dy), network_step(portable, x, dy)
    expected = arrange(step())
    ranked(expected, {"the portable kernel": on_xla})
    layout = next(iter(ranked(expected, peers)))
    times = in_turns([step, on_xla[0], kernel_step(net, x, dy), peers[layout][0]])
    # Each of the three products reads two of these arrays, and writes the third.
    work = Work(6 * arrays[1].size * shape.batch, 3 * (x.nbytes + dy.nbytes + arrays[1].nbytes))
    return Result._make([*times, work])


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
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(shapes):
        parser.error(f"unknown shapes {sorted(unknown)}; choose from {list(shapes)}")
    print(f"JAX {jax.__version__}, PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    results, limits = {}, measure_limits(1)
    for name in options.shapes or shapes:
        print(f"timing {name}", file=sys.stderr)
        results[name], limits = compare(shapes[name]), limits.or_higher(measure_limits(1))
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
    others = [results[name] for name in OTHER_SHAPES if name in results]
    mean, speed_ups = statistics.geometric_mean, [r.torch / r.native for r in five]
    targets: list[tuple[str, Callable[[list[float]], float], list[float], float]] = [
        ("least speed-up", min, speed_ups, 6),
        ("their geometric mean", mean, speed_ups, 12),
        ("least on other shapes", min, [r.torch / r.native for r in others], 4),
        ("least of the portable kernel", min, [r.torch / r.portable for r in five], 2),
        ("mean share of the limit", mean, [limits.seconds(r.work) / r.alone for r in five], 0.7),
    ]
    met = [meets(name, how(x), target) for name, how, x, target in targets if x]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
