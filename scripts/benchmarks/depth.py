"""What grows with a model's depth: a mesh model's memory and halos, compiling, and `Network()`.

    python scripts/benchmarks/depth.py [mesh scan layers]

The mesh model is only planned, so its figures are predictions. The exit status is 1 if a target is
missed.
"""

import sys
import time

import jax
import numpy as np
from flax import nnx
from meshes import mesh
from partition.models import connectome, meshgraphnet
from scipy import sparse
from timing import meets

import partition as pt
from partition.ir.moves import Exchange
from partition.verification.compiled import compile_step


def on_mesh(sites: int = 1_000_000, devices: int = 64, blocks: int = 15, width: int = 128) -> bool:
    graph = mesh(sites) - sparse.eye_array(sites)
    model, start = meshgraphnet.build(graph, blocks=blocks, width=width), time.perf_counter()
    one, many = (pt.plan(model, count, 1, hardware="h100") for count in (1, devices))
    memories = [max(plan.summary()["memory_bytes"]) for plan in (one, many)]
    print(f"planned in {time.perf_counter() - start:.0f} s")
    for plan, memory in zip((one, many), memories, strict=True):
        again = len(plan.step.recomputed)
        print(f"on {plan.devices}: {memory / 1e9:.2f} GB each, with {again} layers recomputed")
    halos = [op for op in many.step if isinstance(op, Exchange) and op.key != "output"]
    sent = sum(transfer.sent for op in halos for transfer in op.transfers(1))
    gathered = 2 * blocks * (devices - 1) * sites * width * 4  # forward and backward
    print(f"halos of {sent / 1e6:.0f} MB a step are {sent / gathered:.3%} of gathering")
    smaller = meets("memory on one device, over that on each", memories[0] / memories[1], 40)
    return smaller & meets("gathering, over halos", gathered / sent, 500)


def on_scan() -> bool:
    def seconds(steps: int) -> float:
        jax.clear_caches()
        start = time.perf_counter()
        compile_step(pt.plan(connectome.build(graph, steps), 4, 4))
        return time.perf_counter() - start

    graph = mesh(1000)
    short, long = np.min([[seconds(10), seconds(1000)] for _ in range(4)], 0)
    print(f"10 steps compile in {short:.2f} s, and 1,000 in {long:.2f} s")
    return meets("10 steps, over 1,000", short / long, 1 / 1.5)


def on_layers() -> bool:
    layer, times = pt.Sparse(4, mesh(300), activation="tanh"), []
    for count in (2, 1, 50):
        plan = pt.plan(pt.sequential((300, 4), *[layer] * count), 1, 4)
        start = time.perf_counter()
        jax.block_until_ready(nnx.state(pt.Network(plan, rngs=nnx.Rngs(0))))
        times.append(time.perf_counter() - start)
    print(f"Network() takes {times[1]:.2f} s for one Sparse layer, and {times[2]:.2f} s for 50")
    return meets("one layer, over 50", times[1] / times[2], 0.1)


if __name__ == "__main__":
    pt.use_cpu_devices(4)
    met = [globals()[f"on_{name}"]() for name in sys.argv[1:] or ["mesh", "scan", "layers"]]
    sys.exit(not all(met))
