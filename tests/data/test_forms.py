"""Data as users bring it gives the batches of a clean file, or a refusal that names the cause."""

import io
import pickle
import re
import zipfile
from pathlib import Path

import h5py
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from cases import network
from scipy import sparse

import partition as pt
from partition.data import Batches, Examples, Labels, Position, open_data

MODEL = pt.sequential((4, 3, 2), pt.Local(2, 3), pt.Dense(3))
RNG = np.random.default_rng(0)
X, Y = RNG.integers(200, size=(40, 4, 3, 2)).astype(np.float32), RNG.integers(3, size=40)


def examples(data):
    source = open_data(data, "data")["train"]
    return Examples(source, MODEL.dataflow, "data", Labels("classes", (3,)))


def epoch(data):
    batches = Batches(examples(data), 16, seed=0)
    return [batches[at].arrays for at in batches.ahead(Position())]


def npz(folder, arrays):
    np.savez(folder / "my sét.npz", **arrays)
    return folder / "my sét.npz"


def npy(folder, arrays):
    (folder := folder / "my sét").mkdir()
    for name, array in arrays.items():
        np.save(folder / name, array)
    return folder


def hdf5(folder, arrays):
    with h5py.File(folder / "my sét.h5", "w") as file:
        file.update(arrays)
    return folder / "my sét.h5"


def open_hdf5(folder, arrays):
    return h5py.File(hdf5(folder, arrays))


def hdf5_pair(folder, arrays):
    return tuple(map(open_hdf5(folder, arrays).get, arrays))


HOLDERS = pytest.mark.parametrize("hold", [npz, npy, hdf5, open_hdf5, hdf5_pair])
FORMS = {
    "float64": {"x_train": X.astype(float), "y_train": Y},
    "big-endian": {"x_train": X.astype(">f4"), "y_train": Y.astype(">i2")},
    "Fortran": {"x_train": np.asfortranarray(X), "y_train": Y},
    "bytes": {"x_train": X.astype(np.uint8), "y_train": Y.astype(np.uint8)},
    "column": {"x_train": X, "y_train": Y[:, None]},
    "whole floats": {"x_train": X, "y_train": Y.astype(float)},
    "one-hot": {"x_train": X, "y_train": np.eye(3)[Y]},
    "one-hot booleans": {"x_train": X, "y_train": np.eye(3, dtype=bool)[Y]},
    "capital X": {"X_train": X, "y_train": Y},
    "capitals": {"X_train": X, "Y_train": Y},
}


@HOLDERS
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_batches(form, hold, tmp_path):
    for found, clean in zip(epoch(hold(tmp_path, FORMS[form])), epoch((X, Y)), strict=True):
        assert found.keys() == clean.keys()
        assert found["x"].dtype == (np.uint8 if form == "bytes" else np.float32)
        np.testing.assert_array_equal(found["x"], clean["x"])
        np.testing.assert_array_equal(found["y"], clean["y"], strict=True)


def test_an_own_loss_gets_its_arrays_by_their_own_names():
    source = open_data({"x": X, "X": Y, "Y": Y}, "data")["train"]
    assert list(Examples(source, MODEL.dataflow, "data", None)[np.arange(2)]) == [
        "x",
        "X",
        "Y",
    ]


def test_a_series_is_read_by_position():
    found = examples((X, pd.Series(Y, index=np.arange(40)[::-1])))[np.arange(9)]
    np.testing.assert_array_equal(found["y"], Y[:9])


@HOLDERS
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, np.r_[Y[:-1], 3], "the value 3 in example 39"),
        (X, Y[1:], "lengths {'x': 40, 'y': 39}"),
        (X[:0], Y[:0], "is empty"),
        (np.moveaxis(X, -1, 1), Y, r"shape \(40, 2, 4, 3\).*np.moveaxis\(x, 1, -1\)"),
        (X, Y.astype("S1"), r"'y' has the type \|S1"),
    ],
)
def test_what_is_refused_before_any_batch(hold, x, y, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        examples(hold(tmp_path, {"x_train": x, "y_train": y}))


@HOLDERS
def test_a_nan_is_named_by_its_example(hold, tmp_path):
    x = X.copy()
    x[37, 1, 2, 0] = np.nan
    with pytest.raises(ValueError, match="'x' has the value nan in example 37"):
        epoch(hold(tmp_path, {"x_train": x, "y_train": Y}))


@pytest.mark.parametrize("hold", [npz, npy, hdf5])
def test_a_truncated_file(hold, tmp_path):
    path = hold(tmp_path, {"x_train": X, "y_train": Y})
    file = path / "x_train.npy" if path.is_dir() else path
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{file.name} cannot be read"):
        examples(path)


@pytest.mark.parametrize("rows", [41, 10**13])
@pytest.mark.parametrize("zipped", [False, True])
def test_a_header_that_promises_more_than_the_file_holds(rows, zipped, tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, 4, 3, 2)}
    np.lib.format.write_array_header_1_0(start := io.BytesIO(), header)
    (tmp_path / "x_train.npy").write_bytes(start.getvalue() + X.tobytes())
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.write(tmp_path / "x_train.npy", "x_train.npy")
    with pytest.raises(ValueError, match=f"promises {rows * 96:,} bytes.*holds 3,840"):
        examples(tmp_path / "a.npz" if zipped else tmp_path)


@pytest.mark.parametrize("hold", [npz, npy])
def test_pickled_arrays(hold, tmp_path):
    with pytest.raises(ValueError, match=r"cannot be read.*pickled"):
        examples(hold(tmp_path, {"x_train": np.array([{}]), "y_train": Y[:1]}))


def test_a_group_in_place_of_an_array(tmp_path):
    with pytest.raises(ValueError, match="'x_train' is a group"):
        examples(hdf5(tmp_path, {"x_train/images": X, "y_train": Y}))


def test_a_stored_array_is_never_read_whole(tmp_path):
    with h5py.File(tmp_path / "huge.h5", "w") as file:  # 1 TB, of which nothing is written
        file.create_dataset("x_train", (10**6, 512, 512), "f4", chunks=(1, 512, 512))
        file["y_train"] = np.arange(10**6) % 3
    source = open_data(tmp_path / "huge.h5", "data")["train"]
    graph = pt.sequential((512, 512, 1), pt.Dense(3)).dataflow
    found = Examples(pickle.loads(pickle.dumps(source)), graph, "data", Labels("classes", (3,)))
    batch = found[np.array([4, 999_999])]
    assert (batch["x"].shape, batch["y"].tolist()) == ((2, 512, 512, 1), [1, 0])


@pytest.mark.parametrize("hold", [npy, hdf5])
@pytest.mark.parametrize("order", "CF")
def test_a_mapped_file_does_not_stay_in_the_process(hold, order, tmp_path):
    def mapped_bytes():
        pattern = rf"{re.escape(str(tmp_path))}.*?Rss: +(\d+)"
        return 1024 * int(re.search(pattern, Path("/proc/self/smaps").read_text(), re.S)[1])

    path = hold(tmp_path, {"x_train": np.ones((2000, 100_000), np.uint8, order)})
    source = open_data(path, "data")["train"]
    for indices in np.random.default_rng(0).permutation(2000).reshape(10, -1):
        assert source[np.sort(indices)]["x"].all()
        assert mapped_bytes() < 5e6
    assert source.arrays["x"].all() and mapped_bytes() > 150e6  # as it would be, left alone


def test_views_of_a_large_mapping_give_their_own_rows(tmp_path):
    rng = np.random.default_rng(0)
    np.save(tmp_path / "x.npy", x := rng.integers(1 << 15, size=(3001, 30_011), dtype=np.int16))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for view in np.s_[:], np.s_[77:], np.s_[::-1], np.s_[::2], np.s_[:, 5:], np.s_[..., None]:
        source, last = open_data(mapped[view], "data")["train"], len(x[view]) - 1
        for indices in [], [0, 1, 2, 9, last - 1, last], np.unique(rng.integers(last, size=99)):
            indices = np.array(indices, int)
            np.testing.assert_array_equal(source[indices]["x"], x[view][indices], strict=True)


@pytest.mark.parametrize("userblock", [None, 1024])
def test_hdf5_datasets_of_every_layout_read_as_h5py_reads_them(userblock, tmp_path):
    values = np.arange(120).reshape(40, 3)
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["before"], file["x"] = -values, values
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=userblock) as file:
        file["plain_train"], file["flags_train"] = values.astype(">f2"), values > 9
        file["linked_train"] = h5py.ExternalLink("other.h5", "x")
        file.create_dataset("zipped_train", data=values, compression="gzip")
        file.create_dataset("unwritten_train", (40, 3), "i4", fillvalue=7)
        file.create_dataset("outside_train", data=values, external=str(tmp_path / "raw"))
        layout = h5py.VirtualLayout((40, 3), values.dtype)
        layout[:] = h5py.VirtualSource(tmp_path / "other.h5", "x", (40, 3))
        file.create_virtual_dataset("virtual_train", layout)
        narrow = h5py.h5t.STD_U16LE.copy()  # as from a camera of 12 bits
        narrow.set_precision(12)
        narrow.set_offset(4)
        file.create_dataset("narrow_train", (40, 3), h5py.Datatype(narrow))[:] = values
        expected = {name.removesuffix("_train"): x[3:9] for name, x in file.items()}
    found = open_data(tmp_path / "a.h5", "data")["train"][np.arange(3, 9)]
    np.testing.assert_equal(found, expected)


def test_changes_to_a_private_mapping_are_kept(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((1000, 100_000), np.uint8))
    x = np.load(tmp_path / "x.npy", mmap_mode="c")
    x[0] = 1
    source = open_data(x, "data")["train"]
    assert all(source[np.arange(1000)]["x"][0].all() for _ in range(2))


def test_data_sorted_by_label_trains_as_well():
    from partition.models import digits

    halves = {k: v[np.arange(len(v))] for k, v in open_data("digits", "data").items()}
    order = np.argsort(halves["train"]["y"], kind="stable")
    first, second = (
        pt.train(digits.model, data, epochs=12, batch_size=32, test_data=halves["test"])
        for data in (halves["train"], {k: v[order] for k, v in halves["train"].items()})
    )
    assert second.summary["test_accuracy"] > first.summary["test_accuracy"] - 0.01 > 0.95


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((sparse.csr_array(np.eye(40)), Y), "'x' is a sparse matrix; give its toarray"),
        ({"x": [[1], [1, 2]], "y": [0, 1]}, "'x' is no array"),
        (
            {"x": X, "y": Y, "id": np.arange(40) << 27},
            "'id' has the value 2147483648 in example 16",
        ),
        ((X.astype(float) + 1e300, Y), r"the value 1e\+300 in example 0"),
        (pd.DataFrame(np.ones((4, 3))), r"has the arrays \['x'\]; add 'y'"),
    ],
)
def test_other_mistakes_in_arrays(data, message):
    with pytest.raises(ValueError, match=message):
        examples(data)


def test_a_jax_array_and_a_files_names_in_a_dict():
    assert len(open_data(jnp.asarray(X), "data")["train"][np.arange(3)]["x"]) == 3
    assert list(open_data({"snps_test": X, "y_test": Y}, "data")) == ["test"]


def test_a_lone_input_has_one_shape_under_both_names():
    x = pt.Input((4, 3, 1), "image")
    source, graph = open_data(X[..., 0], "data")["train"], pt.Model(x, pt.Dense(1)(x)).dataflow
    batch = Examples(source, graph, "data", None)[np.arange(2)]
    assert batch["x"].shape == batch["image"].shape == (2, 4, 3, 1)


def test_damage_inside_an_hdf5_file(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x_train", data=X, chunks=(1, 4, 3, 2), compression="gzip")
        file["y_train"], start = Y, x.id.get_chunk_info(20).byte_offset
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(20))
    with pytest.raises(ValueError, match=r"a.h5 \(train\): 'x' cannot be read somewhere in"):
        epoch(path)
    with h5py.File(path := tmp_path / "b.h5", "w") as file:
        file["x_train"] = h5py.ExternalLink("nowhere.h5", "x")
    with pytest.raises(ValueError, match=r"b\.h5 cannot be read"):
        examples(path)


def test_a_network_predicts_from_hdf5_without_the_last_axis(tmp_path):
    net = network(pt.plan(pt.sequential((4, 3, 1), pt.Dense(2)), 1, 16))
    with open_hdf5(tmp_path, {"x": X[..., 0]}) as file:
        np.testing.assert_array_equal(net.predict(file["x"]), net.predict(X[..., :1]))
