"""Work on connections in blocks gives what it gives whole, in less memory."""

import jax
import numpy as np
import optax
import pytest
from as_jit import assert_same
from batched_graphs import data_for, every_layer, hub, ring
from cases import KERNELS, assert_close, network, output_and_gradients, pick, random_weights, tiered
from derivatives import check
from flax import nnx
from graph_nets import RandomGraphNet, check_against_float64
from graphs import with_random_splits
from moved import moved_bytes
from partition.models import meshgraphnet

import partition as pt
from partition.hardware.chips import CHIPS
from partition.runtime.execution import program
from partition.verification.compiled import compile_step, memory_bytes


@pytest.fixture
def blocks_of(monkeypatch):
    def choose(size):
        monkeypatch.setitem(CHIPS, "cpu", CHIPS["cpu"]._replace(chain_bytes=size))
        monkeypatch.setattr("partition.ir.chains._LEAST_BLOCKS", 1)
        program._compiled.cache_clear()  # since plans that differ only by this are equal

    yield choose
    program._compiled.cache_clear()


@pytest.mark.parametrize("seed", tiered(range(20), range(2), range(7)))
def test_any_splits_against_float64(seed, blocks_of):
    rng = np.random.default_rng([30, seed])
    blocks_of(pick(rng, 20, 70, 150))
    graph = RandomGraphNet(rng, ["linear", "chain", pick(rng, "messages", "chain", "synapses")])
    if seed % 2:
        plans = (
            with_random_splits(rng, graph.model, 2 + seed % 6, 3, ["connections"]) for _ in range(9)
        )
        plan = next(x for x in plans if x.step.chains)
    else:
        plan = graph.plan(1 + seed % 7, pick(rng, 1, 2, 5), pinned=0)
    assert plan.step.chains
    check_against_float64(graph, plan, KERNELS[seed % len(KERNELS)])
    assert moved_bytes(plan) == plan.summary()["sent_bytes"]


@pytest.mark.parametrize("devices", tiered([1, 3], []))
def test_higher_derivatives(devices, blocks_of):
    blocks_of(200)
    graph = RandomGraphNet(np.random.default_rng(devices), ["linear", "chain"])
    plan = graph.plan(devices, 3, pinned=0)
    assert plan.step.chains
    check(graph, plan, "auto", training=False)


def test_a_chain_without_weights(blocks_of):
    graph, rng = ring(90), np.random.default_rng(0)
    layers = pt.Linear(4), pt.Gather(graph), pt.Activation("gelu"), pt.Aggregate(graph)
    model, (x, dy) = pt.sequential((90, 4), *layers), rng.standard_normal((2, 1, 90, 4), np.float32)
    expected = output_and_gradients(network(pt.plan(model, 1, 1)), x, dy)
    blocks_of(300)
    plan = pt.plan(model, 2, 1)
    assert plan.step.chains
    assert_close(output_and_gradients(network(plan), x, dy), expected)


def looped():
    graph = ring(60)
    x, e = pt.Input((60, 4), "x"), pt.Input((graph.nnz, 4), "e")
    cell = pt.Model([x, e], dict(zip("xe", meshgraphnet.block(graph, x, e, 4, "a"), strict=True)))
    return pt.Model(x, pt.Scan(cell, steps=3)(x=x)["x"])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["loop", "bfloat16", "recomputed"])
def test_beside_other_ways_to_spare_memory(case, blocks_of):
    model = looped() if case == "loop" else meshgraphnet.build(ring(900), blocks=4, width=4)
    options, rng = {"dtype": "bfloat16"} if case == "bfloat16" else {}, np.random.default_rng(0)
    x, dy = (
        rng.standard_normal((2, *shape), np.float32)
        for shape in (model.dataflow.inputs[0].shape, model.output_shape)
    )
    weights, whole = random_weights(rng, model), pt.plan(model, 3, 2, **options)
    expected = output_and_gradients(network(whole, weights), x, dy)
    blocks_of(500)
    plan = pt.plan(model, 3, 2, **options)
    if case == "recomputed":
        memory = 0.9 * plan.summary()["memory_bytes"][0]
        plan = pt.plan(model, 3, 2, hardware=pt.Hardware(memory=memory))
        assert plan.step.segments
    assert plan.step.chains and not whole.step.chains
    found = output_and_gradients(network(plan, weights), x, dy)
    assert_close(found, expected, 0.05 if case == "bfloat16" else 1e-4)
    assert plan.summary()["sent_bytes"] == whole.summary()["sent_bytes"]


@pytest.mark.parametrize("devices", tiered([1, 3], []))
def test_a_batch_of_different_graphs(devices, blocks_of):
    def results():
        plan = pt.plan(every_layer(pt.GraphInput(ring(30))), devices, 3)

        def loss(net):
            return sum(jax.numpy.sin(y).sum() for y in jax.tree.leaves(net(data)))

        net = network(plan)
        return bool(plan.step.chains), net.as_weights(nnx.jit(nnx.grad(loss))(net))

    data = data_for([ring(9), ring(400), hub(150)])
    whole, expected = results()
    blocks_of(900)
    chained, found = results()
    assert chained and not whole
    assert_same(found, expected, 1e-4)


@pytest.mark.slow
def test_training_and_export(blocks_of, tmp_path):
    model = meshgraphnet.build(ring(200), blocks=2, width=4)
    x = np.random.default_rng(0).standard_normal((4, 200, 1), np.float32)

    def trained():
        options = {"loss": "squared_error", "optimizer": optax.sgd(0.01), "verbose": False}
        return pt.train(
            pt.plan(model, 2, 1), (x, x), strategy=pt.Sync(2), epochs=2, **options
        ).network

    whole = trained()
    blocks_of(1000)
    net = trained()
    assert net.plan.step.chains
    assert_close(net.get_weights(), whole.get_weights())
    assert "while" in jax.jit(lambda x: net(x)).lower(x).as_text()
    net.export(tmp_path / "net.jax")
    exported = jax.export.deserialize(bytearray((tmp_path / "net.jax").read_bytes()))
    assert_close(exported.call(x), whole.predict(x))


@pytest.mark.slow
@pytest.mark.optimised
def test_memory_shrinks_as_predicted(blocks_of):
    model, used = meshgraphnet.build(ring(4000, degree=9), blocks=2, width=32), []
    for size in (1 << 30, 1 << 16):
        blocks_of(size)
        plan = pt.plan(model, 1, 1)
        used.append(memory_bytes(compile_step(plan)))
    assert used[1] < 0.6 * used[0]
    assert plan.summary()["memory_bytes"][0] == pytest.approx(used[1], rel=0.25)
    blocks = {x["name"]: x["block"] for x in plan.summary()["layers"]}
    assert (blocks["block_1_edge_2"], blocks["block_1_site_2"]) == (512, None)
