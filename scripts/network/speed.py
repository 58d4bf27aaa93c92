"""Trains under each strategy on Ray across hosts, with and without 50 ms of delay and 0.1% loss.

    python scripts/network/speed.py DATA [--models fashion conv] [--picture PICTURE.png]
    python scripts/network/speed.py DATA --traffic

DATA is Fashion-MNIST's folder. The first form gives each speed beside the plan's prediction, and
draws accuracy against time. The second compares accuracy and bytes for 4 replicas. The exit status
is 1 if a target is missed. See hosts.py for what the machine needs.
"""

import argparse
import json
import socket
import statistics
import sys
import time
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from hosts import Hosts, hosts_of
from matplotlib.figure import Figure
from partition.models import fashion

import partition as pt
from partition.data import open_data
from partition.hardware.measured import as_measured

MODELS = {
    "fashion": fashion.model,
    "conv": pt.sequential(
        (28, 28, 1),
        pt.Rescale(1 / 255),
        pt.Conv(32, 3, activation="relu"),
        pt.Conv(64, 3, activation="relu"),
        pt.MaxPool(4),
        pt.Dense(10),
    ),
}
NAMES = "DiLoCo", "Downpour", "Sync", "Sandblaster"
BATCH, DELAY, LOSS, PORT = 128, 0.05, 0.001, 5000
History = list[dict[str, Any]]


class Drawn:
    """Examples at random, so that an epoch, and with it the time between tests, has any length."""

    def __init__(self, arrays: dict[str, np.ndarray], count: int) -> None:
        self.arrays, self.count = arrays, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        rows = np.random.default_rng().integers(len(self.arrays["y"]), size=len(indices))
        return {name: array[rows] for name, array in self.arrays.items()}


def train(
    data: str,
    model: str,
    strategy: str,
    options: dict[str, Any],
    address: str,
    batch: int = BATCH,
    epochs: int = 1000,
    examples: int = 0,
    seconds: float = np.inf,
    tests: int = 10_000,
) -> History:
    """It ends `seconds` after the first epoch, in which the processes start and compile."""
    sources = open_data(data, "DATA")
    arrays: Any = dict(sources["train"][np.arange(len(sources["train"]))])
    if examples:
        fixed = {name: x[:examples] for name, x in arrays.items()}
        arrays = fixed if strategy == "Sandblaster" else Drawn(arrays, examples)

    def on_epoch(run: Any) -> None:
        if run.epoch > 2 and run.history[-1]["seconds"] - run.history[0]["seconds"] > seconds:
            run.stop()

    return pt.train(
        MODELS[model],
        arrays,
        test_data=dict(sources["test"][np.arange(tests)]),
        epochs=epochs,
        batch_size=batch,
        strategy=getattr(pt, strategy)(**options),
        on_epoch=on_epoch,
        backend="ray",
        address=address,
    ).history


def listen() -> None:
    with socket.create_server(("", PORT)) as server, server.accept()[0] as peer:
        stream = peer.makefile("rb")
        while size := int.from_bytes(stream.read(8), "big"):
            stream.read(size)
            peer.sendall(b"!")


def probe(address: str) -> dict[str, float]:
    """What a user would measure: the delay, and the speed of one TCP connection."""
    time.sleep(3)
    with socket.create_connection((address, PORT), 60) as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def trip(size: int) -> float:
            message, started = size.to_bytes(8, "big") + bytes(size), time.perf_counter()
            peer.sendall(message)
            peer.recv(1)
            return time.perf_counter() - started

        small, large = (statistics.median(trip(size) for _ in range(9)) for size in (1, 1 << 22))
    return {"network_latency": small / 2, "network_bandwidth": (1 << 22) / (large - small)}


def on(hosts: Hosts, number: int, function: str, wait: bool = True, **given: Any) -> Any:
    """Calls a function of this file on that host."""
    result, log = hosts.folder / f"{function}.json", hosts.folder / f"{function}.log"
    call = json.dumps([function, given, str(result)])
    process = hosts[number].start([sys.executable, __file__, "", "--call", call], log)
    if wait and process.wait(3600):
        sys.exit(log.read_text())
    return wait and json.loads(result.read_text())


def network_of(hosts: Hosts) -> pt.Hardware:
    on(hosts, 0, "listen", wait=False)
    found = on(hosts, 1, "probe", address=hosts[0].address)
    print("; ".join(f"{name} {value:.3g}" for name, value in found.items()), flush=True)
    return pt.Hardware(str(as_measured(pt.Hardware())), devices_per_host=1, **found)


def speed_of(history: History) -> float:
    first, last = history[0], history[-1]
    return (last["examples"] - first["examples"]) / (last["seconds"] - first["seconds"])


def compare(options: argparse.Namespace) -> bool:
    """Each pair of runs is made in turn, since the machine's own speed drifts."""
    replicas, runs, met = options.replicas, {}, True
    with hosts_of(replicas + 1, DELAY, LOSS) as far, hosts_of(replicas + 1) as near:
        networks = {DELAY: far, 0.0: near}
        hardware = {delay: network_of(hosts) for delay, hosts in networks.items()}
        far.start_ray()
        near.start_ray()
        for model, name, delay in product(options.models, options.strategies, networks):
            plans = {
                key: pt.plan(MODELS[model], 1, BATCH, hardware=x) for key, x in hardware.items()
            }
            # As advised for the slow network, or as many as Fashion-MNIST's epoch has.
            inner = plans[DELAY].costs.replicas(replicas).inner_steps()
            inner, size = min(inner, 60_000 // BATCH // replicas), replicas * BATCH
            predicted = plans[delay].costs.replicas(replicas).speeds(inner)[name.lower()]
            own = {"inner_steps": inner} if name == "DiLoCo" else {}
            # A round, enough portions for full pushes, or some seconds' worth of steps.
            steps = {"DiLoCo": inner, "Sandblaster": 128}.get(name, 5 * predicted // size + 1)
            given = {"data": options.data, "model": model, "strategy": name, "tests": 2000}
            given |= {"options": own | {"replicas": replicas}, "address": networks[delay].head}
            given |= {"examples": int(steps) * size, "seconds": options.seconds}
            runs[model, name, delay] = history = on(networks[delay], 0, "train", **given)
            ratio = predicted / speed_of(history)
            print(
                f"{model}, {1e3 * delay:g} ms, {name} {own or ''}: {speed_of(history):,.0f} "
                f"examples/s, predicted {predicted:,.0f} ({ratio - 1:+.0%}; target: 30%); epochs:",
                *(round(line["examples_per_second"]) for line in history[1:]),
                flush=True,
            )
            met &= abs(ratio - 1) <= 0.3
    for model, name, delay in runs:
        if delay:
            kept = speed_of(runs[model, name, delay]) / speed_of(runs[model, name, 0])
            print(f"{model}: {name} keeps {kept:.0%}" + " (target: 85%)" * (name == "DiLoCo"))
            met &= name != "DiLoCo" or kept >= 0.85
    if options.picture:
        draw(runs, options.models, options.picture)
    return met


def draw(runs: dict[Any, History], models: list[str], picture: str) -> None:
    figure = Figure(figsize=(5 * len(models), 3.8), layout="constrained")
    panels = dict(zip(models, figure.subplots(1, len(models), squeeze=False)[0], strict=True))
    for (model, name, delay), history in runs.items():
        if name != "Sandblaster":  # which saw only a part of the examples
            # The first epoch counts as long as a later one, without the start of the processes.
            first = history[0]["seconds"] - history[0]["examples"] / speed_of(history)
            points = [(x["seconds"] - first, 100 * x["test_accuracy"]) for x in history]
            style: dict[str, Any] = {"color": f"C{NAMES.index(name)}", "ls": "-" if delay else ":"}
            label = f"{name}, {'with delay and loss' if delay else 'undisturbed'}"
            panels[model].plot(*zip(*points, strict=True), marker=".", label=label, **style)
    for model, axes in panels.items():
        axes.set(title=model, xlabel="seconds", ylabel="test accuracy, %", xlim=0, ylim=(55, 93))
        axes.grid(alpha=0.3)
    axes.legend(loc="lower right", fontsize="small")
    figure.savefig(picture, dpi=100)


def traffic(options: argparse.Namespace) -> bool:
    """Bytes are counted at the hosts' interfaces, from each run's start to its end."""
    accuracy, sent = {}, {}
    with hosts_of(5) as hosts:
        hosts.start_ray()
        runs = [("DiLoCo", {"inner_steps": n}) for n in options.inner_steps]
        for name, own in [*runs, ("Downpour", {}), ("Sync", {})]:
            given = {"data": options.data, "model": "fashion", "strategy": name}
            given |= {"options": own | {"replicas": 4}, "address": hosts.head}
            key, before = own.get("inner_steps", name), sum(host.sent_bytes() for host in hosts)
            history = on(hosts, 0, "train", epochs=options.epochs, batch=options.batch, **given)
            sent[key] = sum(host.sent_bytes() for host in hosts) - before
            accuracy[key] = 100 * history[-1]["test_accuracy"]
            print(f"{name} {own or ''}: {accuracy[key]:.2f}%, {sent[key] / 1e9:.2f} GB", flush=True)
    met = True
    for steps in options.inner_steps:
        behind, share = accuracy["Sync"] - accuracy[steps], sent["Downpour"] / sent[steps]
        print(
            f"{steps} inner steps: {behind:.2f} points behind Sync (target: at most 0.5), "
            f"with 1/{share:.1f} of Downpour's bytes (target: 1/40)"
        )
        met &= behind <= 0.5 and share >= 40
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare the strategies over a slow network.")
    parser.add_argument("data")
    parser.add_argument("--models", nargs="+", default=[*MODELS], choices=MODELS)
    parser.add_argument("--strategies", nargs="+", default=NAMES, choices=NAMES)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=20, help="of each run")
    parser.add_argument("--picture")
    parser.add_argument("--traffic", action="store_true")
    parser.add_argument("--epochs", type=int, default=6, help="with --traffic")
    parser.add_argument("--inner-steps", type=int, nargs="+", default=[50, 100], help="likewise")
    parser.add_argument("--batch", type=int, default=64, help="with --traffic")
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        function, given, result = options.call
        Path(result).write_text(json.dumps(globals()[function](**given)))
        return 0
    return int(not (traffic if options.traffic else compare)(options))


if __name__ == "__main__":
    sys.exit(main())
