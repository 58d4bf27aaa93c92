"""What only the CUDA kernels have: precisions, tiles and stages. On a card, or on its stand-in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stand_in
from cases import assert_close, pick, tiered
from cuda_cases import Case

from partition.hardware.chips import CHIPS
from partition.kernels.cuda import narrow
from partition.kernels.cuda.backend import Cuda
from partition.kernels.cuda.schedule import Scheduled
from partition.kernels.cuda.tiles import BFLOAT16, FLOAT32, TF32, Workload, tiles
from partition.kernels.ragged import Ragged

PRODUCTS = "forward", "input_gradient", "weight_gradient"


def to_tf32(x):
    """Ten bits after the point."""
    fraction, exponent = np.frexp(x.astype(float))
    return np.ldexp(np.trunc(fraction * 2**11 + np.sign(x) / 2), exponent - 11)


ROUNDINGS = {
    TF32: to_tf32,
    BFLOAT16: lambda x: x.astype(jnp.bfloat16).astype(float),
    FLOAT32: np.float64,
}


@pytest.mark.parametrize("precision", [TF32, BFLOAT16])
@pytest.mark.parametrize("seed", tiered(range(12), range(4)))
def test_tensor_cores_sum_the_rounded_factors(seed, precision):
    rng = np.random.default_rng(seed)
    sizes = (int(rng.integers(1, pick(rng, 5, 20, most))) for most in (40, 40, 150))
    case = Case.random(rng, int(rng.integers(1, 20)), int(rng.integers(1, 30)), *sizes)
    for product in PRODUCTS:
        found = case.run(product, tiles(case.task(product, precision))[0])
        assert_close(found, case.expected(product, ROUNDINGS[precision]), 1e-5)


@pytest.mark.parametrize(
    ("setting", "dtype", "precision"),
    [(None, "float32", TF32), ("highest", "float32", FLOAT32), ("highest", "bfloat16", BFLOAT16)],
)
def test_the_precision_is_the_one_that_was_asked_for(setting, dtype, precision):
    case = Case.random(np.random.default_rng(0), 5, 6, 4, 3, 2)
    table = Scheduled(Ragged(*[None] * 6), *map(case.schedule, PRODUCTS[:2]))
    backend = Cuda(CHIPS["gpu"], dtype, card=stand_in.card())
    with jax.default_matmul_precision(setting):
        y = backend.forward(table, case.x, case.w, case.bias, batch_first=False, rectify=False)
    assert_close(y, case.expected("forward", ROUNDINGS[precision]), 1e-5)


@pytest.mark.parametrize("precision", tiered([TF32, BFLOAT16, FLOAT32], [TF32]))
@pytest.mark.parametrize("product", PRODUCTS)
def test_all_tiles_give_the_same_bits_over_several_stages(product, precision):
    case = Case.random(np.random.default_rng(0), 34, 33, 31, 35, 70, density=0.02)
    choices = tiles(case.task(product, precision))
    assert len(choices) > 2
    assert all(tile.sites < 33 for tile in choices)
    first, *others = (case.run(product, tile) for tile in [*choices, choices[0]])
    assert_close(first, case.expected(product, ROUNDINGS[precision]), 1e-5)
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize("precision", [TF32, BFLOAT16, FLOAT32])
@pytest.mark.parametrize("product", PRODUCTS)
def test_a_nan_reaches_only_the_results_that_depend_on_it(product, precision):
    """Tiles are padded, and a zero there would turn another row's NaN into one of its own."""
    case = Case.random(np.random.default_rng(1), 11, 9, 3, 5, 7)
    case.x[0, 0, 0] = case.w[0, 0, 0] = case.dy[0, 0, 0] = np.nan
    found = case.run(product, tiles(case.task(product, precision))[0])
    expected = np.isnan(case.expected(product))
    assert 0 < expected.mean() < 0.5
    np.testing.assert_array_equal(np.isnan(found), expected)


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.bfloat16])
def test_a_long_sum_of_narrow_weights_is_cut_among_warps(dtype):
    rng, table = np.random.default_rng(0), np.int32([[1], [-1], [0]])
    x, w, bias = (rng.integers(-3, 4, s) for s in ((2, 768, 2), (3, 1, 768, 16), (3, 16)))
    given = table, np.float32(x), jnp.asarray(w, dtype), np.float32(bias)
    backend = Cuda(CHIPS["gpu"], card=stand_in.card())
    found = backend.forward(*given, batch_first=False, rectify=True)
    sums = np.einsum("scf,scb->sfb", w[:, 0], x[table[:, 0]] * (table[:, :, None] >= 0))
    np.testing.assert_array_equal(found, np.maximum(sums + bias[:, :, None], 0))
    assert narrow.slices(3, 768, 16) == 6
    assert 256 * narrow.slices(256, 4096, 16) == 4096  # warps, for Dense(4096) of 4,096 values


def test_few_sites_have_a_tile_that_fills_an_h100():
    cifar = Workload("sums", 36, 36 * 9, 64, 64, 128, TF32)
    assert max(tile.grid(36) for tile in tiles(cifar)) >= 132
