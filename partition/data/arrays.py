"""Arrays as a source of examples, whether they lie in memory, in a mapped file or in HDF5."""

import mmap
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from partition.data.rows import is_stored, read_rows
from partition.dsl.inputs import by_rows, is_sparse
from partition.errors import MissingError, UsageError


class Arrays:
    """Each has one row for each example.

    What came from a file is sent to another process as the file's name, and is read there.
    """

    def __init__(self, arrays: Mapping[str, Any], place: str) -> None:
        self.ragged: list[str] = []  # a message for each list, if the model has no GraphInput
        self.arrays = {name: self._array(f"{place}: {name!r}", x) for name, x in arrays.items()}
        self.place = place
        self.reopen: Callable[[], Any] | None = None
        lengths = {name: x.shape[0] if x.shape else None for name, x in self.arrays.items()}
        if len(set(lengths.values())) != 1 or None in lengths.values():
            raise UsageError(
                f"{place} has arrays of the lengths {lengths}; each needs one row for each example"
            )

    def _array(self, place: str, given: Any) -> Any:
        if is_sparse(given):
            return by_rows(given)
        try:
            if isinstance(given, list | tuple) and any(map(is_sparse, given[:1])):
                raise ValueError("it is a list of sparse matrices")
            return given if is_stored(given) else np.asanyarray(given)
        except ValueError as error:
            self.ragged.append(f"{place} is no array ({error}); give examples of one shape")
            return np.fromiter(given, object, len(given))

    def __len__(self) -> int:
        return next(iter(self.arrays.values())).shape[0]

    def __getitem__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        batch = {}
        for name, array in self.arrays.items():
            try:
                batch[name] = read_rows(array, indices)
            except OSError as error:
                raise UsageError(
                    f"{self.place}: {name!r} cannot be read somewhere in examples {indices[0]} to "
                    f"{indices[-1]} ({error}); replace the file if it is damaged"
                ) from error
        return batch

    def __reduce__(self) -> tuple[Any, ...]:
        if self.reopen:
            return self.reopen, ()
        mapped = {name: file for name, array in self.arrays.items() if (file := _mapping(array))}
        held = {name: x for name, x in self.arrays.items() if name not in mapped}
        held = {name: x if is_sparse(x) else np.asarray(x) for name, x in held.items()}
        return _map_again, (held, mapped, self.place)


def require_here(path: Path) -> None:
    if not path.exists():
        raise MissingError(
            f"the data {str(path)!r} does not exist on {socket.gethostname()}; replicas read their "
            "own data, so put it at that path on every node, or give arrays"
        )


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
