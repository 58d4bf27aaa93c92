import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import partition as pt
from partition.data import Batches, Examples, Labels, Position, open_data

GRAPH = pt.sequential((2, 1), pt.Dense(3)).dataflow
X, Y = np.arange(10.0).reshape(5, 2), np.array([0, 1, 2, 1, 0])


def examples(data, classes=True):
    labels = Labels("classes", (3,)) if classes else None
    return Examples(open_data(data, "data")["train"], GRAPH, "data", labels)


def numbered(count, size, seed):
    return Batches(examples({"x": np.zeros((count, 2)), "i": np.arange(count)}, False), size, seed)


@given(st.integers(1, 50), st.integers(1, 60), st.integers(0, 3))
def test_an_epoch_uses_each_example_once(count, size, epoch):
    batches = numbered(count, size, 0)
    drawn = [batches[position] for position in batches.ahead(Position(epoch=epoch))]
    assert all(len(batch.arrays["i"]) == size for batch in drawn)
    assert sorted(i for batch in drawn for i in batch.arrays["i"][: batch.real]) == [*range(count)]


@given(st.integers(1, 50), st.integers(1, 9), st.integers(1, 9), st.integers(0, 5))
def test_an_epoch_can_go_on_with_another_batch_size(count, first, second, steps):
    before, after = numbered(count, first, 0), numbered(count, second, 0)
    drawn = [before[position] for position in before.ahead(Position(), steps)]
    drawn += [after[position] for position in after.ahead(Position(steps, 0, steps * first))]
    assert sorted(i for batch in drawn for i in batch.arrays["i"][: batch.real]) == [*range(count)]


def test_the_order_depends_only_on_the_seed_and_the_step():
    def order(seed, steps):
        batches = numbered(100, 10, seed)
        at = {step: Position(step, step // 10, step % 10 * 10) for step in steps}
        return {step: batches[at[step]].arrays["i"].tolist() for step in steps}

    first = order(0, range(20))
    assert first == order(0, np.random.default_rng(0).permutation(20)) != order(1, range(20))
    assert first[0] != first[10]


@pytest.mark.parametrize("data", [(X.astype(">f4"), Y[:, None]), (X[..., None], Y.astype(float))])
def test_other_forms_give_the_same_batch(data):
    batch = examples(data)[np.arange(5)]
    assert batch["x"].dtype.isnative
    assert (batch["x"].tolist(), batch["y"].tolist()) == (X[..., None].tolist(), Y.tolist())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X[:0], Y[:0]), "data is empty"),
        ((X[:, :1], Y), r"'x' has shape \(5, 1\), but the model takes \(batch, 2, 1\)"),
        ((np.where(X == 7, np.nan, X), Y), "'x' has the value nan in example 3"),
        ((X, Y + 1), "'y' has the value 3 in example 2.*0 to 2"),
        ((X, Y / 2), "'y' has the value 0.5 in example 1"),
        ((X, np.eye(4)[Y]), r"'y' has shape \(5, 4\).*one-hot rows of 3"),
        ((X, np.eye(3)[Y] * (Y != 2)[:, None]), "'y' has the value 0.0 in example 2; a one-hot"),
        ((X, np.eye(3)[Y] * 0.7 + 0.1), "in example 0; a one-hot"),
        ((X, Y.astype(str)), "'y' has the type <U"),
        (X, r"has the arrays \['x'\]; add 'y'"),
    ],
)
def test_mistakes_are_found_before_training(data, message):
    with pytest.raises(ValueError, match=message):
        examples(data)
