"""GIN on MUTAG (Xu et al. 2019): its accuracy, and an epoch's time beside PyTorch Geometric's.

    python scripts/benchmarks/mutag.py MUTAG [--epochs 350]

The folder is from the TU Dortmund collection. As in the paper, there are ten folds, and the epoch
with the best mean accuracy over the held-out folds counts.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
import optax
import torch
import torch_geometric as pyg
from scipy import sparse
from sklearn.model_selection import StratifiedKFold
from timing import meets

import partition as pt

WIDTH, BLOCKS, BATCH, DROPOUT, RATE = 32, 4, 32, 0.5, 0.01
TIMED = 100  # epochs, in each of three turns

parser = argparse.ArgumentParser(description="Cross-validate GIN on MUTAG.")
parser.add_argument("folder", type=Path)
parser.add_argument("--epochs", type=int, default=350)
options = parser.parse_args()


def table(name: str) -> np.ndarray:
    return np.loadtxt(options.folder / f"MUTAG_{name}.txt", int, delimiter=",")


bonds, kinds, labels = table("A") - 1, table("node_labels"), (table("graph_labels") > 0).astype(int)
whole = sparse.csr_array((np.ones(len(bonds), np.float32), tuple(bonds.T)))
members = np.split(np.arange(len(kinds)), 1 + np.flatnonzero(np.diff(table("graph_indicator"))))
matrices = [whole[own][:, own] for own in members]
atoms = [np.eye(7, dtype=np.float32)[kinds[own]] for own in members]


def gin() -> pt.Model:
    graph = pt.GraphInput(matrices[0])
    layers: list[Any] = [x := graph.sites(7, name="atoms")]
    for _ in range(BLOCKS):
        h = pt.Add()(layers[-1], pt.Propagate(graph)(layers[-1]))
        for _ in range(2):
            h = pt.Activation("relu")(pt.BatchNorm(momentum=0.9)(pt.Linear(WIDTH)(h)))
        layers.append(h)
    scores = [pt.Dropout(DROPOUT)(pt.Dense(2)(pt.GlobalPool("sum")(h))) for h in layers]
    return pt.Model([graph, x], pt.Add()(scores))


class Molecules:
    """It notes when each batch is read."""

    def __init__(self, chosen: np.ndarray) -> None:
        self.chosen, self.times = chosen, list[float]()

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, indices: np.ndarray) -> dict[str, Any]:
        self.times.append(time.perf_counter())
        own, lists = self.chosen[indices], {"graph": matrices, "atoms": atoms}
        return {k: [x[i] for i in own] for k, x in lists.items()} | {"y": labels[own]}


def trained(data: Molecules, held: Molecules | None, epochs: int) -> Any:
    rate = optax.exponential_decay(RATE, 50 * -(-len(data) // BATCH), 0.5, staircase=True)
    more: Any = {"test_data": held, "optimizer": optax.adam(rate), "batch_size": BATCH}
    return pt.train(gin(), data, epochs=epochs, **more)


def our_epochs(training: np.ndarray) -> float:
    """The median seconds of an epoch."""
    trained(data := Molecules(training), None, TIMED)
    return float(np.median(np.diff(data.times[:: -(-len(training) // BATCH)])))


class Peer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [7] + [WIDTH] * BLOCKS
        perceptrons = (pyg.nn.MLP([n, WIDTH, WIDTH], plain_last=False) for n in widths[:-1])
        self.blocks = torch.nn.ModuleList(map(pyg.nn.GINConv, perceptrons))
        self.heads = torch.nn.ModuleList(torch.nn.Linear(n, 2) for n in widths)

    def forward(self, x: Any, edges: Any, members: Any, count: int) -> Any:
        layers = [x]
        for block in self.blocks:
            layers.append(block(layers[-1], edges))
        pooled = (pyg.nn.global_add_pool(h, members, count) for h in layers)
        scores = (head(h) for head, h in zip(self.heads, pooled, strict=True))
        return sum(torch.nn.functional.dropout(y, DROPOUT) for y in scores)


def peer_epochs(training: np.ndarray, threads: int, compiled: bool) -> float:
    torch.set_num_threads(threads)
    graphs = [
        pyg.data.Data(torch.tensor(atoms[i]), torch.tensor(np.array(matrices[i].nonzero())).long())
        for i in training
    ]
    for graph, i in zip(graphs, training, strict=True):
        graph.y = torch.tensor([labels[i]])
    net, ends = Peer(), []
    optimizer = torch.optim.Adam(net.parameters(), RATE, fused=True)
    run = torch.compile(net, dynamic=True) if compiled else net
    loader = pyg.loader.DataLoader(graphs, BATCH, shuffle=True)
    for _ in range(TIMED):
        for batch in loader:
            optimizer.zero_grad()
            scores = run(batch.x, batch.edge_index, batch.batch, batch.num_graphs)
            torch.nn.functional.cross_entropy(scores, batch.y).backward()
            optimizer.step()
        ends.append(time.perf_counter())
    return float(np.median(np.diff(ends)))


folds = [*StratifiedKFold(10, shuffle=True, random_state=0).split(labels, labels)]
forms, first = (
    [(threads, compiled) for compiled in (False, True) for threads in (1, 2)],
    folds[0][0],
)
turns = [[our_epochs(first), *(peer_epochs(first, *form) for form in forms)] for _ in range(3)]
own, *theirs = np.median(turns, 0)
peers = dict(zip(forms, theirs, strict=True))
print(f"an epoch: {1e3 * own:.1f} ms")
for (threads, compiled), taken in peers.items():
    print(f"  PyTorch Geometric, {threads} threads{', compiled' * compiled}: {1e3 * taken:.1f} ms")
met = [meets("speed over the best of those", min(peers.values()) / own, 1)]
if options.epochs:
    runs = (trained(Molecules(a), Molecules(b), options.epochs) for a, b in folds)
    curves = [[line["test_accuracy"] for line in run.history] for run in runs]
    best = 100 * np.array(curves)[:, epoch := np.mean(curves, 0).argmax()]
    last = 100 * np.mean(curves, 0)[-1]
    print(
        f"{best.mean():.1f} ± {best.std():.1f}% at epoch {epoch + 1}, and {last:.1f}% at the last"
    )
    met.append(meets("accuracy", best.mean(), 85))
raise SystemExit(not all(met))
