"""Any owners give the one-device result."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from cases import (
    KERNELS,
    assert_close,
    network,
    output_and_gradients,
    pick,
    random_chain,
    random_plan,
    random_weights,
    tiered,
)
from flax import nnx

import partition as pt


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("case", tiered(range(16), range(8), []))
def test_random_models_and_owners(case, kernel):
    rng = np.random.default_rng([case, *kernel.encode()])
    shape, layers = random_chain(rng)
    batch = pick(rng, 1, 2, 5, 8, 19, 33)
    plan = random_plan(rng, shape, layers, devices=case % 8 + 1, batch=batch)
    weights = random_weights(rng, plan.model)
    x = rng.standard_normal((batch, *shape), np.float32)
    y, backward = reference.chain(layers, weights, x)
    dy = rng.standard_normal(y.shape, np.float32)
    net = network(plan, weights, kernel=kernel)
    assert_close(output_and_gradients(net, x, dy), (y, *backward(dy)))


@pytest.mark.parametrize("kernel", ["auto", "xla"])
@pytest.mark.parametrize(("devices", "dtype"), [(1, np.float32), (3, np.float32), (2, np.uint8)])
def test_a_long_input_that_is_read_where_it_lies(devices, dtype, kernel):
    rng = np.random.default_rng(devices)
    layers = [pt.Local(3, 7, strides=5, activation="tanh", name="a"), pt.Dense(2, name="d")]
    plan = random_plan(rng, (11_001, 3), layers, devices, batch=5, pinned=devices == 3)
    assert plan.step.computes["a"].links[0].batch_first
    weights, x = random_weights(rng, plan.model), rng.integers(3, size=(5, 11_001, 3)).astype(dtype)
    y, backward = reference.chain(layers, weights, x.astype(np.float32))
    dy = rng.standard_normal(y.shape, np.float32)
    (dx, dw), found = (
        backward(dy),
        output_and_gradients(network(plan, weights, kernel=kernel), x, dy),
    )
    assert_close((found[0], found[2]), (y, dw))
    if dtype is np.float32:
        assert_close(found[1], dx)


def test_padding_has_no_gradient_in_a_dense_layer_on_the_input():
    net, x = (
        network(pt.plan(pt.sequential(20, pt.Dense(1, name="d")), 3, 2)),
        np.ones((2, 20), "f4"),
    )
    assert (output_and_gradients(net, x, np.ones((2, 1), "f4"))[2]["d"]["kernel"] == 2).all()


def ones(size, kind=pt.Local, **options):
    return kind(1, size, use_bias=False, kernel_init=nn.initializers.ones, **options)


def ramp(n):
    return np.arange(1, n + 1)


@pytest.mark.parametrize("kernel", ["auto", "xla"])
@pytest.mark.parametrize(
    ("x", "layer", "expected"),
    [
        (ramp(5), ones(3), [3, 6, 9, 12, 9]),
        (ramp(2), ones(3), [3, 3]),
        (ramp(6), ones(3, strides=2), [6, 12, 11]),
        (ramp(6), ones(3, strides=2, padding=[(1, 0)]), [3, 9, 15]),
        (ramp(8), ones(3, kernel_dilation=2), [4, 6, 9, 12, 15, 18, 12, 14]),
        (ramp(8), ones(7), [10, 15, 21, 28, 35, 33, 30, 26]),
        (ramp(16), ones(7, strides=2, padding=(3, 3)), [10, 21, 35, 49, 63, 77, 91, 70]),
        (ramp(4), ones(3, padding="circular"), [7, 6, 9, 8]),
        (np.array([np.inf, 1, 1, 1, 1]), ones(3, padding="VALID"), [np.inf, 3, 3]),
        (ramp(3), ones(3, pt.LocalTranspose, strides=2, padding="VALID"), [1, 1, 3, 2, 5, 3, 3]),
        (ramp(8), ones(7, pt.Conv), [10, 15, 21, 28, 35, 33, 30, 26]),
        (-ramp(8), pt.MaxPool(3, strides=2, padding=(1, 1)), [-1, -2, -4, -6]),
    ],
)
def test_cases_that_other_systems_get_wrong(x, layer, expected, kernel):
    # Once on the model's input, and once behind a split layer, so that halos are exchanged.
    start = pt.Input((len(x), 1))
    model = pt.Model(start, {"placed": layer(start), "exchanged": layer(pt.AvgPool(1)(start))})
    outputs = network(pt.plan(model, 4, 1), kernel=kernel)(x[None])
    assert [np.ravel(y).tolist() for y in outputs.values()] == [expected, expected]


@pytest.mark.parametrize("padding", ["SAME", "VALID", "CIRCULAR", 2, ((0, 3), (2, 1))])
def test_local_means_what_flax_does(padding):
    options = {"strides": (2, 1), "padding": padding, "kernel_dilation": (1, 2)}
    x = np.random.default_rng(0).standard_normal((2, 8, 7, 3), np.float32)
    flax = nn.ConvLocal(4, (3, 2), bias_init=nn.initializers.normal(), **options)
    y, variables = flax.init_with_output(jax.random.key(0), x)
    weights, grid = variables["params"], y.shape[1:3]
    kernel = np.moveaxis(np.reshape(weights["kernel"], (*grid, 3, 3, 2, 4)), 2, 4)
    plan = pt.plan(pt.sequential(x.shape[1:], pt.Local(4, (3, 2), name="a", **options)), 3, 2)
    assert_close(network(plan, {"a": {"kernel": kernel, "bias": weights["bias"]}})(x), y)


@pytest.mark.parametrize(("ours", "flax"), [(pt.MaxPool, nn.max_pool), (pt.AvgPool, nn.avg_pool)])
def test_pools_mean_what_flax_does(ours, flax):
    x = np.random.default_rng(0).standard_normal((2, 8, 7, 3), np.float32)
    plan = pt.plan(pt.sequential(x.shape[1:], ours((3, 2), padding="SAME")), 3, 2)
    assert_close(network(plan)(x), flax(x, (3, 2), (3, 2), "SAME"))


@pytest.mark.parametrize("padding", ["SAME", "VALID", "CIRCULAR", ((0, 3), (2, 1))])
def test_conv_means_what_flax_does(padding):
    options = {"strides": (2, 1), "padding": padding, "kernel_dilation": (1, 2)}
    x = np.random.default_rng(0).standard_normal((2, 8, 7, 3), np.float32)
    flax = nn.Conv(4, (3, 2), bias_init=nn.initializers.normal(), **options)
    y, variables = flax.init_with_output(jax.random.key(0), x)
    plan = pt.plan(pt.sequential(x.shape[1:], pt.Conv(4, (3, 2), name="a", **options)), 3, 2)
    assert_close(network(plan, {"a": variables["params"]})(x), y)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_a_transposed_layer_with_equal_kernels_is_flaxs(padding):
    options = {"strides": (2, 3), "padding": padding}
    x = np.random.default_rng(0).standard_normal((2, 4, 3, 3), np.float32)
    flax = nn.ConvTranspose(2, (3, 2), use_bias=False, transpose_kernel=True, **options)
    y, variables = flax.init_with_output(jax.random.key(0), x)
    kernel = np.broadcast_to(variables["params"]["kernel"], (4, 3, 3, 2, 2, 3))
    plan = pt.plan(
        pt.sequential((4, 3, 3), pt.LocalTranspose(2, (3, 2), name="a", **options)), 3, 2
    )
    assert_close(network(plan, {"a": {"kernel": kernel}})(x), y)


def test_branches_with_named_inputs_and_outputs():
    rng = np.random.default_rng(0)
    trunk, head = pt.Local(3, 3, activation="tanh", name="trunk"), pt.Dense(4, name="head")
    pool, side = pt.MaxPool(2, name="pool"), pt.Dense(2, name="side")
    a, b = pt.Input((7, 5, 2), name="a"), pt.Input(6, name="b")
    shared = trunk(a)
    model = pt.Model([a, b], {"p": pool(shared), "h": head(shared), "s": side(b)})
    weights = random_weights(rng, model)
    x = {"a": rng.standard_normal((3, 7, 5, 2), "f4"), "b": rng.standard_normal((3, 6), "f4")}
    dy = {k: rng.standard_normal((3, *shape), "f4") for k, shape in model.output_shape.items()}

    y, dx, dw = output_and_gradients(network(pt.plan(model, 5, 3), weights), x, dy)

    paths = {"p": ([trunk, pool], "a"), "h": ([trunk, head], "a"), "s": ([side], "b")}
    runs = {k: reference.chain(layers, weights, x[start]) for k, (layers, start) in paths.items()}
    (dx_p, dw_p), (dx_h, dw_h), (dx_s, dw_s) = (runs[k][1](dy[k]) for k in "phs")
    assert_close(y, {key: run[0] for key, run in runs.items()})
    assert_close(dx, {"a": dx_p + dx_h, "b": dx_s})
    both = jax.tree.map(np.add, dw_p["trunk"], dw_h["trunk"])
    assert_close(dw, {"trunk": both, "head": dw_h["head"], "side": dw_s["side"]})


@pytest.mark.optimised
def test_padding_stays_zero_under_an_activation_that_is_singular_at_zero():
    layers = pt.Local(2, 3, activation=lambda z: jnp.log(z * z)), pt.Rescale(2, 1), pt.Dense(3)
    model = pt.sequential((7, 1), *layers)
    x = np.random.default_rng(0).standard_normal((4, 7, 1), np.float32)
    one, three = (network(pt.plan(model, devices, 4)) for devices in (1, 3))
    dy = np.ones((4, 3), np.float32)
    assert_close(output_and_gradients(three, x, dy), output_and_gradients(one, x, dy))
    leaves = jax.tree.leaves(nnx.state(nnx.grad(lambda net: net(x).sum())(three)))
    assert all(np.isfinite(leaf).all() for leaf in leaves)
    assert sum(np.count_nonzero(leaf) for leaf in leaves) <= model.num_parameters
