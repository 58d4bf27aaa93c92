"""Turns whatever the user gives as data into sources of training and test examples."""

import mmap
import os
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from partition.data.idx import find_idx, read_idx
from partition.errors import MissingError, UsageError
from partition.formats import reading


class Source(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, indices: np.ndarray, /) -> Mapping[str, Any]:
        """The examples at `indices`, which ascend, as arrays by name."""


class Arrays:
    """A source made of arrays, each with one row for each example.

    What came from a file is sent to another process as the file's name, and is read there.
    """

    def __init__(self, arrays: Mapping[str, Any], place: str) -> None:
        self.arrays = {name: np.asanyarray(array) for name, array in arrays.items()}
        self.place = place
        self.origin: tuple[Path, str] | None = None  # a path, and which half of its data this is
        lengths = {name: len(array) if array.ndim else None for name, array in self.arrays.items()}
        if len(set(lengths.values())) != 1 or None in lengths.values():
            raise UsageError(
                f"{place} has arrays of the lengths {lengths}; each needs one row for each example"
            )

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return {name: array[indices] for name, array in self.arrays.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        if self.origin:
            return _reopen, (*self.origin, len(self))
        mapped = {name: file for name, array in self.arrays.items() if (file := _mapping(array))}
        held = {name: array for name, array in self.arrays.items() if name not in mapped}
        return _map_again, (held, mapped, self.place)


def _mapping(array: np.ndarray) -> tuple[Any, ...] | None:
    """How to map it again, if it is a whole mapping of a named file, and no view of one."""
    if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) and array.mode != "c":
        order = "C" if array.flags.c_contiguous else "F"
        how = array.filename, array.dtype, "r", array.offset, array.shape, order
        return how if array.filename else None
    return None


def _map_again(held: dict[str, Any], mapped: dict[str, Any], place: str) -> Arrays:
    for name, how in mapped.items():
        _require_here(Path(how[0]))
        held[name] = np.memmap(*how)
    return Arrays(held, place)


def _reopen(path: Path, half: str, length: int) -> Source:
    _require_here(path)
    source: Any = open_data(path, "data").get(half, ())
    if len(source) != length:
        raise UsageError(
            f"{path} has {len(source):,} examples on {socket.gethostname()}, but {length:,} where "
            "the run was started; give every node the same data"
        )
    return source


def _require_here(path: Path) -> None:
    if not path.exists():
        raise MissingError(
            f"the data {str(path)!r} does not exist on {socket.gethostname()}; replicas read their "
            "own data, so put it at that path on every node, or give arrays"
        )


def open_data(data: Any, place: str) -> dict[str, Source]:
    """The sources in `data`: "train", "test" or both. What has no such division is "train"."""
    if isinstance(data, str) and data in _BUILT_IN:
        return {**_divide(_BUILT_IN[data](), data)}
    if isinstance(data, str | os.PathLike):
        halves = _divide(_read(Path(data)), str(data))
        for half, source in halves.items():
            source.origin = Path(data).absolute(), half
        return {**halves}
    if isinstance(data, tuple | list) and len(data) == 2:
        if isinstance(data[0], tuple):
            raise UsageError(
                f"{place} is a pair of pairs; give (x, y), and the other as test_data="
            )
        if isinstance(data[0], list) and len({np.shape(array) for array in data[0]}) > 1:
            raise UsageError(
                f"{place} has a list of arrays of unequal shapes; give several inputs as a dict by "
                "their names"
            )
        x, y = (
            dict(half) if isinstance(half, Mapping) else {name: half}
            for name, half in zip("xy", data, strict=True)
        )
        if both := x.keys() & y.keys():
            raise UsageError(f"{place} has {min(both)!r} in both x and y; rename one of them")
        data = x | y
    elif isinstance(data, np.ndarray):
        data = {"x": data}
    if isinstance(data, Mapping):
        return {**_divide(data, place)} if "x_train" in data else {"train": Arrays(data, place)}
    if isinstance(data, tuple | list) or not (
        hasattr(data, "__len__") and hasattr(data, "__getitem__")
    ):
        raise UsageError(
            f"{place} is a {type(data).__name__}; give a path, (x, y), a dict of arrays, or an "
            "object with len(data) and data[indices]"
        )
    return {"train": data}


def read_array(path: Path) -> np.ndarray:
    """An `.npy` file, mapped into memory."""
    if path.suffix not in ("", ".npy") or path.is_dir():
        raise UsageError(f"{path} is not an .npy file; save the examples as one array with np.save")
    with reading(path, "an .npy file of numbers"):
        return np.lib.format.open_memmap(path, mode="r")


def _read(path: Path) -> Mapping[str, Any]:
    kinds = "an .npz file, a folder of IDX or .npy files, or the name 'digits'"
    if not path.exists():
        raise MissingError(f"the data {str(path)!r} does not exist; give {kinds}")
    if not path.is_dir():
        with reading(path, "an .npz file of numbers"), path.open("rb") as file:
            archive = np.lib.npyio.NpzFile(file)
            return {name: archive[name] if _half(name) else None for name in archive}
    if files := find_idx(path):
        return {name: read_idx(file) for name, file in files.items()}
    if files := {f.stem: f for f in path.glob("[!.]*.npy") if _half(f.stem)}:
        return {name: read_array(file) for name, file in files.items()}
    raise MissingError(
        f"{path} holds no file named like train-images-idx3-ubyte.gz or x_train.npy; give {kinds}"
    )


def _half(name: str) -> str | None:
    return next((half for half in ("train", "test") if name.endswith(f"_{half}")), None)


def _divide(arrays: Mapping[str, Any], place: str) -> dict[str, Arrays]:
    halves: dict[str, dict[str, Any]] = {}
    for name in arrays:
        if half := _half(name):
            halves.setdefault(half, {})[name.removesuffix(f"_{half}")] = arrays[name]
    if not halves:
        raise UsageError(
            f"{place} holds the arrays {list(arrays)}; name them x_train, y_train, x_test, y_test"
        )
    return {half: Arrays(named, f"{place} ({half})") for half, named in halves.items()}


def _digits() -> dict[str, np.ndarray]:
    """scikit-learn's copy of UCI's 1,797 handwritten digits (Alpaydin and Kaynak), 8 by 8.

    The set has no division of its own, so every fifth example is held out.
    """
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise UsageError("the data 'digits' needs scikit-learn; pip install scikit-learn") from None
    digits = load_digits()
    x, y = digits.images.astype(np.uint8), digits.target
    held = np.arange(len(y)) % 5 == 0
    return {"x_train": x[~held], "y_train": y[~held], "x_test": x[held], "y_test": y[held]}


_BUILT_IN: dict[str, Callable[[], dict[str, np.ndarray]]] = {"digits": _digits}
