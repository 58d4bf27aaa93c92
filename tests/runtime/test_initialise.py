import jax
import numpy as np
import pytest
from cases import network, random_chain, random_plan, tiered

import partition as pt


@pytest.mark.parametrize("seed", tiered(range(6), range(2), [2]))
def test_one_seed_gives_the_same_weights_on_any_plan(seed):
    rng = np.random.default_rng([3, seed])
    shape, layers = random_chain(rng)
    layers += [pt.Dense(5, name="last")]
    one = network(pt.plan(pt.sequential(shape, *layers), 1, 1), seed=seed)
    many = network(random_plan(rng, shape, layers, seed + 2, 1), seed=seed)
    jax.tree.map(np.testing.assert_array_equal, one.get_weights(), many.get_weights())


def test_seeds_layers_and_sites_all_differ():
    plan = pt.plan(
        pt.sequential((9, 2), *[pt.Local(2, 3, padding="CIRCULAR")] * 2, pt.Dense(3)), 2, 1
    )
    weights = [
        w["kernel"].ravel() for s in (0, 1) for w in network(plan, seed=s).get_weights().values()
    ]
    assert len(np.unique(np.concatenate(weights))) == sum(map(len, weights))


@pytest.mark.parametrize(
    ("shape", "layer"),
    [
        ((2, 2, 16), pt.Local(64, 5)),
        ((8, 8, 4), pt.Local(16, 3)),
        ((150, 150, 2), pt.Local(2, 5, padding="VALID")),
        ((5000, 4), pt.Local(4, 16, strides=16)),
        ((6, 6, 6, 2), pt.Local(8, 3)),
        ((20, 20, 2), pt.Dense(100)),
    ],
)
def test_a_fresh_layer_keeps_its_inputs_scale(shape, layer):
    x = np.random.default_rng(0).standard_normal((32, *shape), np.float32)
    y = network(pt.plan(pt.sequential(shape, layer), 2, 32))(x)
    assert np.std(y) == pytest.approx(1, abs=0.05)


def test_kernel_init_sees_one_site():
    layer = pt.Local(8, (3, 2), kernel_init=jax.nn.initializers.he_normal(), name="a")
    weights = network(pt.plan(pt.sequential((20, 20, 4), layer), 3, 1)).get_weights()["a"]
    assert weights["kernel"].std() == pytest.approx(np.sqrt(2 / 24), rel=0.02)
    assert not weights["bias"].any()


def test_functions_that_change_the_shape_are_refused():
    def run(**options):
        network(pt.plan(pt.sequential((4, 1), pt.Local(2, 3, name="a", **options)), 1, 1))(
            np.ones((1, 4))
        )

    with pytest.raises(ValueError, match=r"layer 'a': kernel_init gave the shape \(2,\)"):
        run(kernel_init=lambda key, shape, dtype: np.ones(2))
    with pytest.raises(ValueError, match="layer 'a': kernel_init gave a function"):
        run(kernel_init=jax.nn.initializers.he_normal)
    with pytest.raises(ValueError, match="layer 'a': its activation changes the shape"):
        run(activation=lambda z: z.sum(1))
