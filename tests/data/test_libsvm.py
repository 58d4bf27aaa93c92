"""LIBSVM files, as people write them."""

import bz2
import gzip
import json
import lzma
import pickle

import numpy as np
import pytest
from fresh import python

import partition as pt
from partition.data import Examples, Labels, held_out, libsvm, libsvm_text, open_data

X = np.array([[1.5, 0, 2, 0], [0, 0, 0, 0], [0, -1, 0, 3e-2]], np.float32)
ONE_BASED = "+1 1:1.5 3:2\n-1\n1 2:-1 4:3e-2\n"
FORMS = {
    "plain": ONE_BASED,
    "zero-based": "1 0:1.5 2:2\n0\n1.0 1:-1 3:0.03",
    "windows": "\ufeff" + ONE_BASED.replace("\n", " \r\n").replace(" 3", "\t3"),
    "comments": "# née\n\n+1 qid:7 1:1.5 3:2 # one\n  # two\n-1\n\n1 2:-1 4:3e-2#\n\n",
    "out of order": "+1 qid:7 3:2 1:1.5 # 9:9\n-1\n1 4:3e-2 2:-1\n",
    "1 and 2": "2 1:1.5 3:2\n1\n2 2:-1 4:3e-2\n",
}


def examples(source, width=4, kind="probabilities", sparse=True, outputs=1, ignored=None):
    x = pt.Input((width,), "ids", sparse=sparse)
    labels = kind and Labels(kind, (outputs,), ignored)
    return Examples(source, pt.Model(x, pt.Dense(outputs)(x)).dataflow, "data", labels)


def opened(folder, text, numbering=None, **options):
    (folder / "set.svm").write_bytes(text.encode())
    return examples(open_data(folder / "set.svm", "data", numbering)["train"], **options)


@pytest.fixture(params=["in memory", "in pieces"])
def either_size(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(libsvm, "_KEPT_SHARE", 0)
        monkeypatch.setattr(libsvm_text, "_PIECE_BYTES", 10)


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
    assert alone == [2, 1] and not caplog.text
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
        ("1 3:1 2:1 3:1", "cannot be read .*with ids that differ"),
        ("1,0 2:1", "has 2 labels; give it one"),
        ("2:1", "has 0 labels; give it one"),
        ("1 -2:1", "cannot be read"),
        ("yes 2:1", "cannot be read"),
        ("1 99999999999:1", "cannot be read"),
    ],
)
def test_a_fault_names_its_example(line, message, tmp_path, either_size):
    with pytest.raises(ValueError, match=rf"set.svm: example 3 \(line 5\) {message}"):
        opened(tmp_path, f"# head\n{ONE_BASED}{line}\n{ONE_BASED}")


def everything(found):
    return found[np.arange(len(found))]


def test_an_open_first_id_is_refused_where_a_result_depends_on_it(tmp_path):
    def read(text, *layers, trained=False):
        (path := tmp_path / "set.svm").write_text(text)
        source = held_out(path, "", None, "test")[1] if trained else open_data(path, "")["train"]
        graph = pt.sequential((4, 1), *layers, pt.Dense(1)).dataflow
        return everything(Examples(source, graph, "data", None))["x"].ravel().tolist()

    assert read("1 2:7", pt.Rescale(2), pt.Flatten()) == [0, 7, 0, 0]
    for layers, trained in ([pt.Rescale(2), pt.Local(1, 2)], False), ([], True):
        with pytest.raises(ValueError, match="add 0:0 to one line if they start at 0, or 4:0 if"):
            read("1 2:7", *layers, trained=trained)
        assert read("1 2:7 0:0", *layers, trained=trained) == [0, 0, 7, 0]
        assert read("1 2:7 4:0", *layers, trained=trained) == [0, 7, 0, 0]


@pytest.mark.parametrize(
    ("written", "options", "expected"),
    [
        ("3 1 2", {"outputs": 3, "kind": "classes"}, [2, 0, 1]),
        ("3 1 2", {"outputs": 4, "kind": "classes"}, [3, 1, 2]),
        ("2 0 1", {"outputs": 2, "kind": "classes", "ignored": 0}, [1, 0, 0]),
        ("2 1", {"kind": "values"}, [[2], [1]]),
        ("2 1", {"kind": None}, [2, 1]),
        ("0,2  1", {"outputs": 3}, [[1, 0, 1], [0, 0, 0], [0, 1, 0]]),
        ("3,1 2", {"outputs": 3}, [[1, 0, 1], [0, 1, 0]]),
        ("3,1 2", {"outputs": 3, "kind": None}, [[1, 0, 1], [0, 1, 0]]),
    ],
)
def test_labels(written, options, expected, tmp_path, either_size):
    text = "".join(f"{label} 4:1\n" for label in written.split(" "))
    assert everything(opened(tmp_path, text, **options))["y"].tolist() == expected


def test_later_files_have_the_training_datas_classes(tmp_path):
    options = {"outputs": 3, "kind": "classes"}
    for training, expected in ("1 1:1\n3 2:1", [0, 1]), ("0 1:1\n2 2:1", [1, 2]):
        known = json.loads(json.dumps(opened(tmp_path, training, **options).numbering))
        later = opened(tmp_path, "1 1:1\n2 1:1", known, **options)
        assert everything(later)["y"].tolist() == expected
        with pytest.raises(ValueError, match=r"label 0, .* are 1 to 3|value 3.0 in example 1"):
            everything(opened(tmp_path, "0 1:1\n3 1:1", known, **options))
    with pytest.raises(ValueError, match=r"example 1 has the label 3, .* classes are 0 to 2"):
        opened(tmp_path, "0,1 1:1\n1,3 1:1", outputs=3)
    for unlabelled in "1:1 4:2", "7,9 1:1 4:2":
        assert everything(opened(tmp_path, unlabelled, kind=None)).keys() == {"x", "ids"}


PACK = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        ("a9a", "a9a.t", []),
        ("c.svm.bz2", "c.t.svm.xz", []),
        ("rcv1_train.binary.gz", "rcv1_test.binary", ["rcv1_test.binary.bz2"]),
        ("ijcnn1.tr", "ijcnn1.t", ["ijcnn1", "ijcnn1.val"]),
        ("train.svm", "test.libsvm.gz", ["train.txt", "more.svm", "train.svm.xz"]),
    ],
)
def test_published_names(train, test, others, tmp_path):
    texts = {train: "2 1:5\n1 4:1\n", test: "1 2:7\n"} | dict.fromkeys(others, "1 3:9\n")
    for name, text in (texts | {"README": "Made at 12:30\n"}).items():
        (tmp_path / name).write_bytes(PACK.get((tmp_path / name).suffix, bytes)(text.encode()))
    sources = [*open_data(tmp_path, "").values(), open_data(tmp_path / train, "")["train"]]
    found = [everything(examples(source, sparse=False)) for source in sources]
    first = [[5, 0, 0, 0, 1], [0, 0, 0, 1, 0]]
    assert [np.c_[x["ids"], x["y"]].tolist() for x in found] == [first, [[0, 7, 0, 0, 0]], first]


def test_files_that_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(libsvm, "_KEPT_SHARE", 0)
    whole = bz2.compress(ONE_BASED.encode())
    for name, content, message in [
        ("a.csv", b"1,2,3\n", "is of no kind that is read"),
        ("b.svm.xz", whole, "cannot be read as a LIBSVM file"),
        ("c.svm.bz2", whole[:-9], "cannot be read as a LIBSVM file"),
        ("d.svm.bz2", whole, "over a sixteenth of this machine's memory; unpack it"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ValueError, match=f"{name}.* {message}"):
            open_data(tmp_path / name, "data")
    with pytest.raises(ValueError, match=r"has both b.svm.xz and c.svm.bz2; keep one data set"):
        open_data(tmp_path, "data")


@pytest.mark.slow
def test_classes_from_1_go_through_a_run(tmp_path):
    (tmp_path / "set").write_text("1 1:1\n2 2:1\n3 3:1\n" * 20)
    (tmp_path / "set.t").write_text("1 1:1\n2 2:1\n")  # which alone could start at 0
    x, options = pt.Input((9,), sparse=True), {"optimizer": pt.ftrl(1.0), "out": tmp_path / "run"}
    model = pt.Model(x, pt.Dense(3)(x))
    run = pt.train(model, tmp_path / "set", test_data=tmp_path / "set.t", epochs=5, **options)
    assert run.summary["test_accuracy"] == 1
    printed = python(tmp_path, "-m", "partition", "evaluate", "run", "--data", "set.t")
    assert "accuracy 100.00% on 2" in printed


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
