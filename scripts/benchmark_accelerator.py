"""Times one Local layer, forward and backward on JAX's first device, beside its peers there.

    python scripts/benchmark_accelerator.py [SHAPE ...]

The peers are Flax's ConvLocal and, if it is installed and can use the device, PyTorch: eager in
several layouts, and compiled in the fastest. Results are checked against each other, and float32
is multiplied in full by all. The exit status is 1 if a figure is below its target.
"""

import argparse
import os
import statistics
import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np
from flax import linen
from shapes import OTHER_SHAPES, SHAPES, Shape, network, operands, work
from timing import Peer, in_turns, jax_step, meets, network_step, ranked

from partition.benchmark.limits import Limits, measure_limits

TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}


def flax_peer(shape: Shape, arrays: list[np.ndarray], dtype: str) -> Peer:
    x, kernel, bias, dy = arrays
    rank = len(shape.input) - 1
    window = (shape.window,) * rank
    layer = linen.ConvLocal(shape.features, window, shape.stride, "VALID", dtype=dtype)
    # Flax puts the channels before the window.
    apart = np.moveaxis(kernel, -2, rank)
    weights = {"kernel": apart.reshape(*bias.shape[:-1], -1, shape.features), "bias": bias}

    def function(weights: Any, _: None, x: jax.Array) -> Any:
        return layer.apply({"params": weights}, x).astype(np.float32)  # type: ignore[union-attr]

    def arrange(result: Any) -> list[Any]:
        y, dw, dx = result
        return [y, dx, np.moveaxis(np.reshape(dw["kernel"], apart.shape), rank, -2), dw["bias"]]

    return jax_step(function, weights, None, x, dy), arrange


def torch_device() -> str | None:
    platform, found = jax.default_backend(), find_spec("torch")
    if not (found and found.origin) or platform == "tpu":  # any folder of that name has a spec
        return None
    if platform == "cpu":
        return "cpu"
    return "cuda" if import_module("torch").cuda.is_available() else None


def contenders(
    shape: Shape, arrays: list[np.ndarray], expected: list[Any], dtype: str
) -> Iterator[tuple[str, Peer]]:
    yield "Flax", flax_peer(shape, arrays, dtype)
    if device := torch_device():
        from torch_peer import torch, torch_peers

        torch.compiler.reset()  # it stops compiling a function after a few shapes
        eager = torch_peers(shape, arrays, device=device, dtype=dtype)
        layout = next(iter(ranked(expected, eager, TOLERANCES[dtype])))
        yield "PyTorch", eager[layout]
        compiled = torch_peers(shape, arrays, device=device, dtype=dtype, compiled=True)
        yield "PyTorch, compiled", compiled[layout]


def compare(shape: Shape, dtype: str, limits: Limits) -> tuple[float, float]:
    """Prints the times. Gives the speed-up over the best peer, and the share of the limit."""
    net = network(shape, "xla", dtype)
    x, _, _, dy = arrays = operands(shape, net)
    step, arrange = network_step(net, x, dy)
    expected = arrange(step())
    peers = dict(contenders(shape, arrays, expected, dtype))
    first = ranked(expected, peers, TOLERANCES[dtype])
    ours, theirs = in_turns([step, peers[best := next(iter(first))][0]])
    share = limits.seconds(work(arrays)) / ours
    others = "; ".join(
        f"{name} {time * 1e3:.3f}" for name, time in (first | {best: theirs}).items()
    )
    print(f"{ours * 1e3:10.3f} {theirs / ours:9.2f} {share:13.0%}   {others}", flush=True)
    return theirs / ours, share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    shapes = SHAPES | OTHER_SHAPES
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(shapes))
    names = parser.parse_args().shapes or list(SHAPES)
    if unknown := set(names) - set(shapes):
        parser.error(f"unknown shapes {sorted(unknown)}; choose from {list(shapes)}")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs room too
    jax.config.update("jax_default_matmul_precision", "highest")
    without = "" if torch_device() else ", without PyTorch"
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}{without}")
    met = []
    for dtype in TOLERANCES:
        print(f"{dtype:<10}    ours, ms  speed-up  of the limit   peers, ms")
        found, limits = {}, measure_limits(1, dtype)
        for name in names:
            print(f"{name:<11}", end="", flush=True)
            found[name] = compare(shapes[name], dtype, limits)
        if jax.default_backend() == "gpu" and found.keys() == SHAPES.keys():
            mean = statistics.geometric_mean(ratio for ratio, _ in found.values())
            met.append(meets("geometric mean of the speed-ups", mean, 3))
            met += [meets(f"{x}, of the limit", found[x][1], 0.5) for x in ("deepface", "le")]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
