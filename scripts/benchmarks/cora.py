"""Trains GCN and GAT on Cora with their papers' settings, over five seeds.

    python scripts/benchmarks/cora.py cora.npz [gat gcn]

The file has `features`, `labels`, `edges` in both directions, and the indices `train`, `validation`
and `test` of Yang et al. (2016). GAT is scored at its epoch of least validation loss. The first
seed also runs on four devices. The exit status is 1 if a target is missed.
"""

import argparse
import sys
import time
from typing import Any

import numpy as np
import optax
from partition.models import gat, gcn
from scipy import sparse, special
from timing import meets

import partition as pt

TARGETS, FIRST_STEP_SECONDS = {"gat": 82, "gcn": 81}, 8
EPOCHS, RATES, PATIENCE, L2 = {"gcn": 200, "gat": 1000}, {"gcn": 0.01, "gat": 0.005}, 100, 5e-4

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("file")
parser.add_argument("names", nargs="*", default=[*TARGETS])
options = parser.parse_args()
pt.use_cpu_devices(4)
cora = dict(np.load(options.file))
labels, (sites, features) = cora["labels"].astype(np.int32), cora["features"].shape
x = (cora["features"] / cora["features"].sum(1, keepdims=True)).astype(np.float32)[None]
graph = sparse.coo_array((np.ones(len(cora["edges"])), cora["edges"].T), (sites, sites))
share = np.bincount(cora["train"], minlength=sites) / len(cora["train"])


def trained(name: str, seed: int, devices: int, epochs: int) -> tuple[np.ndarray, float]:
    """The logits, and the seconds from building the model to the end of its first step."""
    start, times, seen = time.perf_counter(), [], []
    model = {"gcn": gcn, "gat": gat}[name].build(graph, features, labels.max() + 1)

    def loss(net: pt.Network, batch: dict[str, Any]) -> Any:
        errors = optax.softmax_cross_entropy_with_integer_labels(net(batch), labels[None])
        decayed = [n for n in model.layer_names if n.startswith(("linear_1", "hidden", "logits"))]
        return errors @ share + L2 / 2 * sum((net.weights(n)["kernel"] ** 2).sum() for n in decayed)

    def validate(run: Any) -> None:
        times.append(time.perf_counter() - start)
        if name == "gat":
            logits, held = run.network.predict(x)[0], cora["validation"]
            seen.append((-special.log_softmax(logits, 1)[held, labels[held]].mean(), logits))
            if len(seen) - np.argmin([error for error, _ in seen]) > PATIENCE:
                run.stop()

    settings: Any = {"epochs": epochs, "devices": devices, "batch_size": 1, "seed": seed}
    optimizer = optax.adam(RATES[name])
    run = pt.train(
        model, x, loss=loss, optimizer=optimizer, on_epoch=validate, verbose=False, **settings
    )
    return min(seen, key=lambda pair: pair[0])[1] if seen else run.network.predict(x)[0], times[0]


met = []
for name in options.names:
    results = [trained(name, seed, 1, EPOCHS[name]) for seed in range(5)]
    scores = [100 * (logits.argmax(1) == labels)[cora["test"]].mean() for logits, _ in results]
    print(f"{name}: {np.round(scores, 1)}; the first step ends after {results[0][1]:.1f} s")
    met += [meets(name, np.mean(scores), TARGETS[name]), results[0][1] < FIRST_STEP_SECONDS]
    one, four = results[0][0], trained(name, 0, 4, EPOCHS[name])[0]
    print(f"{name} on four devices: the logits differ by {abs(one - four).max():.1e} at most")
    met.append(meets("equal classes", (one.argmax(1) == four.argmax(1)).mean(), 0.995))
sys.exit(not all(met))
