"""Arrays as a source of examples, whether they lie in memory, in a mapped file or in HDF5."""

import mmap
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from partition.errors import MissingError, UsageError

# Pages that were read count as the process's own until it lets go of them, and schedulers end a
# job for that. The system maps some neighbours with each.
_MAPPED_BYTES, _AROUND_BYTES = 64 << 20, 64 << 10


class Arrays:
    """Each has one row for each example.

    What came from a file is sent to another process as the file's name, and is read there.
    """

    def __init__(self, arrays: Mapping[str, Any], place: str) -> None:
        self.arrays = {k: x if is_stored(x) else np.asanyarray(x) for k, x in arrays.items()}
        self.place, self._touched = place, 0
        self.reopen: Callable[[], Any] | None = None
        lengths = {name: x.shape[0] if x.shape else None for name, x in self.arrays.items()}
        if len(set(lengths.values())) != 1 or None in lengths.values():
            raise UsageError(
                f"{place} has arrays of the lengths {lengths}; each needs one row for each example"
            )

    def __len__(self) -> int:
        return next(iter(self.arrays.values())).shape[0]

    def __getitem__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        batch = {name: _rows(array, indices) for name, array in self.arrays.items()}
        self._touched += sum(x.nbytes + len(x) * _AROUND_BYTES for x in batch.values())
        if self._touched > _MAPPED_BYTES:
            self._touched = 0
            for array in self.arrays.values():
                if array.size > _MAPPED_BYTES // 8 and (pages := _pages(array)):
                    pages.madvise(mmap.MADV_DONTNEED)  # they stay in the system's cache
        return batch

    def __reduce__(self) -> tuple[Any, ...]:
        if self.reopen:
            return self.reopen, ()
        mapped = {name: file for name, array in self.arrays.items() if (file := _mapping(array))}
        held = {name: np.asarray(x) for name, x in self.arrays.items() if name not in mapped}
        return _map_again, (held, mapped, self.place)


def is_stored(array: Any) -> bool:
    """Whether it is read only when it is indexed, as h5py's and Zarr's arrays are."""
    return hasattr(array, "chunks") and isinstance(getattr(array, "dtype", None), np.dtype)


def require_here(path: Path) -> None:
    if not path.exists():
        raise MissingError(
            f"the data {str(path)!r} does not exist on {socket.gethostname()}; replicas read their "
            "own data, so put it at that path on every node, or give arrays"
        )


def _rows(array: Any, indices: np.ndarray) -> np.ndarray:
    if not (is_stored(array) and len(indices)):
        return np.asarray(array[indices])
    # For a list of indices, HDF5 takes up to a hundred times as long as for its runs, one by one.
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return np.concatenate([array[int(run[0]) : int(run[-1]) + 1] for run in runs])


def _pages(array: Any) -> mmap.mmap | None:
    """The mapping under it, unless that may hold changes that its file does not."""
    if not isinstance(array, np.memmap) or array.mode == "c":
        return None
    while isinstance(array, np.ndarray):
        array = array.base
    return array


def _mapping(array: np.ndarray) -> tuple[Any, ...] | None:
    """How to map it again, if it is a whole mapping of a named file, and no view of one."""
    if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) and array.mode != "c":
        order = "C" if array.flags.c_contiguous else "F"
        how = array.filename, array.dtype, "r", array.offset, array.shape, order
        return how if array.filename else None
    return None


def _map_again(held: dict[str, Any], mapped: dict[str, Any], place: str) -> Arrays:
    for name, how in mapped.items():
        require_here(Path(how[0]))
        held[name] = np.memmap(*how)
    return Arrays(held, place)
