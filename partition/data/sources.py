"""Turns whatever the user gives as data into sources of training and test examples."""

import os
import socket
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from partition.data.arrays import Arrays, require_here
from partition.data.hdf5 import read_hdf5
from partition.data.idx import find_idx, read_idx
from partition.data.libsvm import find_libsvm, open_libsvm
from partition.data.npy import read_archive, read_array
from partition.dsl.inputs import is_sparse
from partition.errors import MissingError, UsageError
from partition.formats import local_path

_READERS: dict[str, Callable[..., Mapping[str, Any]]] = {
    ".npz": read_archive,
    **dict.fromkeys([".h5", ".hdf5", ".hdf"], read_hdf5),
}


class Source(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, indices: np.ndarray, /) -> Mapping[str, Any]:
        """The examples at `indices`, which ascend, as arrays by name."""


def _reopen(path: Path, half: str, length: int) -> Source:
    require_here(path)
    source: Any = open_data(path, "data").get(half, ())
    if len(source) != length:
        raise UsageError(
            f"{path} has {len(source):,} examples on {socket.gethostname()}, but {length:,} where "
            "the run was started; give every node the same data"
        )
    return source


def open_data(data: Any, place: str, first_id: int | None = None) -> dict[str, Source]:
    """The sources in `data`: "train", "test" or both. What has no such division is "train".

    `first_id` is that of the LIBSVM files that the model was trained on.
    """
    if isinstance(data, str) and data in _BUILT_IN:
        return {**_divide(_BUILT_IN[data](), data)}
    if isinstance(data, str | os.PathLike):
        if files := find_libsvm(local_path(data)):
            return {**open_libsvm(files, first_id)}
        halves = _divide(_read(local_path(data)), str(data))
        for half, source in halves.items():
            source.reopen = partial(_reopen, Path(data).absolute(), half, len(source))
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
            dict(half) if isinstance(half, Mapping) and not is_sparse(half) else {name: half}
            for name, half in zip("xy", data, strict=True)
        )
        if both := x.keys() & y.keys():
            raise UsageError(f"{place} has {min(both)!r} in both x and y; rename one of them")
        data = x | y
    elif hasattr(data, "shape") and (hasattr(data, "__array__") or hasattr(data, "toarray")):
        data = {"x": data}
    if isinstance(data, Mapping):
        divided = {"x_train", "X_train"} & set(data) or (data and all(map(_half, data)))
        return {**_divide(data, place)} if divided else {"train": Arrays(data, place)}
    if isinstance(data, tuple | list) or not (
        hasattr(data, "__len__") and hasattr(data, "__getitem__")
    ):
        raise UsageError(
            f"{place} is a {type(data).__name__}; give a path, (x, y), a dict of arrays, or an "
            "object with len(data) and data[indices]"
        )
    return {"train": data}


def _read(path: Path) -> Mapping[str, Any]:
    kinds = "an .npz, .h5 or .svm file, a folder of IDX, .npy or .svm files, or the name 'digits'"
    if not path.exists():
        raise MissingError(f"the data {str(path)!r} does not exist; give {kinds}")
    if not path.is_dir():
        if not (read := _READERS.get(path.suffix.lower())):
            raise UsageError(f"the data {str(path)!r} is of no kind that is read; give {kinds}")
        return read(path, _half)
    if files := find_idx(path):
        return {name: read_idx(file) for name, file in files.items()}
    if files := {f.stem: f for f in path.glob("[!.]*.npy") if _half(f.stem)}:
        return {name: read_array(file) for name, file in files.items()}
    raise MissingError(
        f"{path} holds no file named like train-images-idx3-ubyte.gz or x_train.npy; give {kinds}"
    )


def _half(name: str) -> str | None:
    return next((half for half in ("train", "test") if str(name).endswith(f"_{half}")), None)


def _divide(arrays: Mapping[str, Any], place: str) -> dict[str, Arrays]:
    halves: dict[str, dict[str, Any]] = {}
    for name in arrays:
        if half := _half(name):
            if isinstance(arrays[name], Mapping):
                raise UsageError(f"{place}: {name!r} is a group; store one array under that name")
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
