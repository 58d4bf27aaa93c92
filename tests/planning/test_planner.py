import numpy as np
import pytest
import reference
from cases import random_chain, random_plan
from hypothesis import given, settings
from hypothesis import strategies as st
from partition.models import all_tnn

import partition as pt
from partition.ir.messages import MOST_PADDED


def two_layers(grid, window, **options):
    layers = (pt.Local(1, window, name=name, **options) for name in "ab")
    return pt.sequential((*grid, 1), *layers)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=3), st.integers(1, 70))
def test_any_grid_is_balanced_to_one_site(grid, devices):
    plan = pt.plan(two_layers(grid, 3, strides=2), devices, 1)
    for name in "ab":
        assert np.ptp(np.bincount(plan.owners(name).ravel(), minlength=devices)) <= 1


@pytest.mark.parametrize(
    ("grid", "window", "tiles"),
    [
        ((60, 60), 5, (3, 4)),
        ((55, 55), 9, (2, 4)),
        ((20, 400), 3, (1, 8)),
        ((400, 20), 3, (8, 1)),
        ((48, 48), (9, 1), (1, 6)),
        ((24, 24, 24), 3, (2, 2, 2)),
        ((24, 24, 6), 3, (3, 3, 1)),
        ((70, 70), 5, (1, 7)),
    ],
)
def test_the_halo_is_no_worse_than_that_of_the_best_plain_tiles(grid, window, tiles):
    model, devices = two_layers(grid, window), int(np.prod(tiles))
    cells = np.ix_(*(np.arange(n) * count // n for n, count in zip(grid, tiles, strict=True)))
    plain = np.ravel_multi_index(cells, tiles)
    tiled = pt.plan(model, devices, 1, owners={"a": plain, "b": plain})
    assert (
        pt.plan(model, devices, 1).summary()["needed_bytes"]
        <= 1.1 * tiled.summary()["needed_bytes"]
    )


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.integers(2, 12))
def test_each_halo_site_travels_once_to_each_reader_in_lean_rounds(seed, devices):
    rng = np.random.default_rng(seed)
    plan = random_plan(rng, *random_chain(rng), devices, 1)
    for compute in plan.step.computes.values():
        place, layer = compute.place, plan.dataflow.nodes[compute.node.scope].layer
        if compute.links[0].source_parts is None or isinstance(layer, pt.Dense | pt.Rescale):
            continue
        taps = reference.windows_of(layer, place.source.grid).reshape(place.node.sites, -1)
        above = compute.links[0].source_parts.owners
        needed = {
            (above[site], reader, site)
            for reader, row in zip(place.work.owners, np.tile(taps, (place.groups, 1)), strict=True)
            for site in row
            if site >= 0 and above[site] != reader
        }
        sent = [
            (source, target, site)
            for round in compute.links[0].rounds
            for source, target in round.pairs
            for site in round.sent_by(source)
        ]
        assert sorted(sent) == sorted(needed)
        for round in compute.links[0].rounds:
            assert all(len(set(ends)) == len(ends) for ends in zip(*round.pairs, strict=True))
            sizes = [len(round.received_by(target)) for _, target in round.pairs]
            assert max(sizes) == round.size <= MOST_PADDED * np.mean(sizes)


def test_pinned_owners_are_kept_and_measured():
    pinned = np.array([[0, 0, 0], [0, 2, 0]])
    model = pt.sequential((2, 3, 1), pt.Local(4, 1, name="a"), pt.Dense(3, name="d"))
    plan = pt.plan(model, 3, 1, owners={"a": pinned, "d": 1})
    pinned[0, 0] = 1  # the plan has its own copy
    assert plan.owners("a").tolist() == [[[0] * 4] * 3, [[0] * 4, [2] * 4, [0] * 4]]
    assert plan.owners("d").tolist() == [1, 1, 1]
    assert [layer["imbalance"] for layer in plan.summary()["layers"]] == [2.5, 3.0]


def test_a_dense_layer_sends_the_shorter_of_its_input_and_its_sums():
    def split(features):
        model = pt.sequential((20, 1), pt.Local(1, 3), pt.Dense(features))
        return pt.plan(model, 4, 512).summary()["layers"][1]["split"]

    assert (split(5), split(500)) == ("inputs", "outputs")


@pytest.mark.parametrize("devices", [8, 64])
def test_layers_with_few_sites_are_split_by_features(devices):
    plan = pt.plan(all_tnn.model, devices, 64)
    layers = {layer["name"]: layer for layer in plan.summary()["layers"]}
    assert (layers["local_1"]["split"], layers["local_5"]["split"]) == ("outputs", "features")
    for name in ("local_2", "local_3", "local_4", "local_5"):
        assert (
            np.bincount(plan.owners(name).ravel()).max() <= 1.1 * plan.owners(name).size / devices
        )


def test_more_devices_need_less_memory_and_time():
    model = pt.sequential((300, 300, 1), pt.Local(1, 9), pt.Local(1, 9), pt.Dense(1))
    one, many = (pt.plan(model, n, 64, hardware="cpu,devices_per_host=1").summary() for n in (1, 6))
    assert len(many["memory_bytes"]) == 6
    assert 4 * model.num_parameters / 6 < many["memory_bytes"][0] < one["memory_bytes"][0] / 3
    assert 0 < many["step_seconds"] < one["step_seconds"] / 3
    assert one["parameters"] == model.num_parameters


MODEL = two_layers((2, 3), 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 0}, "devices is 0"),
        ({"devices": 10**9}, "devices is 1,000,000,000; the limit is 65,536"),
        ({"batch_size": 1.5}, "batch_size is 1.5"),
        ({"model": "fashion"}, r"model is 'fashion'; build one with pt\.sequential"),
        (
            {"model": (MODEL, {"a": {"kernel": np.zeros(900)}})},
            r"^model is \(.{,150}\); .* the first result of pt\.from_keras",
        ),
        ({"model": two_layers((10**6, 10**6), 3)}, "sites in 'x' is 1,000,000,000,000; the limit"),
        ({"model": pt.sequential((9000, 9000, 1), *[pt.Local(1, 3)] * 12)}, "in all layers is"),
        (
            {"model": two_layers((600, 600), 501), "devices": 4096},
            "would read about .* sites of .*the limit is 400,000,000",
        ),
        (
            {
                "model": two_layers((600, 600), 501),
                "devices": 4096,
                "hardware": "h100,devices_per_host=1",
            },
            "would read about",
        ),
        ({"owners": {"a": [[0, 1], [0]]}}, r"owners\['a'\] has rows of unequal lengths"),
        ({"hardware": "abacus"}, "hardware: 'abacus' is unknown"),
        ({"dtype": "int8"}, "dtype: 'int8' is unknown"),
        ({"owners": {"c": 0}}, "owners: 'c' is unknown; use one of 'a', 'b'"),
        ({"owners": {"a": np.zeros((3, 2), int)}}, r"has shape \(3, 2\).*grid is \(2, 3\)"),
        ({"owners": {"a": np.zeros((2, 3))}}, "has the type float64"),
        (
            {"owners": {"a": np.full((2, 3), 2)}},
            r"owners\['a'\] names device 2; use devices 0 to 1",
        ),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        pt.plan(**{"model": MODEL, "devices": 2, "batch_size": 1, **options})
