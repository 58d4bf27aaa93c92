"""Plans and a network of format version 2, which every release must open. They are never remade.

Each plan has random owners, and the split of its name wherever a layer allows that. `network` has
the first weights of seed 0, and `expected.npz` what the release that wrote them predicted.
"""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, network, tiered
from scipy import sparse

import partition as pt

FILES = Path(__file__).parent / "version_2"
SPLITS = "outputs", "inputs", "features", "connections", "batch"
RING = sparse.csr_array(np.eye(9) + 2 * np.roll(np.eye(9), 1, 0) - np.roll(np.eye(9), 4, 0))
X = {"x": np.sin(np.arange(288.0) ** 2).reshape(4, 6, 6, 2), "u": np.cos(np.arange(24.0) ** 2)}
X["u"] = X["u"].reshape(4, 3, 2)


def gated(a, b):
    return jnp.tanh(a) * b.sum()


def weighted(weights, x, mask):
    return weights["w"] @ x


def every_layer():
    x, u = pt.Input((6, 6, 2)), pt.Input((3, 2), "u")
    y = pt.Rescale(0.5, 0.1)(x)
    for layer in (
        pt.Conv(4, 3, activation="tanh"),
        pt.BatchNorm(),
        pt.Local(4, 3, strides=2, activation="relu", name="down"),
        pt.LocalTranspose(tied_to="down"),
        pt.LocalContrastNorm(3),
        pt.LayerNorm(),
        pt.MaxPool(2, strides=1, padding="SAME"),
        pt.AvgPool(2, strides=1, padding="SAME"),
        pt.Dropout(0.5),
        pt.L2Pool(2),
        pt.BatchNorm(per_site=True),
        pt.Custom(4, 3, weighted, weights={"w": pt.Weight((), per="connection")}),
        pt.Sparse(4, RING),
        pt.Propagate(RING),
        pt.Linear(4, name="mix"),
        pt.LayerNorm(over="features"),
        pt.Linear(4, tied_to="mix"),
    ):
        y = layer(y)
    e = pt.Add()(pt.Gather(RING)(y), pt.Gather(RING, end="target")(y))
    e = pt.Multiply()(e, pt.Parameter([[1.0], [2.0]], groups=np.arange(27) % 2))
    e = pt.Map(gated)(pt.LayerNorm()(e), pt.Constant(RING.data[:, None]))
    y = pt.Concat()(pt.Propagate(RING)(y, pt.EdgeSoftmax(RING)(e)), pt.Aggregate(RING)(e))
    v, drive = pt.Input((2,), "v"), pt.Input((2,), "drive")
    cell = pt.Model([v, drive], {"v": pt.Activation("tanh")(pt.Add()(pt.Dense(2)(v), drive))})
    steps = pt.Scan(cell, steps=3, return_sequences=True)(drive=u)["v"]
    joined = pt.Concat()(pt.Flatten()(y), pt.Flatten()(steps))
    return pt.Model([x, u], {"logits": pt.Dense(3)(joined), "sites": y})


def expected():
    with np.load(FILES / "expected.npz") as saved:
        return dict(saved)


@pytest.mark.parametrize("split", SPLITS)
def test_a_plan_opens_with_its_splits_and_owners(split, tmp_path):
    plan = pt.Plan.load(FILES / f"{split}.json", every_layer())
    assert split in [layer["split"] for layer in plan.summary()["layers"]]
    owners = np.concatenate([plan.owners(name).ravel() for name in plan.model.layer_names])
    assert np.array_equal(owners, expected()[split])
    plan.save(tmp_path / "again.json")
    assert pt.Plan.load(tmp_path / "again.json", every_layer()) == plan


@pytest.mark.parametrize("split", tiered(SPLITS, ["features"], ["batch"]))
def test_a_seed_gives_the_same_first_weights_and_outputs(split):
    net = network(pt.Plan.load(FILES / f"{split}.json", every_layer()))
    saved = pt.load(FILES / "network", model=every_layer())
    # JAX 0.10.2 drew them. Later versions round `random.normal` differently, from the same bits.
    same = partial(np.testing.assert_allclose, rtol=1e-7 if jax.__version__ == "0.10.2" else 1e-6)
    jax.tree.map(same, net.get_weights(), saved.get_weights())
    assert_close(net.predict(X), {key: expected()[key] for key in ("logits", "sites")})
