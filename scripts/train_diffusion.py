"""Trains a small MeshGraphNet to follow heat on an irregular mesh, and draws a forecast.

    python scripts/train_diffusion.py heat.png [--graph 4elt.graph]

It makes a mesh of a plate with a hole, or takes any file that `pt.read_graph` reads. The net learns
one step from random hot spots, and is then applied to its own output. The exit status is 1 unless
its error is below a fifth of the change that it forecasts. It needs the extra `demo`.
"""

import argparse
import sys
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import optax
from partition.models import meshgraphnet
from scipy import sparse, spatial

import partition as pt

EXAMPLES, FORECAST_STEPS = 48, 8

parser = argparse.ArgumentParser(description="Learn diffusion on a mesh, and draw a forecast.")
parser.add_argument("picture", help="where to draw the forecast")
parser.add_argument("--graph", help="a file of a mesh's connections, in place of the plate")
parser.add_argument("--sites", type=int, default=1500, help="of the plate")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--devices", type=int, default=2)
options = parser.parse_args()
pt.use_cpu_devices(options.devices)
rng = np.random.default_rng(0)


def plate() -> tuple[Any, np.ndarray]:
    """Its sites are denser near the hole."""
    number = np.arange(options.sites)
    radii, angles = 0.25 + 0.75 * (number / options.sites) ** 0.8, 2.39996 * number
    angles += rng.normal(0, 0.01, options.sites) / radii
    places = radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    triangles = spatial.Delaunay(np.vstack([places, [0, 0]])).simplices
    triangles = triangles[triangles.max(1) < options.sites]  # those at the centre are the hole
    ends = triangles.ravel(), np.roll(triangles, 1, 1).ravel()
    return sparse.coo_array((np.ones(triangles.size), ends)), places


def from_file() -> tuple[Any, np.ndarray]:
    """A file has no places, so they come from the two smoothest waves on its graph."""
    _, sources, targets = pt.read_graph(options.graph)
    names = [*dict.fromkeys([*sources, *targets])]
    links = abs(pt.read_graph(options.graph, sources=names, targets=names)[0])
    laplacian = sparse.csgraph.laplacian(((links + links.T) > 0).astype(float))
    return links, sparse.linalg.eigsh(laplacian.tocsc(), 3, sigma=-1e-3)[1][:, 1:]


links, places = from_file() if options.graph else plate()
graph, sites = sparse.csr_array((links + links.T) > 0, dtype=np.float32), len(places)

# Heat flows sooner along a short connection. One step of the net is three of this matrix.
conductance = graph.copy()
lengths = np.linalg.norm(places[graph.indices] - places[graph.tocoo().row], axis=1)
conductance.data = 1 / (0.5 + lengths / lengths.mean())
laplacian = sparse.csgraph.laplacian(conductance)
flow = sparse.eye_array(sites) - 0.8 * laplacian / laplacian.diagonal().max()
step = sparse.linalg.matrix_power(flow, 3)


def hot_spots(count: int) -> np.ndarray:
    fields = np.empty((count, sites))
    for field in fields:
        distances = sparse.csgraph.dijkstra(graph, indices=rng.choice(sites, 1 + sites // 200))
        field[:] = rng.uniform(0.5, 1.5, len(distances)) @ (distances <= rng.integers(1, 4))
    return fields


# Some examples have already cooled a little, as the net's own outputs will have.
x = hot_spots(EXAMPLES)
for first in range(EXAMPLES // 3, EXAMPLES, 6):
    x[first:] = x[first:] @ step.T
change = x @ step.T - x
scale = change.std()

run = pt.train(
    meshgraphnet.build(graph, places=places, blocks=3, width=24),
    (x[..., None], change[..., None] / scale),
    loss="squared_error",
    optimizer=optax.adam(optax.cosine_decay_schedule(0.005, options.epochs * EXAMPLES)),
    epochs=options.epochs,
    batch_size=1,
    devices=options.devices,
)

start = truth = forecast = hot_spots(1)
for _ in range(FORECAST_STEPS):
    truth = truth @ step.T
    forecast = forecast + scale * run.network.predict(forecast[..., None])[..., 0]
error = np.linalg.norm(forecast - truth) / np.linalg.norm(start - truth)
print(f"after {FORECAST_STEPS} steps on {sites:,} sites, the error is {error:.1%} of the change")

owners = run.network.plan.owners("decoder_3")[:, 0]
figure, panels = plt.subplots(1, 4, figsize=(13, 3.6), layout="constrained")
heat = {"cmap": "inferno", "vmin": 0, "vmax": truth.max()}
shown = {
    "each site's device": (owners, {"cmap": "Set2", "vmin": 0, "vmax": max(owners.max(), 7)}),
    "the start": (start, heat),
    f"after {FORECAST_STEPS} steps": (truth, heat),
    "the net's forecast": (forecast, heat),
}
for panel, (title, (values, colours)) in zip(panels, shown.items(), strict=True):
    panel.scatter(*places.T, c=values, s=40_000 / sites, linewidths=0, **colours)
    panel.set(title=title, aspect="equal")
    panel.set_axis_off()
figure.savefig(options.picture, dpi=80)
sys.exit(not error < 0.2)
