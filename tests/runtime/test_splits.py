"""Every split of a layer, with any owners for its work, against float64 and one device."""

import graph_reference
import jax
import numpy as np
import pytest
from cases import KERNELS, assert_close, network, output_and_gradients, pick, random_weights, tiered
from flax import nnx
from graphs import RandomGraph, random_graph, some_kinds, with_random_splits
from jax.sharding import Mesh
from moved import moved_bytes

import partition as pt
from partition.ir import links
from partition.ir.connectivity import Everything

PREFERRED = [["features", "inputs"], ["connections", "inputs"], ["batch"]]


def check_against_float64(rng, graph, plan, kernel, deep=False):
    weights, batch = random_weights(rng, graph.model), plan.batch_size
    x, dy = graph.arrays(graph.inputs, batch), graph.arrays(graph.model.output_shape, batch)
    expected = graph_reference.output_and_gradients(graph.steps, graph.shapes, weights, x, dy, True)
    found = output_and_gradients(network(plan, weights, kernel=kernel), x, dy)
    graph_reference.assert_agrees(found, expected) if deep else assert_close(found, expected)
    assert moved_bytes(plan) == plan.summary()["sent_bytes"]


@pytest.mark.parametrize("seed", tiered(range(8), range(2), range(4)))
def test_outputs_gradients_and_bytes(seed):
    rng = np.random.default_rng([4, seed])
    graph = RandomGraph(rng, [*rng.permutation(["local", "conv", "sparse"]), "dense"])
    plan = with_random_splits(rng, graph.model, seed + 2, 3, PREFERRED[seed % 3])
    check_against_float64(rng, graph, plan, KERNELS[seed % len(KERNELS)])


@pytest.mark.parametrize("seed", tiered(range(30), range(3), range(8)))
def test_any_splits_of_any_layers(seed):
    rng = np.random.default_rng([7, seed])
    graph = random_graph(rng, some_kinds(seed // 5, seed % 5, 5))
    prefer = ["batch"] * (seed % 2)
    plan = with_random_splits(rng, graph.model, 2 + seed % 7, pick(rng, 1, 5, 11), prefer)
    check_against_float64(rng, graph, plan, KERNELS[seed % len(KERNELS)], deep=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("batch", tiered([1, 7, 12], [7]))
def test_examples_divided_among_replicas_and_again_among_parts(batch, dtype):
    rng = np.random.default_rng(batch)
    layers = [pt.Conv(3, 3, use_bias=False), pt.BatchNorm(), pt.Dropout(0.4), pt.LayerNorm()]
    layers += [pt.Local(2, 3), pt.AvgPool(2), pt.Dropout(0.3), pt.Conv(2, 2)]
    model = pt.sequential((7, 5, 2), *layers)
    weights, x = random_weights(rng, model), rng.standard_normal((batch, 7, 5, 2), np.float32)
    dy = rng.standard_normal((batch, *model.output_shape), np.float32)
    plan = with_random_splits(rng, model, 3, batch, ["batch"], dtype)
    mesh = Mesh(np.reshape(jax.devices()[:6], (2, 3)), ("replica", "part"))
    alone = network(pt.plan(model, 1, batch, dtype=dtype), weights)
    found, expected = (
        output_and_gradients(net, x, dy) for net in (network(plan, weights, mesh=mesh), alone)
    )
    assert_close(found, expected, 1e-4 if dtype == "float32" else 5e-2)
    assert moved_bytes(plan) == plan.summary()["sent_bytes"]


@pytest.mark.parametrize("seed", tiered(range(3), [0], [1]))
def test_nothing_that_users_see_depends_on_the_units(seed, tmp_path):
    rng = np.random.default_rng([5, seed])
    model = RandomGraph(rng, [*rng.permutation(["local", "conv", "sparse"]), "dense"]).model
    plan = with_random_splits(rng, model, 3, 2, PREFERRED[seed])
    net = network(plan)
    assert_close(net.get_weights(), network(pt.plan(model, 1, 2)).get_weights(), 1e-6)
    net.set_weights(weights := random_weights(rng, model))
    assert_close(net.get_weights(), weights, 0)
    assert_close(nnx.jit(lambda net: {n: net.weights(n) for n in weights})(net), weights, 0)
    plan.save(tmp_path / "plan.json")
    assert pt.Plan.load(tmp_path / "plan.json") == plan


def test_a_kernel_init_sees_all_features_of_a_site():
    layer = pt.Local(8, 3, padding="VALID", kernel_init=jax.nn.initializers.orthogonal(), name="a")
    model = pt.sequential((3, 3, 2), layer)
    plan = pt.plan(model, 4, 1)
    assert plan.owners("a").ravel().tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert_close(network(plan).get_weights(), network(pt.plan(model, 1, 1)).get_weights(), 0)


@pytest.mark.parametrize("seed", tiered(range(4), [1], [0]))
def test_a_value_with_too_many_readers_is_gathered(seed, monkeypatch):
    monkeypatch.setattr(links, "_FEW_PEERS", 0)
    rng = np.random.default_rng([6, seed])
    kinds = ["local", "sparse", "add", "custom_graph", "tied", "contrast", "concat_vectors"]
    graph = RandomGraph(rng, ["local", *rng.permutation(kinds)[:4]])
    plan = graph.plan(seed + 3, 2, pinned=0.8)
    computes = plan.step.computes.values()
    selective = [op for op in computes if op.node.connectivity != Everything()]
    assert any(link.route == "gather" for op in selective for link in op.all_links)
    check_against_float64(rng, graph, plan, KERNELS[seed % len(KERNELS)])
