"""Graphs as data: a new mesh for each example, and a new neighbour list for each call.

    python scripts/benchmarks/changing.py [--weights nequix-mp-1.nqx] [meshes] [simulation] [tables]

The simulation is run only with Nequix's published weights. See third_party.py for its libraries.
"""

import argparse
import resource
import time
from collections import Counter
from typing import Any

import jax
import numpy as np
import optax
from partition.models import meshgraphnet
from scipy import sparse, spatial
from timing import meets

import partition as pt
from partition.tracing.function import Cut, Function

DEVICES = 4

parser = argparse.ArgumentParser(description="Measure graphs that change.")
parser.add_argument("parts", nargs="*", default=["meshes", "simulation", "tables"])
parser.add_argument("--weights", help="Nequix's, as a .nqx file")
options = parser.parse_args()
pt.use_cpu_devices(DEVICES)
random, compiled = np.random.default_rng(0), Counter[str]()


def count(event: str, duration_secs: float, **names: Any) -> None:
    compiled[names.get("fun_name", "")] += event.endswith("backend_compile_duration")


jax.monitoring.register_event_duration_secs_listener(count)


def mesh(sites: int) -> tuple[Any, np.ndarray]:
    places = random.random((sites, 2))
    starts, columns = spatial.Delaunay(places).vertex_neighbor_vertices
    return sparse.csr_array((np.ones(len(columns)), columns, starts)).sorted_indices(), places


def trained(graph: Any, places: np.ndarray, data: dict[str, Any]) -> tuple[list[float], list[int]]:
    """Each epoch's examples a second, and the most megabytes held until its end."""
    held: list[int] = []
    run = pt.train(
        meshgraphnet.build(graph, places=places, blocks=3, width=32),
        data,
        loss="squared_error",
        optimizer=optax.adam(1e-3),
        devices=DEVICES,
        batch_size=1,
        epochs=5,
        on_epoch=lambda _: held.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000),
    )
    return [line["examples_per_second"] for line in run.history], held


def meshes() -> list[bool]:
    every = [mesh(sites) for sites in random.integers(1500, 2501, 200)]
    fields = [np.sin(5 * places[:, :1]) for _, places in every]
    data = {"graph": [graph for graph, _ in every], "x": fields, "y": fields}
    data["steps"] = [meshgraphnet.steps(*each) for each in every]
    graph, places = mesh(round(np.mean([*map(len, fields)])))
    speeds, held = trained(pt.GraphInput(graph), places, data)
    programs, x = compiled["jit(step)"], np.stack([np.sin(5 * places[:, :1])] * len(every))
    fixed, _ = trained(graph, places, {"x": x, "y": x})
    print(f"200 meshes: {programs} programs, {np.round(speeds).tolist()} examples a second")
    print(f"one mesh: {np.round(fixed).tolist()} examples a second")
    print(f"peak memory after each epoch on 200 meshes: {held} MB")
    return [
        meets("4 over the programs", 4 / programs, 1),
        meets("memory after two epochs over that after five", held[1] / held[-1], 0.95),
        meets("speed over one mesh's", float(np.median(speeds[1:]) / np.median(fixed[1:])), 0.75),
    ]


def host_seconds() -> list[float]:
    """A list that gets the time of all work on cuts and tables from now on."""
    spent: list[float] = []

    def timed(method: Any) -> Any:
        def run(*arguments: Any, **more: Any) -> Any:
            start, result = time.perf_counter(), method(*arguments, **more)
            spent.append(time.perf_counter() - start)
            return result

        return run

    Function.cut, Cut.runner = timed(Function.cut), timed(Cut.runner)  # type: ignore[method-assign]
    return spent


SPENT = host_seconds()


def simulation() -> list[bool]:
    """Hot silicon, with a new list at each step. Spare connections are out of range."""
    if not options.weights:
        return []
    from ase import units
    from ase.build import bulk
    from matscipy.neighbours import neighbour_list
    from nequix.model import load_model

    model, settings = load_model(options.weights)
    atoms, step = bulk("Si", cubic=True).repeat((6, 3, 2)), 2 * units.fs
    species = np.full(len(atoms), sorted(settings["atomic_numbers"]).index(14))
    mass, room, lists = atoms.get_masses()[0], 50 * len(atoms), set()

    def energy(positions: Any, offsets: Any, senders: Any, receivers: Any) -> Any:
        displacements = positions[senders] - positions[receivers] + offsets
        return model.node_energies(displacements, species, senders, receivers).sum()

    forces, times = pt.split(jax.grad(energy), DEVICES), []
    speeds = random.normal(0, (units.kB * 2000 / mass) ** 0.5, (len(atoms), 3))
    SPENT.clear()
    compiled.clear()
    for _ in range(100):
        atoms.positions += step * speeds
        receivers, senders, shifts = neighbour_list("ijS", atoms, model.cutoff)
        spare = room - len(senders)
        ends = (np.pad(x, (0, spare), constant_values=len(atoms)) for x in (senders, receivers))
        offsets = np.pad(shifts @ atoms.cell.array, [(0, spare), (0, 0)], constant_values=9)
        start, before = time.perf_counter(), compiled["jit(split)"]
        speeds -= step * np.asarray(forces(atoms.positions, offsets, *ends)) / mass
        times.append((time.perf_counter() - start) * (compiled["jit(split)"] == before))
        lists.add(senders.tobytes())
    share, programs = sum(SPENT) / sum(times), compiled["jit(split)"]
    print(
        f"{len(atoms)} atoms, {len(lists)} different lists: {programs} programs, "
        f"{np.median(times):.2f} s a call, {share:.1%} of the time without compiling on the host"
    )
    return [meets("3 over the programs", 3 / programs, 1), meets("10% over that", 0.1 / share, 1)]


def tables() -> list[bool]:
    def energy(x: Any, senders: Any, receivers: Any) -> Any:
        sums = jax.ops.segment_sum(jax.numpy.tanh(x[senders] - x[receivers]), receivers, len(x))
        return (sums**2).sum()

    def seconds(forces: Any, places: np.ndarray, count: int) -> float:
        senders = spatial.KDTree(places).query(places, count)[1].ravel()
        SPENT.clear()
        forces(places, senders, np.arange(len(places)).repeat(count))
        return sum(SPENT)

    met = []
    for count, dimensions in (46, 3), (16, 3), (5, 2):
        forces, shape = pt.split(jax.grad(energy), DEVICES), (10**6 // count, dimensions)
        first = seconds(forces, places := random.random(shape), count)
        moved = max(seconds(forces, places + random.normal(0, 2e-4, shape), count) for _ in "abc")
        new = max(seconds(forces, random.random(shape), count) for _ in "abc")
        print(
            f"a million connections, {count} a site: at first {first:.1f} s, "
            f"new tables {moved:.2f} s, a new cut and tables {new:.1f} s"
        )
        met += [
            meets("  0.5 s over the tables", 0.5 / moved, 1),
            meets("  5 s over a cut", 5 / new, 1),
        ]
    return met


parts = {"meshes": meshes, "simulation": simulation, "tables": tables}
results = [each for name in options.parts for each in parts[name]()]
raise SystemExit(not all(results))
