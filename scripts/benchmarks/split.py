"""`pt.split` on other people's models, beside `jax.jit` and XLA's own sharding.

    python scripts/benchmarks/split.py [--weights FILE.nqx] [memory speed planning blocks large]

Nequix is measured only with its published weights. See third_party.py for the libraries.
"""

import argparse
import resource
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import third_party
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from timing import in_turns, meets

import partition as pt
from partition.verification.compiled import memory_bytes, sent_bytes

DEVICES = 8
NETWORKS = {
    "unet": (128,),
    "local_net": (),
    "volume_net": (),
    "wave": (),
    "graph_network": (),
    "attention_network": (),
}

parser = argparse.ArgumentParser(description="Measure pt.split.")
parser.add_argument("parts", nargs="*", default=["memory", "speed", "planning", "blocks"])
parser.add_argument("--weights", help="Nequix's, as a .nqx file")
options = parser.parse_args()
pt.use_cpu_devices(DEVICES if "memory" in options.parts else 1)


def training(name: str, *sizes: int) -> tuple[Any, ...]:
    apply, params, *inputs = getattr(third_party, name)(*sizes)
    step, state = third_party.adam_step(apply, params)
    return step, params, state, *inputs


def counted(name: str, devices: int, function: Any, *arguments: Any) -> tuple[int, int, bool]:
    """The compiler's memory and bytes, and whether the plan splits everything and predicts both."""
    split = pt.split(function, devices)
    compiled, planned = split.lower(*arguments).compile(), split.plan(*arguments).summary()
    memory, sent = memory_bytes(compiled), sent_bytes(compiled, devices)
    errors = planned["memory_bytes"][0] / memory - 1, (planned["sent_bytes"] + 1) / (sent + 1) - 1
    print(
        f"{name} on {devices}: {memory / 1e6:,.1f} MB each (predicted {errors[0]:+.0%}), "
        f"{sent / 1e6:,.1f} MB sent ({errors[1]:+.0%}), {len(planned['whole'])} whole",
        flush=True,
    )
    return memory, sent, not planned["whole"] and max(map(abs, errors)) <= 0.25


def sent_by_xla(apply: Callable[..., Any], model: Any, graph: Any) -> int:
    """With atoms and connections sharded, and the connections sorted by their target."""
    mesh, lengths = Mesh(jax.devices(), ("x",)), (len(graph.senders), len(graph.nodes["species"]))

    def sharding(x: np.ndarray) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec("x") if len(x) in lengths else PartitionSpec())

    shardings = NamedSharding(mesh, PartitionSpec()), jax.tree.map(sharding, graph)
    return sent_bytes(jax.jit(apply, in_shardings=shardings).lower(model, graph).compile(), DEVICES)


def memory() -> list[bool]:
    unet = training("unet", 512)
    (one, _, _), (eight, _, good) = (counted("U-Net", n, *unet) for n in (1, DEVICES))
    met = [good, meets("U-Net: memory of one device over that of eight", one / eight, 6)]
    for name in [*NETWORKS][1:]:
        counted(name, DEVICES, *training(name))
    if options.weights:
        nequix = third_party.nequix(8, options.weights)
        (_, ours, good), theirs = counted("Nequix", DEVICES, *nequix), sent_by_xla(*nequix)
        print(f"Nequix under XLA's own sharding: {theirs / 1e6:,.0f} MB sent")
        met += [good, meets("Nequix: XLA's bytes over ours", theirs / ours, 10)]
    return met


def speed() -> list[bool]:
    cases = {name: partial(training, name, *sizes) for name, sizes in NETWORKS.items()}
    cases |= {"nequix": partial(third_party.nequix, 2, options.weights)} if options.weights else {}
    met = []
    for name, make in cases.items():
        function, *arguments = make()
        arguments, steps, firsts = jax.device_put(arguments), [], []
        for wrap in jax.jit, partial(pt.split, devices=1):
            jax.clear_caches()
            start, wrapped = time.perf_counter(), wrap(partial(function))
            steps.append(lambda f=wrapped, xs=arguments: jax.block_until_ready(f(*xs)))
            steps[-1]()
            firsts.append(time.perf_counter() - start)
        theirs, ours = in_turns(steps)
        print(f"{name}: {1e3 * ours:,.1f} ms, after a first call of {firsts[1]:.1f} s")
        met += [meets("  speed over jax.jit's", theirs / ours, 1 / 1.1)]
        met += [meets("  the same for the first call", firsts[0] / firsts[1], 0.5)]
    return met


def planning() -> list[bool]:
    if not options.weights:
        return []
    apply, *arguments = third_party.nequix((25, 25, 20), options.weights)
    start = time.perf_counter()
    print(pt.split(apply, 64, hardware="h100").plan(*arguments))
    taken = time.perf_counter() - start
    print(f"100,000 atoms were planned for 64 H100s in {taken:.0f} s")
    return [meets("a minute over that", 60 / taken, 1)]


def blocks() -> list[bool]:
    """Nequix on one device, beside `jax.jit`."""
    if not options.weights:
        return []
    apply, model, graph = third_party.nequix(4, options.weights)
    both = [wrap(apply) for wrap in (jax.jit, partial(pt.split, devices=1))]
    firsts, forces = [], []
    for each in both:
        start = time.perf_counter()
        forces.append(np.asarray(each(model, graph)[1]))
        firsts.append(time.perf_counter() - start)
    np.testing.assert_allclose(forces[1], forces[0], atol=1e-4 * np.abs(forces[0]).max())
    theirs, ours = in_turns([lambda f=f: jax.block_until_ready(f(model, graph)) for f in both])
    print(f"512 atoms: {ours:.1f} s, and {theirs:.1f} s under jax.jit")
    print(f"the first calls: {firsts[1]:.0f} s, and {firsts[0]:.0f} s under jax.jit")

    def on_forces(model: Any, graph: Any) -> Any:
        return (apply(model, graph)[1] ** 2).mean()

    step, state = third_party.adam_step(on_forces, model)
    large = third_party.nequix(8, options.weights)[2]

    def temporary(name: str, function: Any, *arguments: Any) -> list[float]:
        lowered = (
            wrap(function).lower(*arguments) for wrap in (jax.jit, partial(pt.split, devices=1))
        )
        counts: list[Any] = [x.compile().memory_analysis() for x in lowered]
        sizes = [x.temp_size_in_bytes / 4096e6 for x in counts]
        print(f"{name} of 4,096 atoms: {sizes[1]:.3f} MB an atom, and {sizes[0]:.1f} under jax.jit")
        return sizes

    _, own = temporary("the forces", apply, model, large)
    plain, trained = temporary("an Adam step on the forces", step, model, state, large)
    return [
        meets("speed over jax.jit's", theirs / ours, 1.3),
        meets("0.25 MB over that of the forces", 0.25 / own, 1),
        meets("jax.jit's memory over ours in training", plain / trained, 10),
    ]


def large() -> list[bool]:
    """50,000 atoms on one device, for which `jax.jit` would need 350 GB."""
    if not options.weights:
        return []
    apply, model, graph = third_party.nequix((25, 25, 10), options.weights)
    start = time.perf_counter()
    forces = np.asarray(pt.split(apply, devices=1)(model, graph)[1], float)
    taken, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{len(forces):,} atoms: {taken:.0f} s with compiling, and {peak / 1e6:.1f} GB at most")
    return [np.abs(forces.sum(0)).max() < 1e-5 * np.abs(forces).sum()]  # no net force


parts = {"large": large, "memory": memory, "speed": speed, "planning": planning, "blocks": blocks}
met = [each for name in options.parts for each in parts[name]()]
raise SystemExit(not all(met))
