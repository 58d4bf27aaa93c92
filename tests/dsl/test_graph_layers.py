"""What the layers on graphs, `Scan` and tied weights refuse, and what they work out."""

import numpy as np
import pytest
from cases import network
from scipy import sparse

import partition as pt

GRAPH = sparse.csr_array(np.triu(np.ones((4, 4)), 1) + np.eye(4, k=-2))  # of 8 connections
X, E, V = pt.Input((4, 3)), pt.Input((8, 2), "e"), pt.Input((4, 3), "v")
CELL = pt.Model([V, X], {"v": pt.Linear(3, name="mix")(pt.Add()(V, X))})
SCAN = pt.Scan(CELL, steps=5)


def tied(first, second, between=None):
    y = first(X)
    return second(between(y) if between else y)


WRONG = {
    r"'x' has shape \(4, 3\).*\(8, features\); pt.Gather": lambda: pt.Aggregate(GRAPH)(X),
    r"second input 'x' has shape": lambda: pt.Propagate(GRAPH)(X, X),
    r"2 features, which do not divide the 3": lambda: pt.Propagate(GRAPH)(
        X, pt.Constant(np.ones((8, 2)))
    ),
    r"has 2 targets \(rows\).*end='source'": lambda: pt.Gather(GRAPH[:2], end="target")(X),
    r"'middle'.*'source', 'target'": lambda: pt.Gather(GRAPH, end="middle")(X),
    r"'min'.*'sum', 'mean', 'max'": lambda: pt.Aggregate(GRAPH, reduce="min"),
    r"must lie on the connections of its matrix.*transposed": lambda: pt.Aggregate(GRAPH.T)(
        pt.Linear(2)(pt.Gather(GRAPH)(X))
    ),
    r"differ in their rows": lambda: pt.Multiply()(X, pt.Gather(GRAPH)(X)),
    r"array\[1, 0\] is nan": lambda: pt.Constant([[1], [np.nan]]),
    r"groups names row 2; use rows 0 to 1": lambda: pt.Parameter(np.ones((2, 1)), groups=[0, 2]),
    r"init holds -1, which is outside": lambda: pt.Parameter(-np.ones((2, 1)), bounds=(0, None)),
    r"give the lowest first": lambda: pt.Parameter(np.ones((2, 1)), bounds=(2, 0)),
    r"it is a value itself": lambda: pt.Constant(np.ones((4, 1)))(X),
    r"state 'v' enters the cell with shape \(4, 3\) and leaves it with \(4, 2\)": lambda: pt.Scan(
        pt.Model(V, {"v": pt.Linear(2)(V)}), steps=2
    ),
    r"with a dict of outputs": lambda: pt.Scan(pt.Model(V, pt.Linear(3)(V)), steps=2),
    r"steps is 0": lambda: pt.Scan(CELL, steps=0),
    r"input 'x' has no value": lambda: SCAN(v=X),
    r"without a name": lambda: SCAN(X),
    r"'y'.*'v', 'x'": lambda: SCAN(x=X, y=X),
    r"x= has shape \(4, 2\).*or \(5, 4, 3\)": lambda: SCAN(x=pt.Linear(2)(X))["v"],
    r"result\['v'\]": lambda: pt.Linear(1)(SCAN(x=X)),
    r"cannot be nested": lambda: pt.Scan(pt.Model(X, SCAN(x=X)), steps=2),
    r"'mix' is used twice": lambda: SCAN(x=SCAN(x=X)["v"])["v"],
    r"the Linear layers before it are \[\]": lambda: tied(
        pt.Local(3, 1, name="a"), pt.Linear(3, tied_to="a")
    ),
    r"needs weights of the shapes": lambda: tied(pt.Linear(2, name="a"), pt.Linear(2, tied_to="a")),
    r"its matrix is not that of 'a'": lambda: tied(
        pt.Sparse(3, GRAPH, name="a"), pt.Sparse(3, GRAPH.T, tied_to="a")
    ),
}


@pytest.mark.parametrize("message", WRONG)
def test_errors(message):
    with pytest.raises(ValueError, match=message):
        pt.Model(X, WRONG[message]())


def test_a_cells_weights_keep_their_names_and_count_once():
    model = pt.Model(X, pt.Linear(3, tied_to="mix")(SCAN(x=X)["v"]))
    assert {node.name for node in model.dataflow.layers if node.weights} == {"mix"}
    assert model.num_parameters == 12


def test_an_input_on_connections_lies_with_their_targets():
    y = pt.Aggregate(GRAPH, name="sums")(pt.Linear(2, name="edges")(E))
    plan = pt.plan(pt.Model(E, y), 2, 1, owners={"sums": np.array([1, 0, 0, 1])})
    assert plan.owners("edges")[:, 0].tolist() == [1, 1, 1, 0, 0, 0, 0, 1]
    assert [end.tolist() for end in plan.model.edges("sums")] == [*map(list, GRAPH.nonzero()[::-1])]


def test_names_of_sites_are_checked_and_follow_a_new_head():
    model = pt.sequential((4, 3), pt.Propagate(GRAPH, name="a"), pt.Dense(2, name="b"))
    named = model.with_site_names({"a": np.array([*"pqrs"]), "b": [7, 9]})
    assert (model.site_names, named) == ({}, model)
    assert named.with_head("a", pt.Dense(1)).site_names == {"a": [*"pqrs"]}
    with pytest.raises(ValueError, match="'a' has 4 sites, but got 2 names"):
        model.with_site_names({"a": ["p", "q"]})


def test_a_parameter_is_one_value_inside_a_cell_and_outside():
    rest = pt.Parameter(np.ones((4, 3)), name="rest")
    scan = pt.Scan(pt.Model([V, X], {"v": pt.Add()(V, X, rest)}), steps=2)
    assert pt.Model(X, scan(v=rest, x=X)["v"]).num_parameters == 12


def test_whole_numbers_and_floats_of_the_same_bytes_are_saved_apart(tmp_path):
    values = pt.Parameter(np.zeros(4)), pt.Parameter(np.ones(1), groups=np.zeros(4, int))
    plan = pt.plan(pt.Model(x := pt.Input((4,)), pt.Add()(x, *values)), 1, 1)
    plan.save(tmp_path / "plan.json")
    assert pt.Plan.load(tmp_path / "plan.json") == plan


def test_a_scan_without_state_that_does_not_fit():
    scan = pt.Scan(pt.Model(X, {"y": pt.Linear(3)(X)}), steps=2)
    assert not pt.plan(pt.Model(X, scan(x=X)), 1, 10**10).fits


def test_a_model_is_not_cut_inside_a_cell_or_at_a_parameter():
    start = pt.Parameter(np.ones((4, 3)), name="start")
    model = pt.Model(X, SCAN(v=start, x=X))
    for name, message in {"mix": "anew at each step", "start": "depends on no input"}.items():
        with pytest.raises(ValueError, match=message):
            model.with_head(name, pt.Dense(1))


def test_a_constant_of_a_matrix_has_its_values_in_the_order_of_its_connections():
    matrix, x = sparse.csr_array([[0, 2, 3], [4, 0, 0], [5, 6, 0]]).T, pt.Input((3, 1))
    model = pt.Model(x, pt.Propagate(matrix)(x, pt.Constant(matrix)))
    y = network(pt.plan(model, 2, 1))(np.array([[1.0, 10, 100]]))
    assert y.ravel().tolist() == [540, 602, 3]
    with pytest.raises(ValueError, match="a transposed one has its connections in another order"):
        pt.Model(x, pt.Propagate(matrix.T)(x, pt.Constant(matrix)))


@pytest.mark.parametrize("steps", [10**9, 2**40, 10**30])
def test_too_many_steps_are_refused(steps):
    v = pt.Input((3, 1), "v")
    with pytest.raises(ValueError, match=r"Scan: steps is [\d,]+; the limit is 10,000,000"):
        pt.Scan(pt.Model(v, {"v": pt.Linear(1)(v)}), steps=steps)


def test_a_plan_lists_a_loops_messages_once():
    v = pt.Input((6, 1), "v")
    scan = pt.Scan(pt.Model(v, {"v": pt.Local(1, 3)(v)}), steps=10**7)
    plan = pt.plan(pt.Model(v, scan(v=v)), 2, 1)
    assert len(plan.costs.transfers["local_0"]) == 2
    assert plan.summary()["needed_bytes"] >= 10**7 * 2 * 2 * 4


@pytest.mark.parametrize(
    "layer", [pt.Local(1, 3), pt.MaxPool(2), pt.LocalContrastNorm(3), pt.Upsample(2)]
)
@pytest.mark.parametrize("between", [[], [pt.Linear(2), pt.LayerNorm()]])
def test_one_number_as_a_window_on_a_flattened_grid_is_refused(layer, between):
    start = (4, 5, 2), pt.Propagate(sparse.eye_array(20)), *between
    with pytest.raises(
        ValueError, match=r"give \(\d,\) for the line, or put pt.Reshape\(\(4, 5, 2"
    ):
        pt.sequential(*start, layer)
    assert len(pt.sequential(*start, pt.Reshape((4, 5, 2)), layer).output_shape) == 3
    assert pt.sequential(*start, pt.Local(1, (3,))).output_shape == (20, 1)


def test_a_saved_window_on_a_flattened_grid_runs_along_the_line(tmp_path):
    model = pt.sequential((4, 5, 2), pt.Propagate(sparse.eye_array(20)), pt.Local(1, (3,)))
    pt.plan(model, 2, 1).save(path := tmp_path / "plan.json")
    older = path.read_text().replace('"kernel_size": [3]', '"kernel_size": 3')
    assert older != path.read_text()
    path.write_text(older)
    assert pt.Plan.load(path).model == pt.Plan.load(path, model).model == model


def test_a_constant_of_a_matrix_is_the_saved_column_of_its_values(tmp_path):
    matrix, x = sparse.csr_array([[0, 2.0], [4, 5]]), pt.Input((2, 1))
    saved, same, other = (
        pt.Model(x, pt.Propagate(matrix)(x, pt.Constant(values)))
        for values in (matrix.data[:, None], matrix, 2 * matrix)
    )
    pt.plan(saved, 1, 1).save(path := tmp_path / "plan.json")
    assert pt.Plan.load(path, same).model == same
    with pytest.raises(ValueError, match="was saved for another model"):
        pt.Plan.load(path, other)
