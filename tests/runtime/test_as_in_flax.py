"""The layers that Flax or JAX also has, against those, on random owners and splits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import KERNELS, assert_close, network, output_and_gradients, pick, random_weights, tiered
from flax import linen
from graphs import with_random_splits
from moved import moved_bytes
from scipy import sparse

import partition as pt
from partition.dsl.description import describe, restore
from partition.kernels.cpu.costs import NativeCosts
from partition.kernels.portable.costs import PortableCosts


def flax(module):
    return lambda w, x: module.apply({"params": w}, x)


def random_grid(rng):
    rank = pick(rng, 1, 2, 2, 3)
    return tuple(int(n) for n in rng.integers(1, [16, 7, 4][rank - 1], rank))


def upsample(rng, grid):
    factor, method = [pick(rng, 1, 2, 3, 4) for _ in grid], pick(rng, "nearest", "linear")
    shape = np.multiply(grid, factor)
    return pt.Upsample(factor, method=method, name="a"), lambda _, x: jax.image.resize(
        x, (len(x), *shape, x.shape[-1]), method
    )


def conv_transpose(rng, grid):
    size, strides = ([pick(rng, 1, 2, 3, most) for _ in grid] for most in (5, 1))
    pairs = [(int(rng.integers(n + 2)), n - 1) for n in size]
    options = {"strides": strides, "padding": pick(rng, "SAME", "VALID", "CIRCULAR", pairs)}
    options["use_bias"] = rng.random() < 0.7
    layer = pt.ConvTranspose(3, size, name="a", **options)
    return layer, flax(linen.ConvTranspose(3, size, **options))


def conv(rng, grid):
    size, strides = ([pick(rng, 1, 2, 3) for _ in grid] for _ in range(2))
    options = {"strides": strides, "padding": pick(rng, "SAME", "CIRCULAR", 2)}
    layer = pt.Conv(3, size, activation="relu", name="a", **options)
    return layer, lambda w, x: jax.nn.relu(flax(linen.Conv(3, size, **options))(w, x))


def group_norm(rng, grid):
    groups = pick(rng, 1, 2, 3)
    return pt.GroupNorm(groups, epsilon=0.1, name="a"), flax(linen.GroupNorm(groups, epsilon=0.1))


def global_pool(rng, grid):
    how = pick(rng, "sum", "mean", "max")
    axes = tuple(range(1, len(grid) + 1))
    return pt.GlobalPool(how, name="a"), lambda _, x: getattr(jnp, how)(x, axes)


def reshape(rng, grid):
    shape = pick(rng, (*grid[::-1], 6), (np.prod(grid), 6), (2, *grid[1:], 3 * grid[0]))
    return pt.Reshape(shape, name="a"), lambda _, x: x.reshape(len(x), *shape)


def check(rng, plan, theirs, x=None, **options):
    """`theirs(weights, x)` is the model."""
    weights, (given,) = random_weights(rng, plan.model), plan.dataflow.inputs
    x = rng.standard_normal((plan.batch_size, *given.shape), np.float32) if x is None else x
    with jax.numpy_rank_promotion("allow"):
        y = jax.eval_shape(theirs, weights, x)
        dy = rng.standard_normal(y.shape, np.float32)
        y, (dw, dx) = jax.jit(lambda *a: ((r := jax.vjp(theirs, *a))[0], r[1](dy)))(weights, x)
    assert_close(output_and_gradients(network(plan, weights, **options), x, dy), (y, dx, dw))


@pytest.mark.parametrize("devices", tiered(range(1, 8), [3], [1, 7]))
@pytest.mark.parametrize("make", [upsample, conv_transpose, conv, group_norm, global_pool, reshape])
def test_a_layer_on_any_split_and_owners(make, devices, monkeypatch):
    rng = np.random.default_rng([devices, len(make.__name__)])
    for planned in (False, True):
        boxes = planned == (devices % 2 == 1)
        for costs in PortableCosts, NativeCosts:
            monkeypatch.setattr(costs, "convolves", lambda *_, boxes=boxes: boxes)
        grid, batch = random_grid(rng), pick(rng, 1, 2, 9)
        layer, theirs = make(rng, grid)
        model = pt.sequential((*grid, 6), pt.Linear(6, use_bias=False, name="first"), layer)
        plan = pt.plan(model, devices, batch)
        plan = plan if planned or devices == 1 else with_random_splits(rng, model, devices, batch)

        def both(w, x, theirs=theirs):
            return theirs(w.get("a", {}), x @ w["first"]["kernel"])

        check(rng, plan, both, kernel=pick(rng, *KERNELS))


@pytest.mark.parametrize("devices", [1, 4])
def test_a_vector_is_normalised_in_groups(devices):
    rng, theirs = np.random.default_rng(0), flax(linen.GroupNorm(2, epsilon=0.1))
    plan = pt.plan(pt.sequential(6, pt.GroupNorm(2, epsilon=0.1, name="a")), devices, 3)
    check(rng, plan, lambda w, x: theirs(w["a"], x))


def test_equal_maxima_on_several_devices_share_the_gradient():
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(3, 7, 2)).astype(np.float32)
    plan = pt.plan(pt.sequential((7, 2), pt.GlobalPool("max")), 3, 3)
    check(rng, plan, lambda _, x: x.max(1), x)


@pytest.mark.parametrize("devices", [1, 3])
def test_a_maximum_keeps_a_nan_and_extreme_values(devices):
    least = np.finfo(np.float32).min
    rows = [1, 2, np.nan, 9, 3, 4], [least] * 6, [-np.inf] * 6, [0, np.inf, 1, 1, np.inf, 1]
    x = np.array(rows, np.float32)[:, :, None]
    net = network(pt.plan(pt.sequential((6, 1), pt.GlobalPool("max")), devices, 4))
    np.testing.assert_array_equal(net(x), x.max(1))


JOINS = {
    "add": (pt.Add(), jnp.add),
    "multiply": (pt.Multiply(vector="features"), jnp.multiply),
    "concat": (pt.Concat(), lambda v, x: jnp.concatenate(jnp.broadcast_arrays(v, x), -1)),
    "map": (
        pt.Map(lambda v, x: v / jnp.sqrt(x @ x), vector="features"),
        lambda v, x: v / jnp.sqrt((x * x).sum(-1, keepdims=True)),
    ),
}


@pytest.mark.parametrize("devices", tiered(range(1, 8), [3], [1, 7]))
@pytest.mark.parametrize("join", JOINS)
def test_a_vector_is_repeated_for_each_row(join, devices):
    rng, x = np.random.default_rng(devices), pt.Input((5, 5))
    gate = pt.Dense(5, use_bias=False, name="gate")(pt.GlobalPool()(x))
    model = pt.Model(x, JOINS[join][0](gate, x))
    plan = with_random_splits(rng, model, devices, 4) if devices > 1 else pt.plan(model, 1, 4)
    check(rng, plan, lambda w, x: JOINS[join][1]((x.mean(1) @ w["gate"]["kernel"])[:, None], x))
    assert moved_bytes(plan) == plan.summary()["sent_bytes"]


def test_a_vector_with_a_value_for_each_site_scales_its_site():
    x, v = pt.Input((3, 3)), pt.Input((3,), "v")
    net = network(pt.plan(pt.Model([x, v], pt.Multiply(vector="sites")(x, v)), 2, 1))
    y = net({"x": np.ones((1, 3, 3)), "v": [[1.0, 2, 3]]})
    assert y[0].tolist() == [[1] * 3, [2] * 3, [3] * 3]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(pt.Multiply(), (3, 3)), (pt.Map(jnp.add), (3, 3)), (pt.Map(jnp.append), (3, 2))],
)
def test_a_vector_that_could_be_sites_or_features_is_refused(layer, shape):
    x, v = pt.Input(shape), pt.Input((3,), "v")
    with pytest.raises(ValueError, match=r"layer .*'v' has 3 values.*vector=\"sites\" or"):
        pt.Model([x, v], layer(x, v))


def test_a_vector_in_a_file_of_version_2_has_a_value_for_each_site():
    x, v = pt.Input((3, 3)), pt.Input((3,), "v")
    sites, features = (pt.Model([x, v], pt.Multiply(vector=k)(x, v)) for k in ("sites", "features"))
    old = describe(sites)
    del old["layers"][0]["arguments"]["vector"]
    assert restore(old, sites, "old") is sites
    with pytest.raises(ValueError, match="saved for another model"):
        restore(old, features, "old")
    assert describe(restore(old, None, "old")) == describe(sites)


def test_a_reshape_that_keeps_the_features_keeps_the_owners():
    ring = sparse.eye_array(36) + sparse.eye_array(36, k=5)
    layers = pt.Sparse(2, ring, name="a"), pt.Reshape((6, 6, 2), name="b"), pt.Local(1, 3)
    plan = pt.plan(pt.sequential((6, 6, 2), *layers), 4, 1)
    assert np.array_equal(plan.owners("a").ravel(), plan.owners("b").ravel())
    assert plan.summary()["layers"][1]["sent_bytes"] == 0


@pytest.mark.parametrize("layer", [pt.Conv(32, 3, name="a"), pt.ConvTranspose(2, 3, name="a")])
@pytest.mark.parametrize(("boxes", "devices"), [(True, 1), (True, 4), (True, 5), (False, 4)])
def test_a_shared_kernel_on_boxes_is_xlas_convolution(layer, boxes, devices):
    owners = {} if boxes else {"a": np.random.default_rng(0).integers(4, size=(24, 24))}
    plan = pt.plan(pt.sequential((24, 24, 32), layer), devices, 1, owners=owners)
    net = network(plan, kernel="xla")
    text = jax.jit(lambda x: net(x)).lower(np.ones((1, 24, 24, 32), "f4")).as_text()
    assert ("stablehlo.convolution" in text) == boxes
