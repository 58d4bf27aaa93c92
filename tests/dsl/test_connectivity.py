import numpy as np
import reference
from cases import random_window
from hypothesis import given, settings
from hypothesis import strategies as st

from partition.dsl import grids


@settings(max_examples=400)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(0, 2**32), st.floats(0, 1))
def test_a_window_reads_what_a_padded_array_shows(grid, seed, share):
    rng = np.random.default_rng(seed)
    size, strides, padding, dilation = random_window(rng, grid)
    window = grids.window((*grid, 1), size, strides, dilation, padding)
    expected = reference.windows(grid, size, strides, padding, dilation)
    assert (*window.grid, *window.shape) == expected.shape

    sites = np.flatnonzero(rng.random(window.grid) < share)
    taps = expected.reshape(-1, window.size)[sites]
    np.testing.assert_array_equal(window.taps(sites), taps)
    np.testing.assert_array_equal(window.sources(sites), np.unique(taps[taps >= 0]))
