"""The kernels on graphs, and those that treat each row alike, in every build."""

from functools import partial

import jax
import numpy as np
import pytest
from cases import KERNELS, assert_close, pick, tiered
from kernel_cases import kernel, normal

from partition.kernels import graphs
from partition.kernels.buffers import Haloed, joined
from partition.kernels.norms import row_norm
from partition.kernels.operations import linear_product
from partition.kernels.ragged import End, Ragged

pytestmark = [
    pytest.mark.parametrize("name", [*KERNELS, "cuda"]),
    pytest.mark.usefixtures("with_card"),
]

# Heads, the features of one, and the batch.
ROWS = [(1, 1, 1), (1, 1, 4), (8, 8, 1), (3, 5, 3), (1, 150, 1), (2, 16, 16), (2, 3, 37), (1, 1, 0)]


class Graph:
    """With a hub, an empty row, a site that nothing reads, and three connections of padding."""

    def __init__(self, rng, targets=23, sources=37):
        mask = rng.random((targets, sources)) < 4 / sources
        mask[1], mask[2], mask[:, 3] = True, False, False
        self.targets, self.sources = np.nonzero(mask)
        self.count, self.shape = len(self.targets), mask.shape
        order = np.argsort(self.sources, kind="stable")
        ends = self.sources, self.targets, order, self.targets[order]
        starts, source_starts = (np.append([0], mask.sum(axis).cumsum()) for axis in (1, 0))
        tables = starts, *(np.append(x, [-1] * 3) for x in ends), source_starts
        self.ragged = Ragged(*(x.astype(np.int32) for x in tables))
        self.into = End(self.ragged.targets, self.ragged.starts)

    def on_connections(self, rng, *row):
        """What the padding holds must not matter."""
        return np.concatenate([normal(rng, self.count, *row), np.full((3, *row), 1e9, np.float32)])

    def padded(self, e):
        return np.pad(e, [(0, 3), (0, 0), (0, 0)])

    def reduced(self, e, end=0, function=np.add, start=0):
        y = np.full((self.shape[end], *e.shape[1:]), start, float)
        function.at(y, (self.targets, self.sources)[end], e[: self.count])
        return y


def both_ways(function, table, dy, *operands):
    @jax.jit
    def run(table, dy, *operands):
        y, backward = jax.vjp(partial(function, table), *operands)
        return y, *map(joined, backward(dy))

    return run(table, dy, *operands)


@pytest.mark.parametrize("row", tiered(range(len(ROWS)), [1, 2, 3]))
def test_propagation(name, row):
    (heads, each, batch), rng = ROWS[row], np.random.default_rng(row)
    graph, features = Graph(rng), heads * each
    x, dy = (normal(rng, n, features, batch) for n in graph.shape[::-1])
    for examples in {1, batch}:
        w = graph.on_connections(rng, heads, examples)
        read, back = x[graph.sources].astype(float), dy[graph.targets].astype(float)
        spread = w[: graph.count].repeat(each, 1)
        dw = (read * back).reshape(graph.count, heads, each, batch).sum(2)
        dw = dw.sum(2, keepdims=True) if examples == 1 else dw
        propagate = partial(graphs.propagate, kernel(name))
        assert_close(
            both_ways(propagate, graph.ragged, dy, Haloed(x[:20], x[20:]), w),
            (graph.reduced(spread * read), graph.reduced(spread * back, 1), graph.padded(dw)),
        )


@pytest.mark.parametrize("row", tiered(range(len(ROWS)), [3]))
def test_gathering_and_reducing(name, row):
    (heads, each, batch), rng, backend = ROWS[row], np.random.default_rng(row), kernel(name)
    graph, row = Graph(rng), (heads * each, batch)
    x, dy = (normal(rng, n, *row) for n in graph.shape[::-1])
    e, de = (graph.on_connections(rng, *row) for _ in range(2))
    e, ragged, at = (30 * e).round(-1), graph.ragged, graph.targets  # so that some maxima are equal

    sources = End(ragged.sources, ragged.source_starts, ragged.by_source)
    found = both_ways(partial(graphs.gather, backend), sources, de, Haloed(x[:9], x[9:]))
    assert_close(found, (graph.padded(x[graph.sources]), graph.reduced(de, 1)))

    found = both_ways(partial(graphs.aggregate, backend), graph.into, dy, e)
    assert_close(found, (graph.reduced(e), graph.padded(dy[at])))

    largest = np.nan_to_num(graph.reduced(e, 0, np.maximum, -np.inf), neginf=0)
    wins = e[: graph.count] == largest[at]
    found = both_ways(partial(graphs.largest, backend), graph.into, dy, e)
    assert_close(found, (largest, graph.padded(wins * dy[at] / graph.reduced(wins)[at])))

    shares = np.exp(e[: graph.count] - largest[at])
    shares, back = shares / graph.reduced(shares)[at], de[: graph.count]
    back = shares * (back - graph.reduced(shares * back)[at])
    found = both_ways(partial(graphs.softmax, backend), graph.into, de, e)
    assert_close(found, (graph.padded(shares), graph.padded(back)))


def test_a_softmax_takes_infinities_and_nans_as_jax_does(name):
    scores = np.float32([[0, -np.inf, 1], [np.nan, 0, 0], [np.inf, 0, 0], [-200, -80, 0]])
    into = End(np.arange(4, dtype=np.int32).repeat(3), np.arange(0, 13, 3, dtype=np.int32))
    found = jax.jit(partial(graphs.softmax, kernel(name)))(into, scores.reshape(12, 1, 1))
    np.testing.assert_allclose(found.reshape(4, 3), jax.nn.softmax(scores), 1e-5)


@pytest.mark.parametrize("seed", tiered(range(10), range(2)))
def test_one_matrix_for_all_sites(name, seed):
    rng, rectify = np.random.default_rng(seed), seed % 2 == 1
    sites, batch = int(rng.integers(1, 700)), [1, 4, 1, 0, 2, 3, 1, 16, 70, 1][seed]
    channels, features = (int(rng.integers(1, pick(rng, 4, 40, 300))) for _ in range(2))
    x, dy = (normal(rng, sites, n, batch) for n in (channels, features))
    w, bias = normal(rng, channels, features), normal(rng, features)
    found = both_ways(lambda _, *x: linear_product(kernel(name), *x, rectify), (), dy, x, w, bias)
    y, back = w.T.astype(float) @ x + bias[:, None], np.where(rectify & (found[0] <= 0), 0.0, dy)
    dw = np.tensordot(x.astype(float), back, [(0, 2), (0, 2)])
    assert_close(found, (np.maximum(y, 0) if rectify else y, w @ back, dw, back.sum((0, 2))))


@pytest.mark.parametrize("shape", [(0, 3), (5, 1), (900, 37), (3, 128)])
def test_a_norm_of_each_row(name, shape):
    rng = np.random.default_rng(0)
    operands = 100 + normal(rng, *shape), normal(rng, shape[1]), normal(rng, shape[1])
    dy, (x, scale, bias) = normal(rng, *shape), (each.astype(float) for each in operands)
    deviation = np.sqrt(x.var(1, keepdims=True) + 0.01)
    unit, back = (x - x.mean(1, keepdims=True)) / deviation, dy * scale
    dx = back - back.mean(1, keepdims=True) - unit * (back * unit).mean(1, keepdims=True)
    found = both_ways(lambda _, *x: row_norm(kernel(name), 0.01, *x), (), dy, *operands)
    assert_close(found, (unit * scale + bias, dx / deviation, (dy * unit).sum(0), dy.sum(0)))


def test_threads_change_no_bit(name):
    rng = np.random.default_rng(0)
    graph = Graph(rng, *[30 if name == "cuda" else 3000] * 2)
    x, dy = (normal(rng, graph.shape[0], 48, 1) for _ in range(2))
    operands = x, graph.on_connections(rng, 3, 1), normal(rng, 48, 48), normal(rng, 48)

    def layers(backend, ragged, x, scores, w, bias):
        shares = graphs.softmax(backend, End(ragged.targets, ragged.starts), scores)
        x = row_norm(backend, 0.01, x[:, :, 0], bias, bias)[:, :, None]
        return graphs.propagate(backend, ragged, linear_product(backend, x, w, bias, True), shares)

    one, other = (
        both_ways(partial(layers, kernel(name, threads)), graph.ragged, dy, *operands)
        for threads in (1, 5)
    )
    jax.tree.map(np.testing.assert_array_equal, one, other)
