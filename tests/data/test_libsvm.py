"""LIBSVM files, as people write them."""

import pickle

import numpy as np
import pytest
from fresh import python

import partition as pt
from partition.data import Examples, Labels, libsvm, open_data
from partition.dsl.graph import graph_of

X = np.array([[1.5, 0, 2, 0], [0, 0, 0, 0], [0, -1, 0, 3e-2]], np.float32)
ONE_BASED = "+1 1:1.5 3:2\n-1\n1 2:-1 4:3e-2\n"
FORMS = {
    "plain": ONE_BASED,
    "zero-based": "1 0:1.5 2:2\n0\n1.0 1:-1 3:0.03",
    "windows": "\ufeff" + ONE_BASED.replace("\n", " \r\n").replace(" 3", "\t3"),
    "comments": "# née\n\n+1 qid:7 1:1.5 3:2 # one\n  # two\n-1\n\n1 2:-1 4:3e-2#\n\n",
}


def examples(source, width=4, kind="probabilities", sparse=True):
    x = pt.Input((width,), "ids", sparse=sparse)
    return Examples(source, graph_of(pt.Model(x, pt.Dense(1)(x))), "data", Labels(kind, (1,)))


def opened(folder, text, first_id=None, **options):
    (folder / "set.svm").write_bytes(text.encode())
    return examples(open_data(folder / "set.svm", "data", first_id)["train"], **options)


@pytest.fixture(params=["in memory", "in pieces"])
def either_size(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(libsvm, "_KEPT_SHARE", 0)
        monkeypatch.setattr(libsvm, "_PIECE_BYTES", 10)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same(form, tmp_path, either_size):
    found = pickle.loads(pickle.dumps(opened(tmp_path, FORMS[form])))
    for rows in (np.arange(3), np.array([1]), np.array([0, 2])):
        assert np.array_equal(found[rows]["ids"].toarray(), X[rows])
        assert np.array_equal(found[rows]["y"][:, 0], np.array([1, 0, 1])[rows])


def test_a_regression_keeps_its_signs_and_a_dense_input_works(tmp_path):
    batch = opened(tmp_path, ONE_BASED, kind="values", sparse=False)[np.arange(3)]
    assert batch["y"][:, 0].tolist() == [1, -1, 1] and np.array_equal(batch["ids"], X)


def test_files_share_their_first_id(tmp_path, either_size, caplog):
    texts = {"train-b.svm": "0 0:5", "train-a.libsvm": "1 1:4\n1 3:3", "test.svm": "1 2:7"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    train, test = (examples(source) for source in open_data(tmp_path, "data").values())
    assert train[np.arange(3)]["ids"].indices.tolist() == [1, 3, 0]
    assert test[np.arange(1)]["ids"].indices.tolist() == [2]
    alone = [
        opened(tmp_path, "1 2:7", first)[np.arange(1)]["ids"].indices[0] for first in (0, None)
    ]
    assert alone == [2, 1] and caplog.text.count("taken to start at 1") == 1
    for first, wrong in enumerate((4, 0)):  # which would shift all other ids
        with pytest.raises(ValueError, match=rf"example 1 \(line 2\) has the id {wrong}, but"):
            opened(tmp_path, f"1 2:7\n1 {wrong}:7", first)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 5:1", "has the id 5, but the model's input has the ids 1 to 4"),
        ("1 2:nan", "has a NaN"),
        ("inf 2:1", "has a NaN or an infinity"),
        ("1 2", "cannot be read"),
        ("1 3:1 2:1", "cannot be read .*with ids that ascend"),
        ("1 -2:1", "cannot be read"),
        ("yes 2:1", "cannot be read"),
        ("1 99999999999:1", "cannot be read"),
    ],
)
def test_a_fault_names_its_example(line, message, tmp_path, either_size):
    with pytest.raises(ValueError, match=rf"set.svm: example 3 \(line 5\) {message}"):
        opened(tmp_path, f"# head\n{ONE_BASED}{line}\n{ONE_BASED}")


@pytest.mark.slow
def test_the_commands(tmp_path):
    source = "import partition as pt\nx = pt.Input((9,), sparse=True)\n"
    (tmp_path / "wide.py").write_text(source + "model = pt.Model(x, pt.Dense(1)(x))")
    (tmp_path / "train.svm").write_text("1 0:1 3:1\n-1 0:1 4:1\n" * 50)
    (tmp_path / "other.svm").write_text("1 3:1\n-1 4:1\n")  # whose first id only the run knows

    def command(line):
        return python(tmp_path, "-m", "partition", *line.split())

    options = "--loss binary_cross_entropy --optimizer ftrl --learning-rate 1 --l1 0.01 --l2 0.01"
    command(f"train wide.py --data train.svm --out run {options}")
    assert "accuracy 100.00% on 2" in command("evaluate run --data other.svm --dtype int8")
    command("predict run --data other.svm --out y.npy")
    assert np.sign(np.load(tmp_path / "y.npy")).tolist() == [[1], [-1]]
    assert "wrote m.onnx" in command("export run --out m.onnx")
    command("verify wide.py --devices 2")
