"""Times networks on graphs, forward and backward on one CPU device, beside PyTorch.

    python scripts/benchmarks/on_graphs.py [gcn gat block fly] [--fly fib25-fib19_v2.2.json]

The meshes are triangulations of random points, numbered by bands. The fly needs flyvis's file of
its connectome. Each peer is timed in several forms, and the fastest counts. The results are checked
against each other. The exit status is 1 if a speed-up is below its target.
"""

import argparse
import json
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import graph_peers
import jax
import numpy as np
from flax import nnx
from meshes import mesh
from partition.models import connectome, gat, gcn, meshgraphnet
from timing import in_turns, meets, seconds, tune_allocator

import partition as pt

TARGETS = {"gcn": 1, "gat": 1, "block": 1.5, "fly": 5}
rng = np.random.default_rng(0)


def prepared(model: pt.Model, batch: int = 1) -> tuple[pt.Network, Any, Any]:
    def normal(shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal((batch, *shape), np.float32)

    net, shape = pt.Network(pt.plan(model, 1, batch), rngs=nnx.Rngs(0)), model.output_shape
    dy = {k: normal(x) for k, x in shape.items()} if isinstance(shape, dict) else normal(shape)
    return net, {x.name: normal(x.shape) for x in model.dataflow.inputs}, dy


def our_step(net: pt.Network, x: Any, dy: Any, inputs_too: bool = False) -> Any:
    """It has the `bytes` of its temporary values and its results."""
    structure, weights, tables = nnx.split(net, nnx.Param, ...)  # type: ignore[misc]

    @jax.jit
    def step(weights: Any, tables: Any, x: Any, dy: Any) -> Any:
        y, backward = jax.vjp(lambda w, x: nnx.merge(structure, w, tables)(x), weights, x)
        return y, *backward(dy)[: 1 + inputs_too]

    arguments = jax.device_put((weights, tables, x, dy))
    compiled = step.lower(*arguments).compile()
    counts: Any = compiled.memory_analysis()
    run: Any = partial(lambda: jax.block_until_ready(compiled(*arguments)))
    run.bytes = counts.temp_size_in_bytes + counts.output_size_in_bytes
    return run


def on_gcn(_: Any) -> Any:
    graph = mesh(100_000)
    net, x, dy = prepared(gcn.build(graph, 64, 64, hidden=(64, 64), dropout=0))
    forms = graph_peers.gcn(gcn.normalised(graph), net.get_weights(), x["x"], dy)
    return net, our_step(net, x, dy), forms


def on_gat(_: Any) -> Any:
    graph = mesh(100_000)
    net, x, dy = prepared(gat.build(graph, 64, 8, dropout=0))
    weights = net.get_weights()
    for end in ("source", "target"):
        weights[f"hidden_{end}"]["kernel"] *= np.eye(8, dtype=np.float32).repeat(8, 0)
    net.set_weights(weights)
    return net, our_step(net, x, dy), graph_peers.gat(graph, weights, x["x"], dy)


def on_block(_: Any) -> Any:
    graph = mesh(20_000)
    inputs = [pt.Input((20_000, 128), "x"), pt.Input((graph.nnz, 128), "e")]
    results = meshgraphnet.block(graph, *inputs, 128, "block")
    net, x, dy = prepared(pt.Model(inputs, dict(zip("xe", results, strict=True))))
    return net, our_step(net, x, dy, True), graph_peers.block(graph, net.get_weights(), x, dy)


def on_fly(options: Any) -> Any:
    """With a strength for each pair of types, and one fixed rate."""
    graph, types, _ = connectome.eye(json.loads(options.fly.read_bytes()), 15)
    graph /= abs(graph).sum(1).mean()
    target, source = np.unique(types, return_inverse=True)[1][np.array(graph.nonzero())]
    pairs, pair = np.unique(target * len(types) + source, return_inverse=True)
    print(f"the fly has {len(types):,} cells, {graph.nnz:,} connections and {len(pairs)} pairs")
    v, drive = (pt.Input((len(types), 1), name) for name in ("v", "drive"))
    strength = pt.Parameter(np.ones((len(pairs), 1)), groups=pair, name="strength")
    synapses = pt.Multiply()(strength, pt.Constant(graph))
    current = pt.Propagate(graph)(pt.Activation("relu")(v), synapses)
    after = pt.Map(lambda v, i, u: v + 0.4 * (i + u - v))(v, current, drive)
    scan = pt.Scan(pt.Model([v, drive], {"v": after}), steps=40, return_sequences=True)
    x = pt.Input((40, len(types), 1))
    net, given, dy = prepared(pt.Model(x, scan(drive=x)["v"]), 4)
    forms = graph_peers.fly(graph, pair, net.get_weights(), given["x"], dy)
    return net, our_step(net, given, dy), forms


def check(name: str, ours: Any, theirs: Any) -> None:
    """A ReLU that rounding tips the other way changes single values, so norms are compared."""
    if isinstance(theirs, dict):
        for key in theirs:
            check(f"{name}, {key}", ours[key], theirs[key])
        return
    error = np.linalg.norm(np.asarray(ours) - theirs.numpy()) / np.linalg.norm(ours)
    assert ours.shape == theirs.shape and error < 3e-3, f"{name} is off by {error}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=", ".join(TARGETS))
    parser.add_argument("--fly", type=Path)
    options = parser.parse_args()
    possible = [name for name in TARGETS if options.fly or name != "fly"]
    if unknown := set(options.names) - set(possible):
        parser.error(f"cannot time {sorted(unknown)}; choose from {possible}, or give --fly")
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    met = []
    for name in options.names or possible:
        net, step, forms = globals()[f"on_{name}"](options)
        y, gradients, *_ = step()
        for form, peer in forms.items():
            check(form, {0: y, 1: net.as_weights(gradients)}, dict(enumerate(peer())))
        first = {form: seconds(peer) for form, peer in forms.items()}
        ours, theirs = in_turns([step, forms[best := min(first, key=first.__getitem__)]])
        print("; ".join(f"{form} {taken * 1e3:.0f} ms" for form, taken in first.items()))
        label = f"{name}, {ours * 1e3:.1f} ms against {theirs * 1e3:.1f}"
        met.append(meets(label, theirs / ours, TARGETS[name]))
        if name == "block":
            peaks = {form: graph_peers.peak_bytes(peer) for form, peer in forms.items()}
            print("; ".join(f"{form} {peak / 1e6:.0f} MB" for form, peak in peaks.items()))
            ours, theirs = step.bytes, peaks[best]
            met.append(meets(f"{ours / 1e6:.0f} MB against {theirs / 1e6:.0f}", theirs / ours, 2))
    sys.exit(not all(met))


if __name__ == "__main__":
    tune_allocator()
    main()
