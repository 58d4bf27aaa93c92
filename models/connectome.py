"""A connectome as a recurrent network, after flyvis (Lappalainen et al. 2024).

At each step a cell's voltage v moves by rate × (current + rest + drive − v). The graph's values are
signed counts of synapses. Each type of cell learns its rate and rest, and each pair of types a
strength, which stays positive. Assumed: all starts, and a dense layer that reads the last step.
"""

from typing import Any

import numpy as np
from scipy import sparse

import partition as pt
from partition.dsl.edges import square


def cell(graph: Any, types: Any = None) -> pt.Model:
    """One step. Without `types`, each cell is a type of its own."""
    graph = square("connectome: graph", graph)
    cells, (target, source) = graph.shape[0], graph.tocoo().coords
    if types is not None and len(types) != cells:
        raise ValueError(
            f"connectome: types has {len(types)} entries; give one for each of {cells} cells"
        )
    kinds, kind = np.unique(np.arange(cells) if types is None else types, return_inverse=True)
    pairs, pair = np.unique(kind[target] * len(kinds) + kind[source], return_inverse=True)

    def for_each(name: str, count: int, start: float, **options: Any) -> Any:
        return pt.Parameter(np.full((count, 1), start), name=name, **options)

    calm = 1 / abs(graph).sum(1).mean()  # so that a current starts about as large as a voltage
    strength = for_each("strength", len(pairs), 1, groups=pair, bounds=(0, None))
    rate = for_each("rate", len(kinds), 0.4, groups=kind, bounds=(0.02, 1))
    rest = for_each("rest", len(kinds), 0.1, groups=kind)
    v, drive = pt.Input((cells, 1), name="v"), pt.Input((cells, 1), name="drive")
    synapses = pt.Multiply()(strength, pt.Constant(calm * graph))
    current = pt.Propagate(graph, name="current")(pt.Activation("relu")(v), synapses)
    change = pt.Add()(current, rest, drive, pt.Rescale(-1)(v))
    return pt.Model([v, drive], {"v": pt.Add()(v, pt.Multiply()(rate, change))})


def build(graph: Any, steps: int = 20, classes: int = 6, types: Any = None) -> pt.Model:
    """From each cell's drive at each step to logits."""
    x = pt.Input((steps, graph.shape[0], 1))
    v = pt.Scan(cell(graph, types), steps=steps, name="time")(drive=x)["v"]
    return pt.Model(x, pt.Dense(classes, name="logits")(pt.Activation("relu")(v)))


def eye(column: dict[str, Any], radius: int) -> tuple[Any, np.ndarray, np.ndarray]:
    """Repeats a column, in the form of flyvis's JSON files, on a hexagonal lattice.

    It gives the graph, and each cell's type and place (u, v).
    """
    u, v = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1)
    number: dict[tuple[str, int, int], int] = {}
    for node in column["nodes"]:
        kind, strides = node["pattern"]
        a, b = strides if kind == "stride" else (radius + 1, radius + 1)  # a single cell
        for at in np.flatnonzero((abs(u + v) <= radius) & (u % a == 0) & (v % b == 0)):
            number[node["name"], int(u[at]), int(v[at])] = len(number)
    names, links = np.array([name for name, *_ in number]), []
    places = np.array([place for _, *place in number])
    for edge in column["edges"]:
        sources = np.flatnonzero(names == edge["src"])
        for step, count in edge["offsets"]:
            ends = (number.get((edge["tar"], *at), -1) for at in (places[sources] + step).tolist())
            links += [(edge["alpha"] * count, *x) for x in zip(ends, sources, strict=True)]
    counts, targets, sources = np.array([link for link in links if link[1] >= 0]).T
    where = targets.astype(int), sources.astype(int)
    return sparse.csr_array((counts, where), (len(names),) * 2), names, places


model = build(sparse.diags_array([-1.0, 2.0, 1.0], offsets=[-1, 1, 32], shape=(1024, 1024)))

training = {"epochs": 20, "batch_size": 4, "optimizer": "adam", "learning_rate": 0.01}
