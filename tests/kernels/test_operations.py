"""The kernels on arbitrary tables, for every build that this processor runs."""

import functools

import jax
import numpy as np
import pytest
import reference
from cases import KERNELS, assert_close, pick, tiered
from jax.sharding import Mesh
from kernel_cases import kernel, normal

from partition.kernels import operations
from partition.kernels.buffers import Haloed, pieces
from partition.kernels.choice import choose_kernel
from partition.kernels.cpu import backend as native
from partition.kernels.cuda.schedule import Scheduled, schedule, window_ends
from partition.kernels.ragged import Ragged

pytestmark = [
    pytest.mark.parametrize("name", tiered([*KERNELS, "cuda"], KERNELS)),
    pytest.mark.usefixtures("with_card"),
]


def random_table(rng, sites, taps, inputs):
    """Runs of consecutive sites, broken by jumps, repeats and taps that read nothing."""
    breaks = pick(rng, 0.05, 0.3, 1.0)
    jumps = np.where(
        rng.random((sites, taps)) < breaks, rng.integers(inputs, size=(sites, taps)), 1
    )
    table = jumps.ravel().cumsum().reshape(sites, taps) % inputs
    return np.where(rng.random(table.shape) < pick(rng, 0, 0.2), -1, table).astype(np.int32)


def batch_first(x):
    return np.moveaxis(np.asarray(x, float), -1, 0)


def for_kernel(kernel, table, sites, inputs):
    """The table as that kernel's products take it."""
    if not kernel.card:
        return table
    ends = (table.targets, table.sources) if isinstance(table, Ragged) else window_ends(table)
    return Scheduled(table, schedule(*ends, sites, inputs), schedule(*ends[::-1], inputs, sites))


def differentiate(function, table, dy, *operands):
    if function.func is operations.local_product:
        inputs = sum(
            x.shape[bool(function.keywords.get("batch_first"))] for x in pieces(operands[0])
        )
        table = for_kernel(function.args[0], table, len(dy), inputs)
    elif function.func is operations.transposed_product:
        table = for_kernel(function.args[0], table, len(table), len(dy))

    @jax.jit
    def run(table, dy, *operands):
        y, backward = jax.vjp(functools.partial(function, table), *operands)
        return y, *backward(dy)

    return run(table, dy, *operands)


def check_product(kernel, rng, sites, taps, inputs, channels, features, batch):
    table = random_table(rng, sites, taps, inputs)
    x, dy = normal(rng, inputs, channels, batch), normal(rng, sites, features, batch)
    w, bias = normal(rng, sites, taps, channels, features), normal(rng, sites, features)
    product = functools.partial(operations.local_product, kernel)
    y, dx, dw, dbias = differentiate(product, table, dy, x, w, bias)
    expected, backward = reference.local(table, batch_first(x), w.astype(float), bias)
    assert_close(
        (batch_first(y), batch_first(dx), dw, dbias), (expected, *backward(batch_first(dy)))
    )


@pytest.mark.parametrize("seed", range(40))
def test_product_at_random_sizes(name, seed):
    rng = np.random.default_rng(seed)
    sites, taps, inputs, channels = (int(rng.integers(1, most)) for most in (12, 45, 40, 20))
    features, batch = (int(rng.integers(1, pick(rng, 5, 20, 150))) for _ in range(2))
    check_product(kernel(name), rng, sites, taps, inputs, channels, features, batch)


@pytest.mark.parametrize("vectors", [1, 2, 3, 4, 5, 6, 7, 8, 9])
def test_product_on_whole_vectors(name, vectors):
    rng = np.random.default_rng(vectors)
    check_product(kernel(name), rng, 3, 7, 9, vectors, 16 * (10 - vectors), 16 * vectors)


@pytest.mark.parametrize("narrow", [1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16])
def test_product_with_results_narrower_than_a_vector(name, narrow):
    """Several steps of a sum then share a vector, and the last of them overlap those before."""
    rng = np.random.default_rng(narrow)
    check_product(kernel(name), rng, 5, 11, 30, 3, narrow, pick(rng, 17, 33, 50, 64))
    check_product(kernel(name), rng, 5, 11, 30, pick(rng, 1, 7, 16), pick(rng, 17, 31), narrow)


@pytest.mark.parametrize(("features", "batch"), [(8, 32), (5, 64), (3, 37), (12, 32)])
def test_product_with_wide_windows_and_few_features(name, features, batch):
    """Neighbouring sites then share their input's gradient."""
    check_product(kernel(name), np.random.default_rng(batch), 23, 60, 70, 3, features, batch)


@pytest.mark.parametrize("batch", [0, 1, 3, 50])
def test_product_large_enough_for_threads(name, batch):
    check_product(
        kernel(name, block_bytes=1 << 20), np.random.default_rng(0), 97, 25, 131, 9, 13, batch
    )


@pytest.mark.parametrize(("channels", "features"), [(1, 1), (3, 4), (16, 2), (20, 32)])
def test_product_of_no_examples(name, channels, features):
    check_product(kernel(name), np.random.default_rng(0), 7, 5, 11, channels, features, 0)


@pytest.mark.parametrize("seed", range(6))
def test_shared_and_transposed_products(name, seed):
    rng = np.random.default_rng(seed)
    sites, taps, inputs, channels = (int(rng.integers(1, most)) for most in (150, 20, 90, 9))
    features, batch = pick(rng, 1, 3, 16, 21), pick(rng, 1, 5, 32, 43)
    table = random_table(rng, sites, taps, inputs)
    x, dy = normal(rng, inputs, channels, batch), normal(rng, sites, features, batch)
    w, bias = normal(rng, taps, channels, features), np.zeros((sites, features), np.float32)
    copies = np.broadcast_to(w, (sites, *w.shape))
    y, backward = reference.local(table, batch_first(x), copies.astype(float), bias)
    dx, dw, dbias = backward(batch_first(dy))
    y, dx = np.moveaxis(y, 0, -1), np.moveaxis(dx, 0, -1)

    shared = functools.partial(operations.local_product, kernel(name))
    assert_close(differentiate(shared, table, dy, x, w, bias), (y, dx, dw.sum(0), dbias))
    transposed = functools.partial(
        operations.transposed_product, kernel(name), outputs=inputs, boxes=None
    )
    assert_close(differentiate(transposed, table, x, dy, copies), (dx, y, dw))


def sliding_table(rng, sites, taps, inputs):
    """As a window's: through one tap, no two sites read the same input."""
    table = np.stack([rng.permutation(max(sites, inputs))[:sites] for _ in range(taps)], 1)
    unread = (table >= inputs) | (rng.random(table.shape) < pick(rng, 0, 0.1, 0.7))
    return np.where(unread, -1, table).astype(np.int32)


@pytest.mark.parametrize("seed", range(8))
def test_shared_product_of_few_examples_and_many_features(name, seed):
    """The native kernel's tiles then span sites."""
    rng = np.random.default_rng(seed)
    sites, taps, inputs = (int(rng.integers(2, most)) for most in (230, 10, 230))
    channels, features = (pick(rng, 5, 16, 19, 32, 64, 70, 128) for _ in range(2))
    table, batch = sliding_table(rng, sites, taps, inputs), (1, 1, 2, 3, 7)[seed % 5]
    x, dy = normal(rng, inputs, channels, batch), normal(rng, sites, features, batch)
    w, bias = normal(rng, taps, channels, features), normal(rng, sites, features)
    copies = np.broadcast_to(w.astype(float), (sites, *w.shape))
    y, backward = reference.local(table, batch_first(x), copies, bias)
    dx, dw, dbias = backward(batch_first(dy) * (y > 0))
    product = functools.partial(operations.local_product, kernel(name), rectify=True)
    found = differentiate(product, table, dy, Haloed(*np.split(x, [inputs // 2 + 1])), w, bias)
    assert_close(
        (batch_first(found[0]), batch_first(np.concatenate(found[1])), *found[2:]),
        (np.maximum(y, 0), dx, dw.sum(0), dbias),
    )


def test_the_thread_count_changes_no_bit_of_few_examples(name):
    rng = np.random.default_rng(0)
    table, dy = sliding_table(rng, 9000, 4, 9000), normal(rng, 9000, 16, 2)
    operands = normal(rng, 9000, 8, 2), normal(rng, 4, 8, 16), normal(rng, 9000, 16)
    products = (
        functools.partial(operations.local_product, kernel(name, n, 1 << 20)) for n in (1, 7)
    )
    jax.tree.map(
        np.testing.assert_array_equal, *(differentiate(f, table, dy, *operands) for f in products)
    )


def ragged(mask, padding):
    targets, sources = np.nonzero(mask)
    order = np.argsort(sources, kind="stable")
    starts, source_starts = (np.cumsum([0, *mask.sum(axis)], dtype=np.int32) for axis in (1, 0))
    lists = sources, targets, order, targets[order]
    padded = (np.pad(a, (0, padding), constant_values=-1).astype(np.int32) for a in lists)
    return Ragged(starts, *padded, source_starts)


@pytest.mark.parametrize(
    ("channels", "features", "batch"),
    [*((1, 1, b) for b in (0, 1, 7, 64, 255)), (8, 8, 32), (1, 5, 3), (13, 1, 19), (3, 20, 70)],
)
def test_ragged_product(name, channels, features, batch):
    rng = np.random.default_rng(batch)
    mask = rng.random((150, 90)) < 0.3
    mask[3] = mask[:, 5] = True  # hubs, with more connections than one tile's spans
    mask[[0, 7, 149]] = mask[:, [0, 9, 89]] = False
    count, table = mask.sum(), ragged(mask, padding=4)
    x, dy = normal(rng, 90, channels, batch), normal(rng, 150, features, batch)
    w, bias = normal(rng, count + 4, channels, features), normal(rng, 150, features)
    product = functools.partial(operations.local_product, kernel(name))
    y, dx, dw, dbias = differentiate(product, table, dy, x, w, bias)

    dense = np.zeros((*mask.shape, channels, features))
    dense[mask] = w[:count]
    assert_close(y, np.einsum("sicf,icb->sfb", dense, x, optimize=True) + bias[:, :, None])
    assert_close(dx, np.einsum("sicf,sfb->icb", dense, dy, optimize=True))
    assert_close(dw[:count], np.einsum("icb,sfb->sicf", x.astype(float), dy, optimize=True)[mask])
    assert_close(dbias, dy.sum(2, float))
    assert not np.any(dw[count:])


@pytest.mark.parametrize("features", [1, 3])
def test_a_rectified_ragged_product(name, features):
    rng = np.random.default_rng(features)
    mask = rng.random((20, 9)) < 0.4
    x, bias = normal(rng, 9, 1, 11), normal(rng, 20, features)
    w, dense = normal(rng, mask.sum(), 1, features), np.zeros((*mask.shape, 1, features))
    dense[mask] = w
    product = functools.partial(operations.local_product, kernel(name), rectify=True)
    y = jax.jit(product)(for_kernel(kernel(name), ragged(mask, 0), 20, 9), x, w, bias)
    assert_close(y, np.maximum(np.einsum("sicf,icb->sfb", dense, x) + bias[:, :, None], 0))


@pytest.mark.parametrize("features", [1, 2])
def test_connections_past_the_input_read_nothing(name, features):
    table = ragged(np.ones((1, 3), bool), 0)
    table = table._replace(sources=np.int32([0, 3, -(2**31)]), readers=np.int32([0, 2**31 - 1, -2]))
    x, w = np.ones((3, 1, 9), np.float32), np.ones((3, 1, features), np.float32)
    product = functools.partial(operations.local_product, kernel(name))
    y, dx, dw, _ = differentiate(product, table, x[:1].repeat(features, 1), x, w, 0 * w[0])
    assert y.ravel().tolist() == [1] * 9 * features
    assert (dx[:, 0, 0].tolist(), dw[:, 0, 0].tolist()) == ([features, 0, 0], [9, 0, 0])


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("seed", range(6))
def test_pool(name, largest, seed):
    rng = np.random.default_rng(seed)
    sites, taps, inputs = (int(rng.integers(1, most)) for most in (60, 10, 60))
    shape = pick(rng, (1, 1), (3, 5), (21, 131))
    table = random_table(rng, sites, taps, inputs)
    x, dy = normal(rng, inputs, *shape).round(), normal(rng, sites, *shape)  # with many ties
    pool = functools.partial(operations.max_pool if largest else operations.sum_pool, kernel(name))
    y, dx = differentiate(pool, table, dy, x)
    expected, backward = reference.pool(table, batch_first(x), largest)
    assert_close((batch_first(y), batch_first(dx)), (expected, backward(batch_first(dy))))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["window", "graph", "max", "sum"])
def test_a_halo_that_lies_apart_is_read_as_if_joined(name, kind, seed):
    rng = np.random.default_rng(seed)
    batch, split = pick(rng, 1, 19, 64), int(rng.integers(1, 90))
    channels, features = (1, 1) if seed == 0 else (5, 5)
    table, weights = random_table(rng, 150, 12, 90), [normal(rng, 150, 12, channels, features)]
    if kind == "graph":
        mask = rng.random((150, 90)) < 0.3
        table, weights = ragged(mask, 0), [normal(rng, mask.sum(), channels, features)]
    pools = {"max": operations.max_pool, "sum": operations.sum_pool}
    weights = [] if kind in pools else [*weights, normal(rng, 150, features)]
    function = functools.partial(pools.get(kind, operations.local_product), kernel(name))
    x, dy = normal(rng, 90, channels, batch), normal(rng, 150, features, batch)
    y, dx, *dw = differentiate(function, table, dy, Haloed(x[:split], x[split:]), *weights)
    assert len(dx.part) == split
    assert_close((y, np.concatenate(dx), *dw), differentiate(function, table, dy, x, *weights))


@pytest.mark.parametrize("seed", range(8))
def test_few_features_of_an_input_that_is_batch_first(name, seed):
    """The native kernel reads it where it lies."""
    rng, dtype = np.random.default_rng(seed), (np.float32, np.uint8, np.float32, np.int8)[seed % 4]
    taps, channels = pick(rng, (16, 4), (7, 3), (256, 1), (5, 37), (19, 1))
    table = np.add.outer(np.arange(300) * pick(rng, 1, 5, taps + 1), np.arange(taps) - 3)
    inputs, features, batch = table.max() - 1, 1 + seed, pick(rng, 1, 6, 19)
    table = np.where((table < 0) | (table >= inputs), -1, table).astype(np.int32)
    table[200:] = random_table(rng, 100, taps, inputs) if seed % 3 == 0 else table[200:]
    x = rng.integers(-128, 128, (batch, inputs, channels)).astype(dtype)
    w, bias = normal(rng, 300, taps, channels, features), normal(rng, 300, features)
    dy = normal(rng, 300, features, batch)
    kernels = (kernel(name, threads, 1 << 18) for threads in (3, 1)[: 1 + ("native" in name)])
    products = (functools.partial(operations.local_product, k, batch_first=True) for k in kernels)
    (y, dx, *rest), *alone = (differentiate(f, table, dy, x, w, bias) for f in products)
    sums, backward = reference.local(table, x.astype(float), w.astype(float), bias)
    expected = backward(batch_first(dy))
    assert_close((batch_first(y), *rest), (sums, *expected[1:]))
    if dtype == np.float32:
        assert_close(dx, expected[0])
        for each in alone:
            jax.tree.map(np.testing.assert_array_equal, (y, dx, *rest), each)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int8, np.int16, bool])
@pytest.mark.parametrize(("batch", "sliding"), [(1, True), (70, True), (300, True), (21, False)])
def test_a_rectified_product_of_an_input_that_is_batch_first(name, dtype, batch, sliding):
    rng = np.random.default_rng(batch)
    table = np.add.outer(np.arange(400) * 3, np.arange(5) - 2).astype(np.int32).clip(-1)
    table = table if sliding else random_table(rng, 400, 5, 1300)
    table[100:140] = -1
    x = rng.integers(-128, 128, (batch, 1300, 3)).astype(dtype)
    w, bias, dy = normal(rng, 400, 5, 3, 4), normal(rng, 400, 4), normal(rng, 400, 4, batch)
    options = {"batch_first": True, "rectify": True}
    product = functools.partial(operations.local_product, kernel(name, 3, 1 << 16), **options)
    y, dx, dw, dbias = differentiate(product, table, dy, x, w, bias)
    sums, backward = reference.local(table, x.astype(float), w.astype(float), bias)
    assert_close(batch_first(y), np.maximum(sums, 0))
    expected = backward(batch_first(dy * (y > 0)))
    assert_close((dw, dbias), expected[1:])
    if dtype is np.float32:
        assert_close(dx, expected[0])


@pytest.mark.optimised
def test_a_rectifier_keeps_a_nan(name):
    x, table = jax.numpy.float32([np.nan, -1, 2]).reshape(3, 1, 1), np.int32([[0], [1], [2]])
    w, bias = np.ones((3, 1, 1, 1), np.float32), np.zeros((3, 1), np.float32)
    table = for_kernel(kernel(name), table, 3, 3)
    y = operations.local_product(kernel(name), table, x, w, bias, rectify=True)
    np.testing.assert_array_equal(y.ravel(), [np.nan, 0, 2])


@pytest.mark.optimised
def test_max_pool_keeps_a_nan(name):
    x = jax.numpy.float32([1, np.nan, 3, 2]).reshape(4, 1, 1)
    y = operations.max_pool(kernel(name), np.int32([[0, 1], [1, 2], [2, 3]]), x)
    np.testing.assert_array_equal(y.ravel(), [np.nan, np.nan, 3])


@pytest.mark.parametrize("shape", [(1, 1), (0, 5), (3, 70), (131, 6), (64, 128), (333, 1001)])
def test_transpose(name, shape):
    x = normal(np.random.default_rng(0), *shape)
    np.testing.assert_array_equal(operations.transpose(kernel(name), x), x.T)


def test_transpose_of_several_axes(name):
    x = normal(np.random.default_rng(0), 3, 5, 1, 7)
    y, backward = jax.vjp(lambda x: operations.transpose(kernel(name), x, 3), x)
    np.testing.assert_array_equal(y, np.moveaxis(x, -1, 0))
    np.testing.assert_array_equal(backward(y)[0], x)


def test_taps_past_the_input_read_nothing(name):
    table = np.int32([[1, 2, 3, 2**31 - 1, -(2**31), -2]])
    x, w = np.ones((2, 1, 9), np.float32), np.ones((1, 6, 1, 1), np.float32)
    product = functools.partial(operations.local_product, kernel(name))
    y, dx, dw, _ = differentiate(product, table, x[:1], x, w, np.zeros((1, 1), np.float32))
    assert y.ravel().tolist() == [1] * 9
    assert dx[:, 0, 0].tolist() == [0, 1]
    assert dw.ravel().tolist() == [9, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("leading", [(200, 25), (25,)])
def test_the_thread_count_changes_no_bit(name, leading):
    rng = np.random.default_rng(0)
    table, dy = random_table(rng, 200, 25, 180), normal(rng, 200, 16, 32)
    operands = normal(rng, 180, 8, 32), normal(rng, *leading, 8, 16), normal(rng, 200, 16)
    one, many = (
        differentiate(
            functools.partial(operations.local_product, kernel(name, n)), table, dy, *operands
        )
        for n in (1, 7)
    )
    jax.tree.map(np.testing.assert_array_equal, one, many)


def test_is_chosen_by_name(name):
    assert choose_kernel(name, Mesh(jax.devices()[:1], "part")).name == name
    assert native.builds(), "the native kernel was not built; install GCC or Clang"
