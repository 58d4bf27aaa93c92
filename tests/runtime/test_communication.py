"""The bytes of a plan, against a formula and against the compiled step."""

import numpy as np
import pytest
from cases import random_chain, random_plan, tiered
from graphs import random_graph, some_kinds
from moved import COLLECTIVE, compiled_step, moved_bytes
from scipy import sparse

import partition as pt


def halo_sites(above, below, reach=2):
    """Sites read and not owned, summed over devices, for a square SAME window."""
    total = 0
    for device in np.unique(below):
        patches = np.lib.stride_tricks.sliding_window_view(
            np.pad(below == device, reach), (2 * reach + 1,) * 2
        )
        total += np.count_nonzero(patches.any((2, 3)) & (above != device))
    return total


@pytest.mark.parametrize(("devices", "tiles"), [(4, (2, 2)), (6, (2, 3)), (16, (4, 4))])
def test_three_layers_move_little_more_than_their_halo(devices, tiles):
    layers = [pt.Local(8, 5, activation="relu", name=name) for name in "abc"]
    plan = pt.plan(pt.sequential((64, 64, 8), *layers, pt.Dense(10)), devices, 32)
    a, b, c = (plan.owners(name)[..., 0] for name in "abc")
    halo = halo_sites(a, b) + halo_sites(b, c)
    halo_bytes = 2 * halo * 8 * 32 * 4  # forward and backward
    rows, columns = (np.arange(64) * count // 64 for count in tiles)
    plain = rows[:, None] * tiles[1] + columns

    moved, summary = moved_bytes(plan), plan.summary()
    assert halo_bytes <= moved <= 1.5 * halo_bytes
    assert moved == summary["sent_bytes"]
    assert sum(layer["needed_bytes"] for layer in summary["layers"][:3]) == halo_bytes
    assert halo <= 1.1 * 2 * halo_sites(plain, plain)
    assert all(np.bincount(owners.ravel()).max() <= 1.05 * 64**2 / devices for owners in (a, b, c))
    assert all(layer["imbalance"] <= 1.05 for layer in summary["layers"])


@pytest.mark.parametrize("seed", range(24))
def test_sent_bytes_is_exact_for_any_plan(seed):
    rng = np.random.default_rng([7, seed])
    plan = random_plan(rng, *random_chain(rng), seed % 6 + 1, batch=3, pinned=seed % 4 / 4)
    assert moved_bytes(plan) == plan.summary()["sent_bytes"]


@pytest.mark.parametrize("share", range(5))
@pytest.mark.parametrize("devices", tiered([2, 5], [5]))
def test_sent_bytes_is_exact_for_every_kind_of_layer(devices, share):
    rng = np.random.default_rng([devices, share])
    plan = random_graph(rng, some_kinds(devices, share, 5)).plan(devices, batch=3, pinned=0.4)
    assert moved_bytes(plan) == plan.summary()["sent_bytes"]


def test_a_value_that_two_layers_gather_is_counted_once():
    x = pt.Input((5, 2))
    y = pt.Local(2, 3)(x)
    plan = pt.plan(pt.Model(x, {"y": y, "a": pt.Dense(30)(y), "b": pt.Dense(40)(y)}), 3, 2)
    assert moved_bytes(plan) == plan.summary()["sent_bytes"]


@pytest.mark.parametrize("owners", [np.arange(6) % 3, np.zeros(6, int)])
def test_an_output_that_a_layer_gathers_too_is_counted_once(owners):
    x = pt.Input((4,))
    y = pt.Dense(6, name="y")(x)
    model = pt.Model(x, {"y": y, "z": pt.Dense(3, name="z")(y)})
    plan = pt.plan(model, 3, 2, owners={"y": owners, "z": np.arange(3)})
    assert moved_bytes(plan) == plan.summary()["sent_bytes"]


def test_no_layer_gathers_its_input():
    ring = sparse.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(600, 600))
    x = pt.Input((600, 2))
    y = first = pt.Local(2, 3, name="first")(x)
    for layer in (
        pt.LocalTranspose(tied_to="first"),
        pt.Conv(2, 3),
        pt.Sparse(2, ring),
        pt.LocalTranspose(2, 3),
        pt.L2Pool(3, strides=1, padding="SAME"),
        pt.LocalContrastNorm(3),
        pt.LayerNorm(),
        pt.BatchNorm(),
        pt.BatchNorm(per_site=True),
        pt.Dropout(0.5),
        pt.Activation("tanh"),
        pt.Custom(2, 3, lambda w, x, mask: x.sum(0)),
        pt.Custom(2, ring, lambda w, x, mask: x.sum(0)),
    ):
        y = layer(y)
    y = pt.Flatten()(pt.Concat()(pt.Add()(y, first), first))
    # All messages of a step together are smaller than any one layer's input.
    plan = pt.plan(pt.Model(x, pt.Dense(2)(y)), 3, 8, hardware="cpu,link_bandwidth=1e6")
    assert 0 < moved_bytes(plan) < 600 * 2 * 8 * 4


def test_the_input_is_never_exchanged():
    model = pt.sequential((12, 12, 1), pt.Rescale(0.5), pt.Local(2, 5), pt.Dense(3))
    assert [kind for _, kind, _ in COLLECTIVE.findall(compiled_step(pt.plan(model, 4, 2)))] == [
        "all-reduce"
    ]


def test_one_device_has_no_collective():
    model = pt.sequential((12, 1), pt.Local(2, 5), pt.Local(2, 3), pt.Dense(3), pt.Dense(9))
    assert not COLLECTIVE.findall(compiled_step(pt.plan(model, 1, 2)))
