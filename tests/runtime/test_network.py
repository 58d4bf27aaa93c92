"""A Network as a Flax module, under JAX's transformations and on users' meshes."""

import copy
import gc
import weakref
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from cases import assert_close, network, output_and_gradients, random_weights
from flax import nnx
from fresh import python
from jax.sharding import AbstractMesh, AxisType, Mesh

import partition as pt
from partition.ir import tables
from partition.runtime.execution.program import KEPT_PROGRAMS

LAYERS = [
    pt.Local(3, 3, activation="tanh", name="a"),
    pt.MaxPool(2, name="p"),
    pt.Local(2, 2, name="b"),
    pt.Dense(4, name="d"),
]
MODEL = pt.sequential((7, 6, 1), *LAYERS)
PLAN = pt.plan(MODEL, 2, 4)
WEIGHTS = random_weights(np.random.default_rng(0), MODEL)
X = np.random.default_rng(1).standard_normal((5, 7, 6, 1), np.float32)
Y, BACKWARD = reference.chain(LAYERS, WEIGHTS, X)


@pytest.fixture
def net():
    return network(PLAN, WEIGHTS)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_any_batch_size(net, count):
    assert_close(net(X[:count]), Y[:count])
    predicted = net.predict(X[:count], batch_size=2)
    assert isinstance(predicted, np.ndarray)
    assert_close(predicted, Y[:count])


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.astype(np.uint8),
        lambda x: x.astype(">f8"),
        lambda x: x[..., 0],
        lambda x: x.tolist(),
        lambda x: {"x": x},
        lambda x: jnp.asarray(x, jnp.bfloat16),
        lambda x: jax.device_put(x, jax.devices()[7]),
    ],
)
def test_input_is_converted_by_value(net, form):
    x = np.abs(X * 3).astype(np.int64)
    assert_close(net(form(x)), reference.chain(LAYERS, WEIGHTS, x)[0])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X[:, 1:], r"input 'x' has shape \(5, 6, 6, 1\), but the model takes \(batch, 7, 6, 1\)"),
        (X[0], "add a batch axis"),
        (np.moveaxis(X, -1, 1), "move the features last"),
        ({"y": X}, r"'x' is missing from \['y'\]"),
        (X.astype(complex), "has the type complex128; give real numbers"),
    ],
)
def test_wrong_input(net, x, message):
    with pytest.raises(ValueError, match=message):
        net(x)


@pytest.mark.parametrize("kernel", ["auto", "xla"])
def test_vmap_gives_per_example_gradients(kernel):
    structure, weights, rest = nnx.split(network(PLAN, WEIGHTS, kernel=kernel), nnx.Param, ...)
    gradient = jax.grad(lambda w, x: nnx.merge(structure, w, rest)(x[None]).sum())
    each = jax.jit(jax.vmap(gradient, (None, 0)))(weights, X)
    third = nnx.merge(structure, jax.tree.map(lambda g: g[2], each), rest)
    assert_close(
        third.get_weights(), reference.chain(LAYERS, WEIGHTS, X[2:3])[1](np.ones((1, 4)))[1]
    )


def test_vmap_over_weights(net):
    structure, weights, rest = nnx.split(net, nnx.Param, ...)
    stacked = jax.tree.map(lambda w: jnp.stack([0 * w, w]), weights)
    assert_close(
        jax.vmap(lambda w: nnx.merge(structure, w, rest)(X))(stacked), np.stack([0 * Y, Y])
    )


def test_inside_a_larger_module_with_an_nnx_optimizer(net):
    class Doubled(nnx.Module):
        def __init__(self):
            self.net, self.scale = net, nnx.Param(jnp.float32(2))

    module = Doubled()
    module.eval()
    module.train()
    optimizer = nnx.Optimizer(module, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)

    @nnx.jit
    def step(module, optimizer):
        optimizer.update(module, nnx.grad(lambda m: (m.scale * m.net(X)).sum())(module))

    step(module, optimizer)
    gradients = BACKWARD(np.full(Y.shape, 2.0))[1]
    assert_close(net.get_weights(), jax.tree.map(lambda w, g: w - 0.1 * g, WEIGHTS, gradients))
    assert_close(module.scale[...], 2 - 0.1 * Y.sum())


@pytest.mark.parametrize("entered", [False, True])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("batch", [3, 5])
def test_a_replica_axis_splits_any_batch(axis_type, entered, batch):
    mesh = jax.make_mesh((2, 3), ("part", "replica"), (axis_type,) * 2)
    y, backward = reference.chain(LAYERS, WEIGHTS, X[:batch])
    with jax.set_mesh(mesh) if entered else nullcontext():
        net = network(PLAN, WEIGHTS, mesh=mesh)
        assert_close(net(X[:batch]), y)
        structure, weights, rest = nnx.split(net, nnx.Param, ...)
        step = jax.jit(jax.grad(lambda w, r, x: nnx.merge(structure, w, r)(x).sum()))
        gradients = nnx.merge(structure, step(weights, rest, X[:batch]), rest).get_weights()
    assert_close(gradients, backward(np.ones(y.shape))[1])


def test_weights_live_only_on_their_owners():
    owners = np.arange(42).reshape(7, 6) % 3
    mesh = Mesh(jax.devices()[6:3:-1], "part")
    plan = pt.plan(pt.sequential((7, 6, 1), LAYERS[0]), 3, 1, owners={"a": owners})
    kernel = np.broadcast_to(owners[..., None, None, None, None] + 1, (7, 6, 3, 3, 1, 3))
    net = network(plan, {"a": {"kernel": kernel}}, mesh=mesh)
    leaf = max(jax.tree.leaves(nnx.state(net, nnx.Param)), key=np.size)
    held = {shard.device.id: np.unique(shard.data).tolist() for shard in leaf.addressable_shards}
    assert held == {6: [1], 5: [2], 4: [3]}
    assert leaf.size == kernel.size


def test_set_weights_takes_some_and_a_mistake_changes_nothing(net):
    net.set_weights({"d": {"bias": np.arange(4)}})
    expected = {**WEIGHTS, "d": {**WEIGHTS["d"], "bias": np.arange(4)}}
    zeros = {"a": jax.tree.map(np.zeros_like, WEIGHTS["a"])}
    for wrong, message in [
        ({"e": {}}, "'e' is unknown"),
        ({"d": {"kernal": 0}}, "did you mean 'kernel'"),
        ({"d": {"bias": np.ones(5)}}, r"bias of layer 'd' is float64 of shape \(5,\).*\(4,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            net.set_weights(zeros | wrong)
    jax.tree.map(np.testing.assert_array_equal, net.get_weights(), expected)


def test_can_be_built_under_jit():
    net = nnx.jit(lambda: pt.Network(PLAN, rngs=nnx.Rngs(0)))()
    dy = np.ones((5, 4), np.float32)
    assert_close(output_and_gradients(net, X, dy), output_and_gradients(network(PLAN), X, dy))


def abstract_step(side, mesh, kernel="auto"):
    model = pt.sequential((side, side, 8), *[pt.Local(8, 9)] * 2, pt.MaxPool(2), pt.Dense(10))
    plan = pt.plan(model, mesh.size, 4)
    net = nnx.eval_shape(lambda: pt.Network(plan, rngs=nnx.Rngs(0), mesh=mesh, kernel=kernel))
    structure, weights, rest = nnx.split(net, nnx.Param, ...)
    step = jax.jit(jax.grad(lambda w, r, x: nnx.merge(structure, w, r)(x).sum()))
    return step.trace(weights, rest, jax.ShapeDtypeStruct((4, side, side, 8), np.float32))


@pytest.mark.parametrize("kernel", ["auto", "xla"])
def test_the_program_does_not_grow_with_the_grid(kernel, monkeypatch):
    monkeypatch.setattr(tables.Recipe, "make", lambda *_: pytest.fail("a table was made"))
    mesh = Mesh(jax.devices()[:4], "part")
    small, huge = (abstract_step(side, mesh, kernel).lower().as_text() for side in (384, 1024))
    assert huge.count("\n") == small.count("\n")  # at 11 billion weights
    assert len(huge) < 1.1 * len(small)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_lowers_for_devices_that_are_not_there(platform):
    traced = abstract_step(256, AbstractMesh((64,), ("part",)))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "collective_permute" in text
    assert "@partition_" not in text


def test_too_few_devices_and_wrong_meshes():
    with pytest.raises(
        ValueError, match=r"needs 17 devices, but JAX has 16.*use_cpu_devices\(17\)"
    ):
        network(pt.plan(MODEL, 17, 1))
    with pytest.raises(ValueError, match=r"axes \{'x': 2\}, but the plan has 2 parts"):
        network(PLAN, mesh=Mesh(jax.devices()[:2], "x"))
    with pytest.raises(ValueError, match=r"make one with pt\.plan"):
        pt.Network(MODEL, rngs=nnx.Rngs(0))
    pt.use_cpu_devices(3)  # there are enough already
    with pytest.raises(ValueError, match="JAX has started with 16 already"):
        pt.use_cpu_devices(17)


def test_equal_programs_share_their_code_and_old_ones_let_go_of_it():
    def code(batch_size):
        return network(pt.plan(MODEL, 2, batch_size), WEIGHTS).program.compiled.run

    kept = network(PLAN, WEIGHTS)
    assert kept.program.compiled.run is code(PLAN.batch_size)
    used = network(pt.plan(MODEL, 2, 99), WEIGHTS)
    used(X)
    old = weakref.ref(used.plan)
    del used
    for batch_size in range(100, 100 + KEPT_PROGRAMS):
        code(batch_size)
    gc.collect()
    assert old() is None
    assert_close(copy.deepcopy(kept)(X), Y)


def test_weights_that_are_all_given_are_not_drawn_first():
    layer = pt.Local(1, 1, use_bias=False, kernel_init=lambda *_: 1 / 0, name="a")
    plan, weights = pt.plan(pt.sequential((3, 1), layer), 2, 1), np.full((3, 1, 1, 1), 2)
    assert network(plan, {"a": {"kernel": weights}})(np.ones((1, 3))).ravel().tolist() == [2] * 3


@pytest.mark.parametrize(
    ("devices", "call"),
    [("jax.config.update('jax_num_cpu_devices', 4)", "net"), ("pt.use_cpu_devices(4)", "jitted")],
)
def test_a_loop_that_never_waits_does_not_deadlock(devices, call, tmp_path):
    script = f"""
import os, jax, numpy as np, partition as pt
from flax import nnx
os.environ.pop("PJRT_NPROC", None)
{devices}
model = pt.sequential((48, 48, 4), *[pt.Local(4, 5, activation="tanh")] * 2, pt.Dense(3))
net, x = pt.Network(pt.plan(model, 4, 32), rngs=nnx.Rngs(0)), jax.numpy.ones((32, 48, 48, 4))
structure, state = nnx.split(net)
step = jax.jit(lambda state, x: nnx.merge(structure, state)(x))
jitted = lambda x: step(state, x)
results = [{call}(x) for _ in range(200)]
print(np.array_equal(results[0], results[-1]))
"""
    assert python(tmp_path, "-c", script) == "True\n"
