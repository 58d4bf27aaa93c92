"""Trains a small MeshGraphNet to follow heat on many meshes, and draws a forecast on a new one.

    python scripts/train_diffusion.py heat.png [--graph 4elt.graph]

Each example has its own mesh of a plate with a hole. With a file that `pt.read_graph` reads, all
have that one. The net learns one step from random hot spots, and is then applied to its own output.
The exit status is 1 unless its error is below a fifth of the change. It needs the extra `demo`.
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
parser.add_argument("--graph", help="a file of a mesh's connections, in place of the plates")
parser.add_argument("--sites", type=int, default=1500, help="of a plate, in the mean")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--devices", type=int, default=2)
options = parser.parse_args()
pt.use_cpu_devices(options.devices)
rng = np.random.default_rng(0)


def plate() -> tuple[Any, np.ndarray]:
    """Its sites are denser near the hole."""
    sites, hole = int(options.sites * rng.uniform(0.75, 1.25)), rng.uniform(0.15, 0.35)
    number = np.arange(sites)
    radii, angles = hole + (1 - hole) * (number / sites) ** 0.8, 2.39996 * number
    angles += rng.normal(0, 0.01, sites) / radii
    places = radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    triangles = spatial.Delaunay(np.vstack([places, [0, 0]])).simplices
    triangles = triangles[triangles.max(1) < sites]  # those at the centre are the hole
    ends = triangles.ravel(), np.roll(triangles, 1, 1).ravel()
    return sparse.coo_array((np.ones(triangles.size), ends)), places


def from_file() -> tuple[Any, np.ndarray]:
    """A file has no places, so they come from the two smoothest waves on its graph."""
    _, sources, targets = pt.read_graph(options.graph)
    names = [*dict.fromkeys([*sources, *targets])]
    links = abs(pt.read_graph(options.graph, sources=names, targets=names)[0])
    laplacian = sparse.csgraph.laplacian(((links + links.T) > 0).astype(float))
    return links, sparse.linalg.eigsh(laplacian.tocsc(), 3, sigma=-1e-3)[1][:, 1:]


class Mesh:
    def __init__(self, links: Any, places: np.ndarray) -> None:
        self.graph, self.places = sparse.csr_array((links + links.T) > 0, dtype=np.float32), places
        self.graph.sort_indices()
        self.steps = meshgraphnet.steps(self.graph, places)
        conductance = self.graph.copy()  # heat flows sooner along a short connection
        conductance.data = 1 / (0.5 + self.steps[:, -1])
        self.laplacian = sparse.csgraph.laplacian(conductance)

    def cooled(self, field: np.ndarray, steps: int = 1) -> np.ndarray:
        for _ in range(3 * steps):
            field = field - rate * (self.laplacian @ field)
        return field

    def hot_spots(self) -> np.ndarray:
        centres = rng.choice(len(self.places), 1 + len(self.places) // 200)
        near = sparse.csgraph.dijkstra(self.graph, indices=centres) <= rng.integers(1, 4)
        return rng.uniform(0.5, 1.5, len(centres)) @ near


def inputs(meshes: list[Mesh], fields: list[np.ndarray]) -> dict[str, Any]:
    return {"graph": [m.graph for m in meshes], "steps": [m.steps for m in meshes], "x": fields}


if options.graph:
    *meshes, new = [Mesh(*from_file())] * (EXAMPLES + 1)
else:
    *meshes, new = (Mesh(*plate()) for _ in range(EXAMPLES + 1))
rate = 0.8 / max(mesh.laplacian.diagonal().max() for mesh in [*meshes, new])

# Some examples have already cooled a little, as the net's own outputs will have.
x = [mesh.cooled(mesh.hot_spots(), max(i // 6 - 2, 0)) for i, mesh in enumerate(meshes)]
changes = [mesh.cooled(field) - field for mesh, field in zip(meshes, x, strict=True)]
scale = np.concatenate(changes).std()

run = pt.train(
    meshgraphnet.build(pt.GraphInput(meshes[0].graph), places=meshes[0].places, blocks=3, width=24),
    inputs(meshes, x) | {"y": [change / scale for change in changes]},
    loss="squared_error",
    optimizer=optax.adam(optax.cosine_decay_schedule(0.005, options.epochs * EXAMPLES)),
    epochs=options.epochs,
    batch_size=1,
    devices=options.devices,
)

start = forecast = new.hot_spots()
truth, places, sites = new.cooled(start, FORECAST_STEPS), new.places, len(start)
for _ in range(FORECAST_STEPS):
    forecast = forecast + scale * run.network.predict(inputs([new], [forecast]))[0][:, 0]
error = np.linalg.norm(forecast - truth) / np.linalg.norm(start - truth)
print(f"after {FORECAST_STEPS} steps on {sites:,} sites, the error is {error:.1%} of the change")

figure, panels = plt.subplots(1, 4, figsize=(13, 3.6), layout="constrained")
heat = {"cmap": "inferno", "vmin": 0, "vmax": truth.max()}
shown = {
    "a training example": (meshes[0].places, x[0]),
    "the start, on the test mesh": (places, start),
    f"after {FORECAST_STEPS} steps": (places, truth),
    "the net's forecast": (places, forecast),
}
for panel, (title, (where, values)) in zip(panels, shown.items(), strict=True):
    panel.scatter(*where.T, c=values, s=40_000 / len(where), linewidths=0, **heat)
    panel.set(title=title, aspect="equal")
    panel.set_axis_off()
figure.savefig(options.picture, dpi=80)
sys.exit(not error < 0.2)
