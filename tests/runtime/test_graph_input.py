"""A batch of different graphs gives what each gives alone, as a fixed matrix."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from as_jit import assert_same
from batched_graphs import alone, classifier, data_for, every_layer, hub, looped, ring
from compiles import compilations
from flax import nnx
from jax.sharding import Mesh
from scipy import sparse

import partition as pt
from partition.dsl.listed import read_graphs
from partition.planning.cut import batches

GRAPH = pt.GraphInput(ring(30))
MATRICES = [ring(9), ring(400), hub(150)]
DATA = data_for(MATRICES)


def network(model, devices=1, **options):
    dtype = options.pop("dtype", "float32")
    return pt.Network(pt.plan(model, devices, 3, dtype=dtype), rngs=nnx.Rngs(0), **options)


def results(net, data):
    """The outputs, and the gradients of the weights and of the input on sites."""

    def loss(net, x):
        outputs = net(data | {"x": x})
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(outputs)), outputs

    (weights, x), outputs = nnx.jit(nnx.grad(loss, argnums=(0, 1), has_aux=True))(net, data["x"])
    return outputs, net.as_weights(weights), x


@cache
def expected(make):
    each = [results(network(make(m)), alone(DATA, i)) for i, m in enumerate(MATRICES)]
    outputs, weights, x = zip(*each, strict=True)
    outputs = {name: [own[name][0] for own in outputs] for name in outputs[0]}
    outputs |= {"graphs": np.stack(outputs["graphs"])} if "graphs" in outputs else {}
    return outputs, jax.tree.map(lambda *xs: sum(xs), *weights), [own[0] for own in x]


def later(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("make", "devices", "kernel"),
    [
        (every_layer, 1, "auto"),
        (every_layer, 3, "auto"),
        (looped, 2, "auto"),
        *(later(every_layer, devices, "auto") for devices in (2, 5, 6, 7)),
        later(every_layer, 4, "xla"),
        later(looped, 7, "xla"),
    ],
)
def test_outputs_and_gradients_are_those_of_fixed_matrices(make, devices, kernel):
    assert_same(results(network(make(GRAPH), devices, kernel=kernel), DATA), expected(make), 1e-4)


def test_an_example_does_not_depend_on_the_rest_of_its_batch():
    """Among the rest are a graph without sites, and one without connections."""
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("replica", "part"))
    net, wanted = network(every_layer(GRAPH), 2, mesh=mesh), expected(every_layer)[0]
    others = data_for([sparse.csr_array((0, 0)), sparse.coo_array((5, 5)), ring(700).tocsc()], 1)
    found = net.predict({name: [*others[name], *DATA[name]] for name in DATA}, batch_size=5)
    assert_same(jax.tree.map(np.asarray, {k: y[3:] for k, y in found.items()}), wanted, 1e-4)
    assert [len(y) for y in found["sites"][:3] + found["links"][:2]] == [0, 5, 700, 0, 0]
    # Every pool of no sites is 0, and so is the last layer's first bias.
    assert not found["graphs"][0].any() and np.isfinite(found["graphs"]).all()
    nothing = net.predict({name: x[:1] for name, x in others.items()})
    assert nothing["sites"][0].shape == (0, 2) and not nothing["graphs"].any()


def test_batch_statistics_are_those_of_the_real_sites():
    x = GRAPH.sites(3)
    net = network(pt.Model([GRAPH, x], pt.BatchNorm(momentum=0.0, name="norm")(x)), 3)
    rows = np.concatenate(DATA["x"]).astype(float)
    standard = (rows - rows.mean(0)) / np.sqrt(rows.var(0) + 1e-5)
    np.testing.assert_allclose(np.concatenate(net(DATA)), standard, atol=1e-5)
    np.testing.assert_allclose(net.get_weights()["norm"]["var"], rows.var(0), rtol=1e-5)


def test_dropout_draws_the_masks_of_a_fixed_matrix():
    data = data_for([ring(200)] * 3)
    fixed = network(classifier(ring(200), drop=0.5))(np.stack(data["x"]))
    assert_same(network(classifier(GRAPH, drop=0.5), 2)(data), fixed)


def test_two_graphs_meet_as_vectors_and_half_precision_is_near():
    other = pt.GraphInput(ring(12), "other")
    inputs = GRAPH.sites(3, name="a"), other.sites(3, name="b")
    a, b = (
        pt.GlobalPool()(pt.Propagate(g)(x)) for g, x in zip((GRAPH, other), inputs, strict=True)
    )
    model, second = pt.Model([GRAPH, other, *inputs], pt.Multiply()(a, b)), MATRICES[::-1]
    data = {"graph": MATRICES, "other": second, "a": DATA["x"], "b": DATA["x"][::-1]}
    means = np.stack([(m @ x).mean(0) for m, x in zip(MATRICES, DATA["x"], strict=True)])
    assert_same(network(model, 3).predict(data), means * means[::-1])
    assert_same(network(model, 3, dtype="bfloat16").predict(data), means * means[::-1], 0.03)


def test_new_graphs_seldom_need_a_new_program():
    net, sizes = network(classifier(GRAPH), 4), np.random.default_rng(0).integers(1500, 2500, 30)
    with compilations("run") as names:
        for sites in sizes:
            net.predict(data_for([ring(sites)]))
    assert 1 <= len(names) <= 4


def test_small_examples_stay_whole_and_large_ones_are_cut():
    small = read_graphs(GRAPH.edges, [ring(20 + i) for i in range(16)], "")
    assert np.isin(batches.cut_batch(small, 4).ends, small.degrees.starts).all()
    order, ends = batches.cut_batch(read_graphs(GRAPH.edges, [matrix := ring(4000)], ""), 4)
    owners = np.searchsorted(ends, np.argsort(order), "right")
    rows, columns = matrix.nonzero()
    assert np.ptp(np.diff(ends)) < 50 and (owners[rows] != owners[columns]).mean() < 0.02


def test_a_graph_without_good_slabs_is_cut_once_and_cuts_are_forgotten_in_time(monkeypatch):
    cuts, cut = [], batches.sampled_cut
    monkeypatch.setattr(batches, "sampled_cut", lambda *given: cuts.append(1) or cut(*given))
    monkeypatch.setattr("partition.planning.cut.quick._FEW_PINS", 0)
    monkeypatch.setattr(batches, "_MOST_REMEMBERED", 3000)
    first, second = (sparse.random_array((500, 500), density=0.02, rng=i).tocsr() for i in range(2))
    x = GRAPH.sites(3)
    net = network(pt.Model([GRAPH, x], pt.Propagate(GRAPH)(x)), 5)
    cuts.clear()
    for matrix, count in (first, 1), (first.copy(), 1), (second, 2), (first, 3):
        data = data_for([matrix])
        np.testing.assert_allclose(net.predict(data)[0], matrix @ data["x"][0], atol=1e-5)
        assert len(cuts) == count


def test_it_is_saved_and_loaded_on_other_devices(tmp_path):
    net = network(classifier(GRAPH), 2)
    net.save(tmp_path / "net")
    net.plan.save(tmp_path / "plan.json")
    assert pt.Plan.load(tmp_path / "plan.json") == net.plan
    assert_same(pt.load(tmp_path / "net", devices=3).predict(DATA), net.predict(DATA))
    hidden = pt.load(tmp_path / "net", outputs="linear_1").predict(DATA)
    assert [y.shape for y in hidden] == [(9, 8), (400, 8), (150, 8)]
    with pytest.raises(ValueError, match="saved for another model"):
        pt.load(tmp_path / "net", model=classifier(ring(30)))
    with pytest.raises(ValueError, match="has no fixed shapes"):
        net.export(tmp_path / "net.jax")


@pytest.mark.parametrize("make", [every_layer, looped])
def test_it_opens_with_another_typical_graph(make, tmp_path):
    net = network(make(GRAPH), 2)
    net.save(tmp_path)
    loaded = pt.load(tmp_path, devices=2, model=make(pt.GraphInput(ring(77))))
    assert_same(loaded.get_weights(), net.get_weights())


def test_a_plan_has_a_halo_only_for_large_examples(tmp_path):
    def halo(sites, batch):
        layers = pt.plan(classifier(pt.GraphInput(ring(sites))), 4, batch).summary()["layers"]
        return next(x["needed_bytes"] for x in layers if x["type"] == "propagate")

    assert halo(20, 32) == 0 and 0 < halo(2000, 1) == halo(2000, 3)
    pt.plan(every_layer(GRAPH), 4, 8).save_html(tmp_path / "plan.html")


X, E = GRAPH.sites(3), GRAPH.connections(3)
LOOP = pt.GraphInput(sparse.eye_array(30), "loop")  # with as many connections as sites


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pt.Dense(2)(X), "same sites in every example.*GlobalPool"),
        (lambda: pt.Reshape((5, 6, 3))(X), "same sites in every example"),
        (lambda: pt.Add()(X, pt.Gather(GRAPH)(X)), "pt.Gather and pt.Aggregate"),
        (lambda: pt.Conv(2, 3)(X), "same sites in every example"),
        (lambda: pt.Sparse(2, GRAPH)(X), "same sites in every example"),
        (lambda: pt.BatchNorm(per_site=True)(X), "same sites in every example"),
        (lambda: pt.Propagate(ring(30))(X), "its matrix is fixed"),
        (
            lambda: pt.Propagate(LOOP)(X),
            "on the sites of 'loop', but 'x' lies on the sites of 'graph'",
        ),
        (lambda: pt.Add()(X, pt.Constant(np.ones((30, 3)))), "lies on fixed sites"),
        (lambda: pt.Aggregate(LOOP)(pt.Constant(np.ones((30, 3)))), "connections of 'loop'"),
        (lambda: pt.Scan(pt.Model(X, {"x": pt.Linear(3)(X)}), steps=2)(), "needs a start"),
        (lambda: pt.GraphInput(np.ones((2, 3))), "give a square matrix"),
        (lambda: pt.GraphInput(np.zeros((2, 2))), "has no connections"),
    ],
)
def test_what_needs_a_fixed_graph_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        y = make()
        pt.Model([GRAPH, X], y if "connections of" not in message else pt.Add()(X, y))


def changed(name, number, value):
    return DATA | {name: [value if i == number else x for i, x in enumerate(DATA[name])]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (changed("x", 1, np.ones((7, 3))), r"'x' has shape \(7, 3\) in example 1.* 400 sites"),
        (changed("e", 2, np.ones((7, 2))), r"in example 2.* connections"),
        (changed("x", 1, np.ones((400, 2))), "in example 1.*the same features"),
        (changed("graph", 2, sparse.eye_array(3, 4)), "of example 2 has 3 rows and 4 columns"),
        (changed("graph", 0, MATRICES[0] * np.inf), "of example 0 has inf"),
        (DATA | {"x": [x[:, :2] for x in DATA["x"]]}, "takes 3 features"),
        (changed("x", 0, [[1, 2, 3]] * 8 + [[1]]), "unequal lengths in example 0"),
        (DATA | {"x": DATA["x"][:2]}, "2 arrays for 3 graphs"),
        (DATA | {"graph": MATRICES[0]}, "give a list"),
        (DATA | {"u": DATA["u"][:2]}, "equally many examples"),
    ],
)
def test_data_that_does_not_fit_names_its_example(data, message):
    with pytest.raises(ValueError, match=message):
        pt.dsl.inputs.name_inputs(every_layer(GRAPH).dataflow, data)


def test_a_matrix_is_read_as_a_fixed_one_is():
    """With unsorted, repeated and zero entries."""
    messy = sparse.csr_array(([1.0, 2, 4, 0, 5], [2, 0, 2, 1, 0], [0, 3, 4, 5]), (3, 3))
    net = network(pt.Model([GRAPH, E], pt.Aggregate(GRAPH)(pt.Multiply()(E, pt.Constant(GRAPH)))))
    (found,) = net.predict({"graph": [messy], "e": [np.eye(3)]})
    assert found.tolist() == [[2, 5, 0], [0, 0, 0], [0, 0, 5]]
