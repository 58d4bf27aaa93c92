"""Reads rows at random from an array that may lie in a file, and be far larger than memory."""

import mmap
from typing import Any

import numpy as np

from partition.dsl.inputs import is_sparse

# Mapped pages count as the process's own until it lets go of them, and schedulers end a job for
# that. Reading one byte may map the whole huge page around it.
_KEPT_BYTES, _HUGE_PAGE = 64 << 20, 2 << 20


def is_stored(array: Any) -> bool:
    """Whether it is read only when it is indexed, as h5py's and Zarr's arrays are."""
    return hasattr(array, "chunks") and isinstance(getattr(array, "dtype", None), np.dtype)


def read_rows(array: Any, indices: np.ndarray) -> Any:
    if is_sparse(array):
        return array[indices]
    if is_stored(array) and len(indices):
        # For a list of indices, HDF5 takes up to a hundred times as long as for its runs.
        return np.concatenate([array[start:stop] for start, stop in _runs(indices)])
    pages = _large_mapping(array)
    if pages and array.flags.c_contiguous and len(indices):
        return _read_runs(np.asarray(array), pages, indices)
    rows = np.asarray(array[indices])
    if pages:
        pages.madvise(mmap.MADV_DONTNEED)
    return rows


def _read_runs(array: np.ndarray, pages: mmap.mmap, indices: np.ndarray) -> np.ndarray:
    base = np.frombuffer(pages, np.uint8).ctypes.data
    first, size = array.ctypes.data, array[:1].nbytes

    def advise(advice: int, start: int, stop: int, page: int) -> None:
        low = max((first + start * size) // page * page, base)
        high = -(-(first + stop * size) // page) * page
        pages.madvise(advice, low - base, high - low)

    # Unasked, the system would wait for each row in turn, and read ten times as much around it.
    for start, stop in (runs := _runs(indices)):
        advise(mmap.MADV_WILLNEED, start, stop, mmap.PAGESIZE)
    rows, done = np.empty((len(indices), *array.shape[1:]), array.dtype), 0
    for start, stop in runs:
        rows[done : (done := done + stop - start)] = array[start:stop]
        advise(mmap.MADV_DONTNEED, start, stop, _HUGE_PAGE)  # they stay in the system's cache
    return rows


def _runs(indices: np.ndarray) -> list[list[int]]:
    """The start and stop of each stretch of consecutive indices."""
    gaps = np.diff(indices) != 1
    return np.stack([indices[np.r_[True, gaps]], indices[np.r_[gaps, True]] + 1], 1).tolist()


def _large_mapping(array: Any) -> mmap.mmap | None:
    """The mapping under it, unless that may hold changes that its file does not."""
    if not isinstance(array, np.memmap) or array.mode == "c" or array.nbytes <= _KEPT_BYTES:
        return None
    while isinstance(array, np.ndarray):
        array = array.base
    return array
