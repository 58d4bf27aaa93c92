"""Models from `pt.trace` train as Optax trains them on one device."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from as_jit import assert_same, graph, normal
from flax import nnx

import partition as pt
from partition.errors import UsageError


class Net(nn.Module):
    slope: float = 1.0

    @nn.compact
    def __call__(self, x):
        x = jnp.tanh(self.slope * nn.ConvLocal(2, (3, 3))(x))
        x = nn.avg_pool(nn.Conv(2, (3, 3))(x), (2, 2), (2, 2))
        return nn.Dense(3)(x.reshape(len(x), -1)) * self.param("gain", nn.initializers.ones, ())


X, Y = normal(14, 12, 6, 1), np.arange(14) % 3
DATA = {"x": X, "y": Y}


@pytest.fixture(scope="module")
def params():
    return jax.jit(Net().init)(jax.random.key(0), X)


@pytest.fixture(scope="module")
def model(params):
    return pt.trace(Net().apply, params, X)


@jax.jit
def mean_loss(params):
    return optax.softmax_cross_entropy_with_integer_labels(Net().apply(params, X), Y).mean()


def by_optax(params, optimizer, steps):
    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(mean_loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params


@pytest.mark.parametrize(
    ("strategy", "devices"),
    [
        (pt.Sync(3), 2),
        pytest.param(pt.Sync(2), 1, marks=pytest.mark.slow),
        pytest.param(pt.Downpour(1), 5, marks=pytest.mark.slow),
    ],
)
def test_training_resumes_on_other_devices(model, params, strategy, devices, tmp_path):
    optimizer = optax.sgd(0.1, momentum=0.9)
    options = {"optimizer": optimizer, "batch_size": 14, "strategy": strategy, "out": tmp_path}
    pt.train(model, DATA, devices=devices, epochs=2, **options)
    net = pt.train(model, DATA, devices=3, epochs=4, resume=True, **options).network
    assert_same(net.get_params(), by_optax(params, optimizer, 4), 1e-4)
    loaded = pt.load(tmp_path, devices=4, model=pt.trace(Net().apply, params, X[:1]))
    assert_same(loaded.predict(X, 5), Net().apply(net.get_params(), X))
    with pytest.raises(UsageError, match=r"your own function 'apply'.*pass the model"):
        pt.load(tmp_path)
    with pytest.raises(UsageError, match="is not the saved 'apply'"):
        pt.load(tmp_path, model=pt.trace(Net(1.1).apply, params, X))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [pt.Downpour(2), pt.Sandblaster(2)])
def test_replicas_lower_the_loss(model, params, strategy):
    net = pt.train(model, DATA, devices=2, batch_size=7, epochs=12, strategy=strategy).network
    assert mean_loss(net.get_params()) < 0.7 * mean_loss(params)


def test_weights_on_sites_are_divided(model):
    assert model.layer_names == ["ConvLocal_0", "Conv_0", "Dense_0", "params", "output"]
    net = pt.Network(plan := pt.plan(model, 4, 2), rngs=nnx.Rngs(0))
    kernel = net.layers["ConvLocal_0"]["kernel"].get_value()
    assert kernel.addressable_shards[0].data.size == 12 * 6 * 9 * 2 // 4
    assert plan.summary()["whole"] == [] and "Net/ConvLocal_0" in str(plan)
    assert net.predict(X[:0]).shape == (0, 3)


def test_a_graph_with_dicts_and_an_export(tmp_path):
    sources, targets = graph(150)

    def apply(params, batch):
        h = jnp.tanh(batch["x"] @ params[0] + params[1][batch["kind"]][:, None] + params[2][None])
        h = jnp.zeros_like(h).at[:, targets].add(h[:, sources])
        return {"x": h, "sum": h.sum((1, 2))}

    params = [normal(3, 2), normal(4, 2), normal(150, 2), 7]
    batch = {"x": normal(5, 150, 3), "kind": np.arange(5) % 4}
    net = pt.Network(pt.plan(pt.trace(apply, params, batch), 3, 1), rngs=nnx.Rngs(0))
    expected = jax.jit(apply)(params, batch)
    expected["sum"] = expected["sum"][:, None]
    assert_same(net.predict(batch), expected)
    assert net.get_params()[3] == 7
    net.export(tmp_path / "net.jax")
    exported = jax.export.deserialize(bytearray((tmp_path / "net.jax").read_bytes()))
    assert_same(exported.call(batch | {"kind": batch["kind"][:, None].astype("f4")}), expected)
    net.plan.save_html(tmp_path / "plan.html")
    assert "150 rows by connectivity" in (tmp_path / "plan.html").read_text("utf-8")


@pytest.mark.parametrize(
    "mix",
    [
        lambda y: y - y.mean(0, keepdims=True),
        lambda y: y[::-1],
        lambda y: y / len(y),
        lambda y: y + jnp.arange(len(y))[:, None],
        lambda y: y @ y.T @ y,
        lambda y: jax.lax.scan(lambda total, row: (total + row,) * 2, 0 * y[0], y)[1],
    ],
)
def test_a_function_that_mixes_examples_is_refused(mix):
    with pytest.raises(UsageError, match=r"mixes the examples.*pt\.split"):
        pt.trace(lambda w, x: mix(x @ w), np.zeros((3, 3), np.float32), normal(1, 3))


def test_a_loop_over_examples_is_accepted():
    model = pt.trace(lambda w, x: jax.lax.map(lambda row: row @ w, x), normal(3, 2), normal(4, 3))
    assert model.output_shape == (2,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3, normal(3), normal(4, 3)), "apply is 3"),
        ((lambda w, x: x, {}, normal(4, 3)), "no array of floats"),
        ((lambda w, x: x, normal(3), [normal(4, 3)]), "x holds .*dict of arrays"),
        ((lambda w, x: x, normal(3), {"a": normal(4), "b": normal(5)}), "equally many"),
        ((lambda w, x: (x, x), normal(3), normal(4, 3)), "the result of apply holds"),
        ((lambda w, x: x.sum(0), normal(3), normal(3, 3)), "one row for each example"),
        ((lambda w, x: x, normal(3).astype("c8"), normal(3, 3)), "complex64.*pt.split"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(UsageError, match=message):
        pt.trace(*arguments)


def test_what_a_traced_model_cannot_do(model, tmp_path):
    with pytest.raises(UsageError, match="no layers to take apart"):
        model.with_head("output", pt.Dense(2))
    with pytest.raises(UsageError, match="convert within the function"):
        pt.plan(model, 2, 2, dtype="bfloat16")
    with pytest.raises(UsageError, match="no ONNX form"):
        pt.Network(pt.plan(model, 1, 2), rngs=nnx.Rngs(0)).export(tmp_path / "net.onnx")
