import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
from cases import tiered
from scipy import sparse

import partition as pt
from partition.ir import feature_groups
from partition.planning.cut import cutter, hypergraphs, propagation
from partition.planning.cut import graphs as graph_cuts


def matrix(rows, columns, shape):
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)


def lattice(side, seed=0):
    """Five-point neighbours on a square, numbered at random; and each site's place on it."""
    line = sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(side, side))
    places = np.random.default_rng(seed).permutation(side * side)
    return sparse.csr_array(sparse.kronsum(line, line))[places][:, places], places


def halo(mask, above, below):
    """The pairs of an input site and another device that reads it."""
    rows, columns = mask.nonzero()
    return len({(j, below[i]) for i, j in zip(rows, columns, strict=True) if below[i] != above[j]})


def owners(plan, name):
    return plan.owners(name)[..., 0].ravel()


def imbalance(plan):
    return max(layer["imbalance"] for layer in plan.summary()["layers"])


def cut_in_groups(monkeypatch, group, quick):
    """Treats a small graph as a large one on many devices."""
    monkeypatch.setattr(hypergraphs, "_MOST_AT_ONCE", group)
    monkeypatch.setattr(hypergraphs, "_GROUP", group)
    if quick:
        monkeypatch.setattr(hypergraphs, "_QUALITY_EFFORT", 0)


@pytest.mark.parametrize("tiles", [2, 3])
def test_a_shuffled_lattice_is_cut_as_well_as_by_its_hidden_tiles(tiles):
    mask, places = lattice(36)
    x = pt.Input((36 * 36, 1))
    y = pt.Sparse(1, mask, name="a")(x)
    z = pt.Add(name="sum")(y, pt.Sparse(1, mask, name="b")(pt.Activation("relu")(y)))
    plan = pt.plan(pt.Model(x, pt.Dense(1)(z)), tiles**2, 1)
    hidden = places // 36 * tiles // 36 * tiles + places % 36 * tiles // 36
    found = halo(mask, owners(plan, "a"), owners(plan, "b"))
    assert found <= 1.05 * halo(mask, hidden, hidden)
    assert [x["needed_bytes"] for x in plan.summary()["layers"][:-1]] == [0, 0, 8 * found, 0]
    assert imbalance(plan) <= 1.05


def test_snps_genes_and_pathways_find_their_planted_modules():
    rng = np.random.default_rng(0)
    gene, module = rng.permutation(4000) % 400, rng.permutation(400) % 8
    members = [rng.choice(np.flatnonzero(module == p % 8), 20, replace=False) for p in range(64)]
    model = pt.sequential(
        (4000, 1),
        pt.Local(2, 1),
        pt.Sparse(1, matrix(gene, np.arange(4000), (400, 4000))),
        pt.Sparse(1, matrix(rng.permutation(64).repeat(20), np.concatenate(members), (64, 400))),
        pt.Dense(1),
    )
    plan = pt.plan(model, 4, 1)
    assert [layer["needed_bytes"] for layer in plan.summary()["layers"][:-1]] == [0, 0, 0]
    assert imbalance(plan) <= 1.05


@pytest.mark.parametrize("pinned", [False, True])
def test_graphs_after_a_grid_lie_beneath_it(pinned):
    mask, places = lattice(24)
    sampled = matrix(np.arange(576), places, (576, 576))
    layers = pt.Local(1, 3, name="a"), pt.Sparse(1, sampled, name="b"), pt.Sparse(1, mask, name="c")
    stripes = {"a": np.arange(576).reshape(24, 24) % 24 // 6} if pinned else None
    plan = pt.plan(pt.sequential((24, 24, 1), *layers), 4, 1, owners=stripes)
    a, b, c = (owners(plan, name) for name in "abc")
    assert halo(sampled, a, b) + halo(mask, b, c) <= 1.1 * halo(mask, a[places], a[places])


def test_layers_that_share_owners_are_each_balanced():
    """Most connections are in one corner, and a dense layer reads every site alike."""
    mask, places = lattice(30)
    corner = sparse.diags_array((places < 150) * 1.0)
    mask = mask + corner @ abs(mask) @ abs(mask) @ abs(mask) * 100
    model = pt.sequential((900, 1), pt.Sparse(1, mask), pt.Sparse(1, mask), pt.Dense(1))
    assert imbalance(pt.plan(model, 4, 1)) <= 1.05


@pytest.mark.parametrize("seed", range(12))
def test_hubs_and_sites_that_nothing_reads_get_owners(seed):
    rng = np.random.default_rng(seed)
    devices = int(rng.integers(2, 12))
    sizes = devices + rng.choice([-1, 1, 10, 200], 4)
    masks = [
        sparse.csr_array(rng.random((m, n)) < rng.pareto(1.5, (m, 1)) / n)
        for n, m in pairwise(sizes)
    ]
    layers = [pt.Sparse(1, mask, name=name) for name, mask in zip("abc", masks, strict=True)]
    plan = pt.plan(pt.sequential((int(sizes[0]), 1), *layers), devices, 1)
    plan = pt.plan(plan.model, devices, 1, owners={name: owners(plan, name) for name in "abc"})
    expected = 8 * halo(masks[1], owners(plan, "a"), owners(plan, "b"))
    assert plan.summary()["layers"][1]["needed_bytes"] == expected


@pytest.mark.parametrize("anchored", [False, True])
@pytest.mark.parametrize("quick", tiered([False, True], [True]))
def test_a_cut_in_groups_is_nearly_as_good_as_one_at_once(anchored, quick, monkeypatch):
    mask, places = lattice(60)
    sampled = matrix(np.arange(3600), places, (3600, 3600))
    start = [pt.Local(1, 3), pt.Sparse(1, sampled)] if anchored else [pt.Sparse(1, mask)]
    model = pt.sequential((60, 60, 1) if anchored else (3600, 1), *start, pt.Sparse(1, mask))
    at_once = pt.plan(model, 16, 1)
    cut_in_groups(monkeypatch, 4, quick)
    in_groups = pt.plan(model, 16, 1)
    assert in_groups != at_once
    assert in_groups.summary()["needed_bytes"] <= 1.15 * at_once.summary()["needed_bytes"]
    assert imbalance(in_groups) <= 1.05


def test_a_hub_may_fill_a_group_of_devices(monkeypatch):
    cut_in_groups(monkeypatch, 3, quick=False)
    mask = sparse.eye_array(12, 400, format="lil")
    mask[0] = 1
    plan = pt.plan(pt.sequential((400, 1), pt.Sparse(1, mask, name="a")), 10, 1)
    hub, *others = owners(plan, "a")
    assert hub not in others
    assert set(others) <= set(range(10))


@pytest.mark.parametrize("in_groups", tiered([False, True], [True]))
def test_the_plan_depends_on_neither_the_threads_nor_the_process(in_groups, tmp_path, monkeypatch):
    mask = lattice(40)[0]
    model = pt.sequential((1600, 1), pt.Sparse(1, mask), pt.Sparse(1, mask[::2]), pt.Dense(1))
    plan = pt.plan(model, 6, 1)
    plan.save(tmp_path / "plan.json")
    code = (
        "import partition as pt; p = pt.Plan.load('plan.json'); assert p == pt.plan(p.model, 6, 1)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=300)
    if in_groups:
        cut_in_groups(monkeypatch, 2, quick=True)
        plan = pt.plan(model, 6, 1)
    for threads in (1, 5):
        change = f"import os; os.cpu_count = lambda: {threads}"
        run = f"import runpy; runpy.run_path({cutter.__file__!r}, run_name='__main__')"
        (tmp_path / "cutter.py").write_text(f"{change}\n{run}")
        with monkeypatch.context() as patch:
            patch.setattr(cutter, "__file__", str(tmp_path / "cutter.py"))
            assert pt.plan(model, 6, 1) == plan


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("import time; time.sleep(60)", "no result after 1 s"),
        ("raise MemoryError", "status 1: MemoryError"),
    ],
)
def test_a_partitioner_that_hangs_or_dies_is_reported(program, message, tmp_path, monkeypatch):
    (tmp_path / "cutter.py").write_text(program)
    monkeypatch.setattr(cutter, "__file__", str(tmp_path / "cutter.py"))
    monkeypatch.setattr(hypergraphs, "_DEADLINE", 1 if "sleep" in program else 60)
    model = pt.sequential((16, 1), pt.Sparse(1, lattice(4)[0], name="a"))
    with pytest.raises(
        ValueError, match=f"could not cut layer 'a' for 2 devices.*{message}.*owners="
    ):
        pt.plan(model, 2, 1)


def test_too_many_connections_are_refused_unless_pinned(monkeypatch):
    monkeypatch.setattr(graph_cuts, "MOST_CONNECTIONS", 60)
    model = pt.sequential((16, 1), pt.Sparse(1, lattice(4)[0], name="a"))
    with pytest.raises(ValueError, match="have 64 connections to cut; the limit is 60"):
        pt.plan(model, 2, 1)
    assert pt.plan(model, 2, 1, owners={"a": np.arange(16) // 8}).owners("a").sum() == 8


def test_sites_without_connections_go_to_devices_that_exist():
    mask = sparse.csr_array(np.array([[1, 1], [0, 0]]))
    plan = pt.plan(pt.sequential((2, 1), pt.Sparse(4, mask, name="a")), 4, 1)
    assert plan.owners("a").tolist() == [[0, 1, 2, 3], [3, 3, 3, 3]]


def test_groups_of_features_do_not_copy_a_graph_without_limit(monkeypatch):
    model = pt.sequential((50, 1), pt.Sparse(16, sparse.csr_array(np.ones((1, 50))), name="a"))
    assert pt.plan(model, 16, 1).summary()["layers"][0]["split"] == "features"
    monkeypatch.setattr(feature_groups, "MOST_COPIED", 200)
    assert pt.plan(model, 16, 1).summary()["layers"][0]["split"] == "connections"


def test_a_hubs_connections_are_divided():
    leaves, sites = np.arange(1, 5000), np.arange(5000)
    star = matrix(np.r_[leaves * 0, leaves, sites], np.r_[leaves, leaves * 0, sites], (5000, 5000))
    plan = pt.plan(pt.sequential((5000, 1), *[pt.Sparse(1, star)] * 2), 32, 8)
    summary = plan.summary()
    assert {layer["split"] for layer in summary["layers"]} == {"connections"}
    assert imbalance(plan) <= 1.25
    assert summary["memory"]["weights"] * 32 <= 1.3 * 4 * summary["parameters"]


def test_a_large_graph_goes_to_mt_kahypar_only_if_it_has_structure(monkeypatch):
    monkeypatch.setattr(propagation, "_LARGE", 0)
    calls, solve = [], hypergraphs._solve
    monkeypatch.setattr(hypergraphs, "_solve", lambda *given: calls.append(1) or solve(*given))

    def planned(mask):
        layers = (pt.Sparse(1, mask, name=name) for name in "ab")
        return pt.plan(pt.sequential((mask.shape[0], 1), *layers), 4, 1)

    rng = np.random.default_rng(0)
    mask = matrix(*rng.integers(4000, size=(2, 16000)), (4000, 4000))
    plan, chance = planned(mask), rng.integers(4, size=4000)
    assert not calls
    assert halo(mask, owners(plan, "a"), owners(plan, "b")) < 0.65 * halo(mask, chance, chance)
    assert imbalance(plan) <= 1.05
    assert planned(mask) == plan
    planned(lattice(20)[0])
    assert calls


@pytest.mark.parametrize("seed", tiered(range(8), range(3), []))
def test_the_quick_cut_takes_any_graph(seed, monkeypatch):
    for name in ("_LARGE", "_STRUCTURED", "_ENOUGH_SITES"):
        monkeypatch.setattr(propagation, name, 0)
    monkeypatch.setattr(propagation, "_LEAST_SITES", 4)
    test_hubs_and_sites_that_nothing_reads_get_owners(seed)
