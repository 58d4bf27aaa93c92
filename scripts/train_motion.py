"""Trains a connectome to tell which way an edge moves, and draws its most selective cell types.

    python scripts/train_motion.py tuning.png [--column fib25-fib19_v2.2.json]

It makes up a small column of cells, or takes a file of flyvis's. The column is repeated over an
eye. Edges are bright or dark, so no single frame shows the direction. The logits read only each
type's mean activity. The exit status is 1 if under 90% are right. It needs the extra `demo`.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import optax
from partition.models import connectome

import partition as pt

STEPS, EXAMPLES, RADIUS = 16, 480, 4
NEIGHBOURS = [[1, 0], [0, 1], [-1, 1], [-1, 0], [0, -1], [1, -1]]  # by 60 degrees
ANGLES = np.arange(6) * np.pi / 3

parser = argparse.ArgumentParser(description="Train a connectome on moving edges.")
parser.add_argument("picture", help="where to draw the tuning curves")
parser.add_argument("--column", type=Path, help="a connectome in flyvis's JSON")
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--devices", type=int, default=2)
options = parser.parse_args()
pt.use_cpu_devices(options.devices)
rng = np.random.default_rng(0)


def made_up() -> dict[str, Any]:
    """A change of light excites a detector in its own column, and later inhibits a neighbour's."""
    detectors, here = [f"detector {n}" for n in range(6)], [0, 0]
    links = [("receptor", "slow", 1, here)]
    for name, sign in {"on": 1, "off": -1}.items():
        links += [("receptor", name, 2 * sign, here), ("slow", name, -2 * sign, here)]
        links += [(name, later, 1, here) for later in ("delay", *detectors)]
    links += [("delay", name, -2, at) for name, at in zip(detectors, NEIGHBOURS, strict=True)]
    names = dict.fromkeys(name for link in links for name in link[:2])
    return {
        "nodes": [{"name": name, "pattern": ["stride", [1, 1]]} for name in names],
        "edges": [
            {"src": a, "tar": b, "alpha": np.sign(n), "offsets": [[at, abs(n)]]}
            for a, b, n, at in links
        ],
        "input_units": ["receptor"],
        "output_units": detectors,
    }


column = json.loads(options.column.read_bytes()) if options.column else made_up()
graph, types, places = connectome.eye(column, RADIUS)
places, read = places @ [[1, 0], [0.5, 0.75**0.5]], column["output_units"]


def edges(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each crosses the middle of the eye near the end."""
    y, speeds, passing = (
        np.arange(count) % 6,
        rng.uniform(0.4, 0.7, count),
        rng.uniform(9, 14, count),
    )
    along = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])[y] @ places.T
    fronts = speeds[:, None] * (np.arange(STEPS) - passing[:, None])
    light = np.tanh(2 * (fronts[:, :, None] - along[:, None])) * rng.choice([-1, 1], (count, 1, 1))
    light += rng.normal(0, 0.1, light.shape)
    return (light * np.isin(types, column["input_units"]))[..., None].astype(np.float32), y


x, members = pt.Input((STEPS, len(types), 1)), np.equal.outer(read, types)
v = pt.Scan(connectome.cell(graph, types), steps=STEPS)(drive=x)["v"]
means = pt.Propagate(members / members.sum(1, keepdims=True), name="means")
y = pt.BatchNorm(per_site=True, momentum=0.9, epsilon=1e-8)(means(pt.Activation("relu")(v)))
model = pt.Model(x, pt.Dense(6)(y)).with_site_names({"means": read})

test = edges(120)
run = pt.train(
    model,
    edges(EXAMPLES),
    test_data=test,
    optimizer=optax.adam(optax.cosine_decay_schedule(0.03, options.epochs * EXAMPLES // 24)),
    epochs=options.epochs,
    batch_size=24,
    devices=options.devices,
)
accuracy, strengths = run.summary["test_accuracy"], run.network.get_weights()["strength"]["value"]
print(f"{len(types):,} cells and {graph.nnz:,} connections: test accuracy {accuracy:.3f}")
print(f"{(strengths == 0).sum()} of {len(strengths)} strengths rest at their bound of zero")

with tempfile.TemporaryDirectory() as folder:
    run.network.save(folder)
    activity = pt.load(folder, outputs="means").predict(test[0])[..., 0]
tuning = activity.reshape(-1, 6, len(read)).mean(0)
tuning -= tuning.min(0)
selectivity = abs(np.exp(1j * ANGLES) @ tuning) / (activity.std(0) + 1e-9)
polar = {"projection": "polar"}
figure, panels = plt.subplots(1, 6, figsize=(13, 2.8), subplot_kw=polar, layout="constrained")
for panel, kind in zip(panels, sorted(np.argsort(-selectivity)[:6]), strict=False):
    panel.fill(ANGLES, tuning[:, kind], alpha=0.6)
    panel.set(title=model.site_names["means"][kind], xticks=ANGLES, yticks=[])
figure.suptitle("activity above its least, by the direction in which the edge moves")
figure.savefig(options.picture, dpi=80)
sys.exit(accuracy < 0.9)
