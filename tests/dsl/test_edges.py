import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import partition as pt

BLANKS = pd.read_csv(io.StringIO(",3,\n,,1\n2,,\n"), header=None)


def edges_of(matrix):
    model = pt.sequential((matrix.shape[1],), pt.Sparse(1, matrix, name="s"))
    return [*zip(*(side.tolist() for side in model.edges("s")), strict=True)]


@given(st.lists(st.tuples(st.sampled_from("abcdé"), st.integers(0, 4)), min_size=1))
def test_names_lead_to_the_matrix_and_back(pairs):
    matrix, sources, targets = pt.edge_matrix(*zip(*pairs, strict=True))
    assert sorted((sources[s], targets[t]) for s, t in edges_of(matrix)) == sorted(set(pairs))
    assert set(matrix.data) == {1}


def test_given_orders_hold_and_keep_names_without_edges():
    table = pd.read_csv(io.StringIO("from,to\nb,a\nc,b\n")).iloc[::-1]
    cells = np.array(["c", "z", "a", "b"])
    matrix, *names = pt.edge_matrix(table["from"], table["to"], sources=cells, targets=cells)
    assert names == [cells.tolist()] * 2
    assert edges_of(matrix) == [(3, 2), (0, 3)]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (["a"], {}, "source has 1 names and target has 2"),
        (["a", np.nan], {}, r"source\[1\] is nan.*keep_default_na"),
        (["a", " "], {}, r"source\[1\] is ' '"),
        (["a", "a "], {}, "both 'a' and 'a '; strip the spaces"),
        (["\xe9", "e\u0301"], {}, "give accents one Unicode form"),
        ([1, "1"], {}, "both 1 and '1'; make all names strings, or all numbers"),
        ([1, 2], {"sources": [1.0, 2, " 1"]}, "both 1.0 and ' 1'"),
        ([1, 2], {"sources": range(10**12)}, "the limit is 100,000,000 names"),
        (range(10**30), {}, "the limit is 2,147,483,647 names"),
        ([1, 2], {"values": [1]}, "a number for each of the 2 edges"),
        ([1, 2], {"values": ["1", "2"]}, "a number for each of the 2 edges"),
        ([1, 2], {"values": [1, np.nan]}, r"values\[1\] is nan"),
        (pd.Series([720575940600000001, 720575940600000003], dtype=float), {}, "has lost digits"),
        ([1.0, 2.0**53], {}, r"source\[1\] is the float 9007199254740992.0"),
        (np.float32([1, 2**24 + 1]), {}, "has lost digits"),
        ([1, 2], {"sources": pd.Series([1, 2, 2**24], dtype="Float32")}, "has lost digits"),
        (["a", "b"], {"sources": ["c"], "drop_unlisted": True}, "no edge has both of its names"),
        ([1, 2], {"sources": [1, "2"], "drop_unlisted": True}, "write it as it is there"),
        ("ab", {}, "give one column of names"),
        (["a", "b"], {"sources": {"a", "b"}}, "give one column of names, in order"),
        (["a", "b"], {"sources": ["a", "b", "a"]}, "list each name once"),
        (["a", "b"], {"sources": ["a"]}, r"source\[1\] is 'b', which is not in sources"),
    ],
)
def test_mistakes_in_names(source, options, message):
    with pytest.raises(ValueError, match=message):
        pt.edge_matrix(source, ["x", "y"], **options)


def test_the_largest_exact_floats_are_names():
    for ids in np.float32([2**24 - 1, 2**24 - 2]), np.float64([2**53 - 1, 2**53 - 2]):
        assert pt.edge_matrix(ids, ["x", "y"])[1] == [int(each) for each in ids]


def test_edges_of_unlisted_names_can_be_left_out():
    options = {"values": [1, 2, 3], "sources": ["c", "z", "b"], "drop_unlisted": True}
    matrix, _, targets = pt.edge_matrix([*"abc"], [*"xyy"], **options)
    assert (matrix.toarray().tolist(), targets) == ([[3, 0, 2]], ["y"])


def test_duplicates_merge_values_are_ignored_and_the_matrix_is_left_alone():
    values, columns = [1.0, 5, -1, 0, np.inf], [2, 0, 2, 1, 1]
    matrix = sparse.csr_matrix((values, columns, [0, 4, 5]), (2, 3))
    forms = matrix, matrix.tocoo(), np.array([[1, 0, 1], [0, 1, 0]], bool)
    assert all(edges_of(form) == [(0, 0), (2, 0), (1, 1)] for form in forms)
    assert matrix.indices.tolist() == columns
    assert len({pt.Sparse(1, form) for form in forms}) == 1


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.ones((6, 2)), r"'s': .*shape \(6, 2\).*has 6 sites; it looks transposed.*\.T"),
        (np.ones((2, 18)), r"pt\.Flatten"),
        (BLANKS, r"NaN in row 0, column 0.*fillna\(0\)"),
        (sparse.csr_array(BLANKS), "NaN in row 0, column 0"),
        (np.array([range(6), np.roll(range(6), 1)]), r"as a list of edges does.*pt\.edge_matrix"),
        (np.array([[0, 1, 9], [1, 2, 0]]), "If it is a list of edges"),
        (np.ones((2, 5)), "one column for each input site"),
        (pt.edge_matrix(["a"], ["b"]), "the first result of pt.edge_matrix"),
        (sparse.coo_array((10**12, 6)), "each side needs 1 to 100,000,000 sites"),
    ],
)
def test_mistakes_in_matrices(matrix, message):
    with pytest.raises(ValueError, match=message):
        pt.sequential((2, 3, 3), pt.Sparse(1, matrix, name="s"))


def test_a_saved_graph_is_checked(tmp_path):
    one, other = (pt.sequential((3,), pt.Sparse(1, m)) for m in (np.eye(3), np.eye(3)[::-1]))
    pt.plan(one, 2, 1).save(path := tmp_path / "plan.json")
    with pytest.raises(ValueError, match=r"another model: it has connectivity='<3×3 matrix"):
        pt.Plan.load(path, other)
    saved = json.loads(path.read_text())
    matrix = saved["model"]["layers"][0]["arguments"]["connectivity"]
    for damaged in ("AQAAAAEAAAABAAAA", "AQAAAAEAAAD///9/", "AQAA"):
        matrix["columns"] = damaged
        path.write_text(json.dumps(saved))
        with pytest.raises(ValueError, match="cannot be read as a saved plan"):
            pt.Plan.load(path)


def test_blanks_that_are_filled_or_masked_are_no_connections():
    for table in (BLANKS.fillna(0), np.ma.masked_invalid(BLANKS.to_numpy())):
        assert edges_of(table) == [(1, 0), (2, 1), (0, 2)]


def test_the_values_of_a_repeated_edge_add_up():
    matrix, *_ = pt.edge_matrix([*"aba"], [*"xxx"], values=np.uint8([200, 3, 100]))
    assert matrix.toarray().tolist() == [[300, 3]]
