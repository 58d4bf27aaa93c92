"""Times the kernels for graphs or for small weights on JAX's first device, beside the portable one.

    python scripts/benchmarks/beside_portable.py [--sites N] graphs|narrow

On a GPU those are graph.cu and narrow.cu, and on a CPU the native kernel. Graphs are timed forward
and backward. The exit status is 1 if results differ, or on a GPU if a CUDA kernel is not used or is
the slower.
"""

import argparse
import logging
import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx
from scipy import sparse
from timing import in_turns

import partition as pt

# A name, a network for any kernel=, its input, and whether to take the gradient.
Case = tuple[str, Callable[..., pt.Network], np.ndarray, bool]

TOLERANCE = 1e-3  # of the largest value. A hub's sum has a term for every site


def graphs(sites: int) -> Iterator[Case]:
    """Each site reads 16 of those near it, and a hub reads all."""
    rng, targets = np.random.default_rng(0), np.arange(sites).repeat(16)
    sources = (targets + rng.integers(-500, 500, len(targets))) % sites
    near = sparse.csr_array((rng.random(len(targets)), (targets, sources)), (sites, sites))
    hub = sparse.vstack([sparse.csr_array(np.ones((1, sites))), near[1:]], "csr")
    x = pt.Input((sites, 64))
    rows, scores = pt.Gather(near)(x), pt.Gather(near)(pt.Map(lambda v: v[:8])(x))
    outputs = {
        "Propagate": pt.Propagate(near)(x),
        "Propagate, a hub": pt.Propagate(hub)(x),
        "Propagate, 8 heads": pt.Propagate(near)(x, scores),
        "Gather, Aggregate": pt.Aggregate(near)(rows),
        "Gather, maximum": pt.Aggregate(near, reduce="max")(rows),
        "Gather, EdgeSoftmax": pt.EdgeSoftmax(near)(scores),
    }
    given = rng.standard_normal((1, sites, 64), np.float32)
    for name, y in outputs.items():
        plan = pt.plan(pt.Model(x, y), 1, 1)
        yield name, partial(pt.Network, plan, rngs=nnx.Rngs(0)), given, True


def narrow(sites: int) -> Iterator[Case]:
    """A layer like DeepFace's largest, with a site for every 32 that a graph would have."""
    shape = (math.isqrt(sites // 32) + 8,) * 2 + (16,)
    model = pt.sequential(shape, pt.Local(16, 9, padding="VALID"))
    with tempfile.TemporaryDirectory() as folder:
        pt.Network(pt.plan(model, 1, 16), rngs=nnx.Rngs(0)).save(folder)
        for dtype in "int8", "bfloat16":
            for batch in 1, 16:
                x = np.random.default_rng(0).standard_normal((batch, *shape), np.float32)
                yield f"{dtype}, batch {batch}", partial(pt.load, folder, 1, dtype=dtype), x, False


def step_of(net: pt.Network, x: np.ndarray, gradient: bool) -> tuple[Callable[[], Any], bool]:
    """With whether it calls a CUDA kernel."""
    structure, state = nnx.split(net)

    def step(state: Any, x: jax.Array) -> Any:
        if not gradient:
            return nnx.merge(structure, state)(x)
        y, backward = jax.vjp(nnx.merge(structure, state), x)
        return y, backward(y)

    arguments = state, jax.device_put(x)
    lowered = jax.jit(step).lower(*arguments)
    compiled = lowered.compile()
    return lambda: jax.block_until_ready(
        compiled(*arguments)
    ), "partition_cuda" in lowered.as_text()


def compare(case: Case, kernel: str) -> tuple[list[Callable[[], Any]], str]:
    """The steps of that kernel and of the portable one, and what is wrong with the first."""
    _, network, x, gradient = case
    (ours, on_cuda), (theirs, _) = (
        step_of(network(kernel=k), x, gradient) for k in (kernel, "xla")
    )
    pairs = zip(jax.tree.leaves(ours()), jax.tree.leaves(theirs()), strict=True)
    error = np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in jax.device_get([*pairs])])
    fault = "" if error <= TOLERANCE else f"OFF BY {error:.2g}"
    return [ours, theirs], "NO CUDA KERNEL" if kernel == "cuda" and not on_cuda else fault


FAMILIES = {"graphs": graphs, "narrow": narrow}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("family", choices=[*FAMILIES])
    parser.add_argument("--sites", type=int, help="100,000 on a GPU, and otherwise 5,000")
    options, on_gpu, failed = parser.parse_args(), jax.default_backend() == "gpu", False
    if jax.default_backend() == "tpu":
        print("a TPU has only the portable kernel")
        return 0
    logging.basicConfig(stream=sys.stdout)  # a kernel that falls back must show among the times
    jax.config.update("jax_default_matmul_precision", "highest")  # as these kernels always have
    print(f"{'':<20}  ours, ms  portable  speed-up", flush=True)
    for case in FAMILIES[options.family](options.sites or (100_000 if on_gpu else 5000)):
        steps, fault = compare(case, "cuda" if on_gpu else "auto")
        ours, theirs = in_turns(steps, least=0.1)
        fault = fault or "SLOWER" * (on_gpu and ours > theirs)
        times = f"{ours * 1e3:10.3f}{theirs * 1e3:10.3f}{theirs / ours:10.2f}"
        print(f"{case[0]:<20}{times}  {fault}".rstrip(), flush=True)
        failed |= bool(fault)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
