"""The flags for data and graphs as users have them."""

import json
import re

import h5py
import numpy as np
import pytest
from partition.models import connectome, gcn
from scipy import sparse
from sklearn.metrics import r2_score, roc_auc_score

import partition as pt

RNG = np.random.default_rng(0)
X = RNG.standard_normal((60, 8, 1), np.float32)
Y = (X[:, 0, 0] + RNG.standard_normal(60) > 0.5).astype(int)
MODEL = """import partition as pt
model = pt.sequential((8, 1), pt.Local(2, 3, name="file"), pt.Dense(2))"""
NAMES = "--dataset x_train=a/images --dataset y_train=/a/labels"


@pytest.fixture
def files(tmp_path):
    (tmp_path / "m.py").write_text(MODEL)
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file.update({"a/images": X[:40], "a/labels": Y[:40], "b": X[40:], "y_val": Y[40:]})
    (tmp_path / "g.csv").write_text("pre,post,n\nb,a,2\nc,b,-1\na,c,3\nc,d,1\n")
    (tmp_path / "cells.txt").write_text("\ufeffd\r\nc\r\nb\r\na\r\ne\r\n\r\n", "utf-8")


def test_the_flags_train_as_the_arguments_do(partition, files, tmp_path):
    flags = "--metrics auc,accuracy --patience 2 --class-weight 1,3 --ignore-label -1 --no-verbose"
    status, out, err = partition(
        f"train m.py --data d.h5 {NAMES} --dataset x_val=b {flags} --epochs 4 --out r"
    )
    assert (status, err) == (0, "")
    net = pt.load("r")
    options = {"validation_data": (X[40:], Y[40:]), "patience": 2, "class_weight": [1, 3]}
    run = pt.train(net.plan.model, (X[:40], Y[:40]), epochs=4, **options)
    z = net.predict(X[40:])
    np.testing.assert_allclose(z, run.network.predict(X[40:]), atol=1e-6)
    auc = roc_auc_score(Y[40:], z[:, 1] - z[:, 0])
    assert f"auc {auc:.4f}, loss {run.summary['validation_loss']:#.4g} at epoch" in out

    own = "--data d.h5 --dataset x=b --dataset y=y_val"
    found = json.loads(partition(f"evaluate r {own} --metrics auc --json")[1])
    assert found == {"train_auc": pytest.approx(auc), "examples": 20}
    assert partition(f"predict r {own} --outputs file --out h.npy")[0] == 0
    assert partition(f"predict r {own} --outputs file,dense_0 --out both.npz")[0] == 0
    hidden = pt.load("r", outputs="file").predict(X[40:])
    with np.load("both.npz") as both:
        for got, expected in [
            (np.load("h.npy"), hidden),
            (both["file"], hidden),
            (both["dense_0"], z),
        ]:
            np.testing.assert_allclose(got, expected, atol=1e-6)
    assert "end it in .npz" in partition(f"predict r {own} --outputs file,dense_0 --out y.npy")[2]


def test_a_connectome_is_built_on_an_edge_list_in_the_order_of_its_sites(partition, files):
    np.savez("c.npz", x_train=RNG.random((8, 3, 5)), y_train=np.arange(8) % 4)
    graph = "--graph g.csv --columns pre,post,n --sites cells.txt"
    status, _, err = partition(f"train connectome {graph} --data c.npz --epochs 1 --out r")
    assert status == 0, err
    wiring = sparse.csr_array(([2.0, -1, 3, 1], ([3, 2, 1, 0], [2, 1, 3, 1])), (5, 5))
    model = pt.load("r").plan.model
    assert model == connectome.build(wiring, steps=3, classes=4).with_site_names(
        {"current": [*"dcbae"]}
    )


def test_some_sites_of_one_graph_are_classified(partition, files):
    np.savez("n.npz", x_train=RNG.random((1, 4, 3)), y_train=[[0, 9, 2, 9]])
    graph = "--graph g.csv --columns pre,post --undirected --set hidden=[5,6]"
    status, _, err = partition(
        f"train gcn {graph} --data n.npz --ignore-label 9 --epochs 1 --out r"
    )
    assert status == 0 and "sorted as text, from 'a' to 'd'" in err
    links = np.array([[0, 1, 1, 0], [1, 0, 1, 0], [1, 1, 0, 1], [0, 0, 1, 0]])
    expected = gcn.build(links, features=3, classes=3, hidden=[5, 6])
    assert pt.load("r").plan.model == expected.with_site_names({"x": [*"abcd"]})
    wider = f"train gcn {graph.replace('6', '7')} --data n.npz --ignore-label 9 --out r --resume"
    status, _, err = partition(wider)
    assert status == 2 and "features=6" in err and "the same --graph and --set" in err


def test_a_zoo_model_is_verified_on_the_given_graph(partition, files, monkeypatch):
    plans = []
    monkeypatch.setattr("partition.verification.checks", lambda plan, _: plans.append(plan) or [])
    graph = "--graph g.csv --columns pre,post --set hidden=[5] --devices 2"
    assert partition(f"plan gcn {graph} --no-advice --save p.json")[0] == 0
    assert partition(f"verify gcn {graph}")[0] == 0
    assert plans == [pt.Plan.load("p.json")]


@pytest.mark.slow
def test_a_mesh_model_takes_places_and_is_scored_by_r2(partition, tmp_path):
    (tmp_path / "m.graph").write_text("4 3\n2\n1 3\n2 4\n3\n")
    x = RNG.random((4, 4, 2), np.float32)
    np.savez("f.npz", x_train=x, y_train=x[..., 0], x_test=x, y_test=x[..., 0])
    np.save("xy.npy", RNG.random((4, 2)))
    sizes = "--set blocks=1 --set width=4 --set places=xy.npy --devices 2 --epochs 1"
    _, out, _ = partition(
        f"train meshgraphnet --graph m.graph --data f.npz {sizes} --metrics r2 --out r"
    )
    assert f"test r2 {r2_score(x[..., 0].ravel(), pt.load('r').predict(x).ravel()):.4f}" in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train m.py --data d.h5 --dataset x=a/imagse", "did you mean 'a/images'"),
        ("train m.py --data d.h5 --dataset x=a --dataset y=b", "is a group"),
        ("train m.py --data d.h5 --dataset images", "as in --dataset x_train=images"),
        ("train m.py --data digits --class-weight heavy", "give balanced, or a number"),
        ("train m.py --data digits --graph g.csv", "--graph is for a zoo model"),
        ("train deepface --data digits --graph g.csv", "deepface is on no graph"),
        ("train digits --data digits --set size=3", "has one size only"),
        ("train gcn --data digits --set hidden=[3]", "add --graph FILE"),
        ("train gcn --data digits --graph g.csv --set hiden=3", "did you mean 'hidden'"),
        ("train gcn --data digits --graph g.csv --columns pre", "give two or three"),
        ("train gcn --data digits --graph g.csv --columns pre,post", "but g.csv has 4 sites"),
        ("plan gcn --graph g.csv --columns pre,post --set hidden=3", "with --set hidden=3"),
    ],
)
def test_mistakes(partition, files, line, message):
    status, _, err = partition(line + " --out r" * line.startswith("train"))
    assert status == 2 and message in err


def test_named_datasets_come_before_a_files_own(partition, files):
    np.savez("s.npz", x_train=X, y_train=Y, x_test=X[:2], y_test=Y[:2], new=X[:7], truth=Y[:7])
    np.savez("v.npz", x_val=X, y_val=Y)
    named = "--data s.npz --dataset x=new --dataset y=truth"
    assert partition(f"train m.py {named} --validation-data v.npz --epochs 1 --out r")[0] == 0
    assert re.fullmatch(r"accuracy \S+ on 7 examples\n", partition(f"evaluate r {named}")[1])
    assert "(7, 2)" in partition("predict r --data s.npz --dataset x=new --out y.npy")[1]


@pytest.mark.slow
def test_lazy_is_a_flag(partition, tmp_path):
    source = "import partition as pt\nx = pt.Input((9,), sparse=True)\n"
    (tmp_path / "wide.py").write_text(source + "model = pt.Model(x, pt.Dense(1, name='w')(x))")
    (tmp_path / "train.svm").write_text("1 0:1 3:1\n-1 0:1 4:1\n")
    command = "train wide.py --data train.svm --loss binary_cross_entropy --optimizer adamw"
    kernels = []
    for out in ("a --epochs 1 --lazy", "b --epochs 50 --lazy", "c --epochs 50"):
        assert partition(f"{command} --out {out}")[0] == 0
        kernels.append(pt.load(out[0]).get_weights()["w"]["kernel"][8])  # which is never touched
    assert kernels[0] == kernels[1] != kernels[2]
    refused = partition("train wide.py --data train.svm --out d --strategy sandblaster --lazy")
    assert "takes no --lazy" in refused[2]


@pytest.mark.slow
def test_several_outputs_are_trained_and_evaluated_by_name(partition, tmp_path):
    source = "import partition as pt\nx = pt.Input((8, 1))\n"
    (tmp_path / "two.py").write_text(
        source + "model = pt.Model(x, {k: pt.Dense(1)(x) for k in 'ab'})"
    )
    np.savez("d.npz", x_train=X, a_train=Y, b_train=1 - Y)
    assert partition("train two.py --data d.npz --loss binary_cross_entropy --out r")[0] == 0
    found = json.loads(partition("evaluate r --data d.npz --metrics auc --json")[1])
    assert found["train_b_auc"] == pytest.approx(roc_auc_score(1 - Y, pt.load("r").predict(X)["b"]))


WIDE = """import partition as pt
x = pt.Input((9,), sparse=True)
model = pt.Model(x, pt.Dense(1, name="w")(x))
"""


def test_a_network_remembers_where_its_ids_start(partition, tmp_path):
    (tmp_path / "wide.py").write_text(WIDE)
    (tmp_path / "zero.svm").write_text("1 0:1 3:1\n-1 0:1 4:1\n")
    (tmp_path / "a9a").write_text("1 3:1\n-1 4:1\n")
    train = "train wide.py --loss binary_cross_entropy --out r --resume --data"
    assert partition(f"{train} zero.svm --epochs 1")[0] == 0
    assert "ids that start at 0, and those of this data do not" in partition(f"{train} a9a")[2]
    (tmp_path / "r/summary.json").unlink()  # as after an interruption
    (net := pt.load("r")).save("saved")
    expected = net.predict(sparse.eye_array(9).tocsr()[[3, 4]])
    for folder in ("r", "saved"):
        assert partition(f"predict {folder} --data a9a --out {folder}.npy")[0] == 0
        assert np.array_equal(np.load(f"{folder}.npy"), expected)

    options = {"loss": "binary_cross_entropy", "epochs": 1, "weights": net.get_weights()}
    tuned = pt.train(net.plan.model, "a9a", **options).network.get_weights()["w"]["kernel"]
    assert np.flatnonzero(tuned != options["weights"]["w"]["kernel"]).tolist() == [3, 4]
    with pytest.raises(ValueError, match="does not show where its ids start"):
        pt.train(net.plan.model.with_numbering(None), "a9a", **options)
