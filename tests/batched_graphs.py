"""Models that take a GraphInput or a fixed matrix alike, and data for them."""

import jax.numpy as jnp
import numpy as np
from scipy import sparse

import partition as pt


def ring(sites, seed=0, degree=3):
    """With near neighbours and values of its own, renumbered."""
    random = np.random.default_rng([seed, sites])
    targets = np.arange(sites).repeat(degree)
    sources, names = (
        (targets + random.integers(-4, 5, len(targets))) % sites,
        random.permutation(sites),
    )
    entries = random.uniform(0.1, 0.5, len(targets)), (names[targets], names[sources])
    return sparse.csr_array(entries, (sites, sites), dtype=np.float32)


def hub(sites):
    """Every site feeds the first and hears from it, but for the last, which has no connection."""
    matrix = sparse.lil_array((sites, sites), dtype=np.float32)
    matrix[0, :-1], matrix[:-1, 0] = 0.02, 0.5
    return matrix.tocsr()


def inputs_of(graph):
    if isinstance(graph, pt.GraphInput):
        return [graph], graph.sites(3, name="x"), graph.connections(2, name="e")
    return [], pt.Input((graph.shape[0], 3), "x"), pt.Input((graph.nnz, 2), "e")


def every_layer(graph):
    given, x, e = inputs_of(graph)
    state = pt.Input((2,), "u")
    h = pt.Linear(4, activation="tanh")(pt.Concat()(x, state))
    ends = pt.Gather(graph)(h), pt.Gather(graph, end="target")(h)
    message = pt.Linear(4, activation="relu")(pt.Concat()(*ends, e, pt.Constant(graph)))
    message = pt.LayerNorm(over="features")(pt.Add()(message, pt.Linear(4)(e)))
    weights = pt.EdgeSoftmax(graph)(pt.Linear(2, use_bias=False)(message))
    summed = [pt.Aggregate(graph, reduce=how)(message) for how in ("sum", "mean", "max")]
    moved = pt.Propagate(graph)(h), pt.Propagate(graph)(h, weights)
    h = pt.GroupNorm(2)(pt.Linear(4, activation="tanh")(pt.Concat()(*summed, *moved)))
    gate = pt.Dense(4, activation="sigmoid")(pt.GlobalPool("mean")(message))
    h = pt.Map(lambda h, gate: jnp.log(1e-3 + (h * gate) ** 2), vector="features")(h, gate)
    pools = [pt.GlobalPool(how)(pt.Rescale(0.1)(h)) for how in ("sum", "mean", "max")]
    outputs = {"graphs": pt.Dense(2)(pt.Concat()(*pools)), "sites": pt.Linear(2)(h)}
    return pt.Model([*given, x, e, state], outputs | {"links": pt.Linear(1)(message)})


def looped(graph):
    given, x, _ = inputs_of(graph)
    inside = pt.Linear(3, activation="tanh")(pt.Propagate(graph)(x))
    cell = pt.Model([*given, x], {"x": inside, "each": pt.Gather(graph)(inside)})
    ends = pt.Scan(cell, steps=3)(x=(start := inputs_of(graph)[1]))
    return pt.Model([*given, start], {"sites": ends["x"], "links": ends["each"]})


def data_for(matrices, seed=0):
    random = np.random.default_rng(seed)

    def normal(*shape):
        return random.normal(size=shape).astype(np.float32)

    return {
        "graph": matrices,
        "x": [normal(m.shape[0], 3) for m in matrices],
        "e": [normal(m.nnz, 2) for m in matrices],
        "u": normal(len(matrices), 2),
    }


def alone(data, number):
    """One example, for a model with its matrix."""
    return {name: np.asarray(x[number])[None] for name, x in data.items() if name != "graph"}


def classifier(graph, norm=False, drop=0.0):
    given, x, _ = inputs_of(graph)
    h = pt.Linear(8, activation="tanh")(pt.Propagate(graph)(pt.Linear(4)(x)))
    h = pt.BatchNorm(momentum=0.5, name="norm")(h) if norm else h
    h = pt.Dropout(drop)(h) if drop else h
    return pt.Model([*given, x], pt.Dense(2)(pt.GlobalPool("mean")(h)))


def train_on_graphs(devices, strategy, **options):
    data = data_for([ring(40 + 37 * i) for i in range(8)]) | {"y": np.arange(8) % 2}
    model = classifier(pt.GraphInput(ring(150)), norm=options.pop("norm", False))
    options = {"batch_size": 2, "epochs": 2} | options
    return pt.train(model, data, devices=devices, strategy=strategy, **options)
