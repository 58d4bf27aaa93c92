import flax.linen as nn
import jax
import numpy as np
import pytest
from cases import assert_close, network, random_weights

import partition as pt


class Twin(nn.Module):
    size: tuple
    options: dict

    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.ConvLocal(4, self.size, name="a", **self.options)(x))
        x = nn.BatchNorm(use_running_average=True, name="norm")(x)
        x = nn.GroupNorm(2, name="groups")(x)
        x = nn.ConvTranspose(3, self.size, (2,) * len(self.size), name="up")(x)
        x = nn.Conv(2, self.size, name="b")(x)
        return nn.Dense(3, name="c")(x.reshape(len(x), -1))


@pytest.mark.parametrize(
    ("shape", "size", "options"),
    [
        ((11, 3), (4,), {"strides": 2}),
        ((8, 7, 3), (3, 2), {"padding": "CIRCULAR", "strides": (2, 1), "kernel_dilation": (1, 2)}),
        ((4, 5, 4, 2), (2, 3, 1), {"padding": "VALID", "use_bias": False}),
    ],
)
def test_both_ways(shape, size, options):
    rng = np.random.default_rng(0)
    model = pt.sequential(
        shape,
        pt.Local(4, size, activation="tanh", name="a", **options),
        pt.BatchNorm(name="norm"),
        pt.GroupNorm(2, name="groups"),
        pt.ConvTranspose(3, size, strides=2, name="up"),
        pt.Conv(2, size, name="b"),
        pt.Dense(3, name="c"),
    )
    plan, twin = pt.plan(model, 3, 2), Twin(size, options)
    x = rng.standard_normal((2, *shape), np.float32)

    shapes = jax.eval_shape(twin.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda s: rng.uniform(-0.4, 0.4, s.shape).astype("f4"), shapes)
    variables["batch_stats"]["norm"]["var"] += 1
    net = network(plan, pt.from_flax(model, variables))
    assert_close(net.predict(x), twin.apply(variables, x), 1e-5)
    jax.tree.map(np.testing.assert_array_equal, pt.to_flax(model, net.get_weights()), variables)

    net.set_weights(random_weights(rng, model))
    assert_close(net.predict(x), twin.apply(pt.to_flax(model, net.get_weights()), x), 1e-5)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (
            {"ConvLocal_0": {"kernel": np.zeros((5, 6, 2))}},
            "'ConvLocal_0' is unknown; use one of 'a'",
        ),
        ({"a": {"kernel": np.zeros((3, 6, 2))}}, r"has shape \(3, 6, 2\).*has \(5, 6, 2\)"),
        ({"params": {"kernel": np.zeros((5, 6, 2))}}, "not by layer"),
    ],
)
def test_mistakes(params, message):
    with pytest.raises(ValueError, match=message):
        pt.from_flax(pt.sequential((5, 2), pt.Local(2, 3, name="a")), params)
