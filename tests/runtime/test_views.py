"""Weights as users see them, for every kind of layer: drawn, viewed, saved and partly loaded."""

import jax
import numpy as np
import pytest
from cases import assert_close, network, random_weights, tiered
from flax import nnx
from graphs import random_graph, random_mask, some_kinds
from jax.sharding import AbstractMesh

import partition as pt


@pytest.mark.parametrize("share", tiered(range(4), [0, 1]))
def test_nothing_that_users_see_depends_on_the_plan(share, tmp_path):
    rng = np.random.default_rng(share)
    graph = random_graph(rng, some_kinds(0, share, 4))
    own = graph.model if any(isinstance(s.layer, pt.Custom) for s in graph.steps) else None
    plan = graph.plan(3, 2)
    net, x = network(plan), graph.arrays(graph.inputs, 2)
    assert_close(net.get_weights(), network(pt.plan(graph.model, 1, 2)).get_weights(), 1e-6)

    weights = random_weights(rng, graph.model)
    net.set_weights(weights)
    assert_close(nnx.jit(lambda net: {n: net.weights(n) for n in weights})(net), weights, 0)
    net.save(tmp_path)
    loaded = pt.load(tmp_path, 2, model=own)
    assert_close(loaded.get_weights(), weights, 0)
    assert_close(loaded.predict(x), net.predict(x))
    plan.save(tmp_path / "plan.json")
    assert pt.Plan.load(tmp_path / "plan.json", own) == plan


@pytest.mark.parametrize("share", range(2))
def test_every_layer_lowers_for_accelerators_without_being_allocated(share):
    graph = random_graph(np.random.default_rng(share), some_kinds(1, share, 2))
    mesh, plan = AbstractMesh((2, 4), ("replica", "part")), graph.plan(4, 2)
    net = nnx.eval_shape(lambda: pt.Network(plan, rngs=nnx.Rngs(0), mesh=mesh))
    structure, weights, rest = nnx.split(net, nnx.Param, ...)

    def loss(weights, rest, x):
        outputs = nnx.merge(structure, weights, rest, copy=True)(x)
        return sum(y.sum() for y in outputs.values())

    export = jax.export.export(jax.jit(jax.grad(loss)), platforms=["tpu", "cuda"])
    text = export(weights, rest, graph.arrays(graph.inputs, 4)).mlir_module()
    assert "collective_permute" in text and "@partition_" not in text


@pytest.mark.parametrize("devices", [1, 3])
def test_a_penalty_on_the_view_has_its_gradient(devices):
    rng = np.random.default_rng(0)
    sparse = pt.Sparse(2, random_mask(rng, 5, 7))
    model = pt.sequential((7, 2), pt.Conv(2, 3), pt.Local(3, 2), sparse, pt.Dense(4), pt.Dense(9))
    weights = random_weights(rng, model)
    net = network(pt.plan(model, devices, 2), weights)

    def penalty(net):
        return sum((w**3).sum() for name in weights for w in net.weights(name).values())

    nnx.update(net, nnx.jit(nnx.grad(penalty))(net))
    assert_close(net.get_weights(), jax.tree.map(lambda w: 3 * w**2, weights))
    with pytest.raises(ValueError, match=r"'conv' is unknown .did you mean 'conv_0'"):
        net.weights("conv")


@pytest.mark.parametrize(
    "layer",
    [
        pt.Conv(32, 3, padding="VALID"),
        pt.LocalTranspose(8, 4, strides=2, padding="CIRCULAR"),
        pt.Sparse(
            8, np.random.default_rng(0).random((90, 144)) < np.linspace(0.05, 1, 90)[:, None]
        ),
        pt.Custom(8, 3, lambda w, x, mask: x.ravel() @ w["w"], weights={"w": (36, 8)}),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_fresh_layer_keeps_its_inputs_scale(layer):
    x = np.random.default_rng(0).standard_normal((16, 12, 12, 4))
    assert network(pt.plan(pt.sequential(x.shape[1:], layer), 2, 16))(x).std() == pytest.approx(
        1, 0.1
    )


def test_loading_some_layers_as_outputs(tmp_path):
    a, b = pt.Input((6, 2), name="a"), pt.Input(3, name="b")
    first = pt.Local(2, 3, name="first")(a)
    joined = pt.Concat(name="joined")(pt.Flatten()(first), b)
    net = network(pt.plan(pt.Model([a, b], pt.Dense(2)(joined)), 1, 2))
    net.save(tmp_path)
    x = {"a": np.ones((2, 6, 2)), "b": np.arange(6).reshape(2, 3)}
    weights = net.get_weights()

    both = pt.load(tmp_path, 2, outputs=["joined", "first"]).predict(x)
    assert_close(both["joined"], np.hstack([both["first"].reshape(2, -1), x["b"]]))
    assert_close(both["joined"] @ weights["dense_0"]["kernel"], net(x))
    one = pt.load(tmp_path, outputs="first")
    assert list(one.get_weights()) == ["first"]
    assert_close([one.predict(x), one.predict(x["a"])], [both["first"]] * 2)
    for wrong in ("frist", [], 3):
        with pytest.raises(ValueError, match=r"outputs: .* is unknown.*'first'"):
            pt.load(tmp_path, outputs=wrong)
