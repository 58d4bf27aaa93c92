"""Turns whatever the user gives as data into sources of training, validation and test examples."""

import os
import socket
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from partition.data.arrays import Arrays, require_here
from partition.data.hdf5 import read_hdf5
from partition.data.idx import find_idx, read_idx
from partition.data.libsvm import Numbering, open_libsvm
from partition.data.libsvm_files import find_parts, find_published, is_libsvm
from partition.data.npy import read_archive, read_array
from partition.dsl.inputs import is_sparse
from partition.errors import MissingError, UsageError, check_name
from partition.formats import local_path

HALVES = "train", "val", "test"

_KINDS = "an .npz, .h5 or LIBSVM file, a folder of IDX, .npy or LIBSVM files, or the name 'digits'"
_READERS: dict[str, Callable[..., Mapping[str, Any]]] = {
    ".npz": read_archive,
    **dict.fromkeys([".h5", ".hdf5", ".hdf"], read_hdf5),
}


class Source(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, indices: np.ndarray, /) -> Mapping[str, Any]:
        """The examples at `indices`, which ascend, as arrays by name."""


@dataclass(frozen=True)
class Renamed:
    """A file whose arrays have names of their own: `names["x_train"]` is that of "x_train"."""

    path: Path
    names: Mapping[str, str]
    strict: bool = True  # or else a name that the file lacks is passed over

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__


def _reopen(file: Renamed, half: str, length: int) -> Source:
    require_here(file.path)
    source: Any = open_data(file, "data", halves=[half]).get(half, ())
    if len(source) != length:
        raise UsageError(
            f"{file} has {len(source):,} examples on {socket.gethostname()}, but {length:,} where "
            "the run was started; give every node the same data"
        )
    return source


def open_data(
    data: Any,
    place: str,
    numbering: Numbering | None = None,
    halves: Collection[str] = ("train", "test"),
    trains: bool = True,
) -> dict[str, Source]:
    """The sources that `data` has of those `halves`. What has no such division is "train".

    `numbering` is how the LIBSVM files that the model was trained on were numbered. Data that
    `trains` the model settles that.
    """
    if isinstance(data, str) and data in _BUILT_IN:
        return {**_divide(_BUILT_IN[data](), data, halves)}
    if isinstance(data, str | os.PathLike):
        file = data if isinstance(data, Renamed) else Renamed(Path(data), {})
        path = local_path(data)
        if files := _libsvm_files(path, bool(file.names)):
            files = {half: files[half] for half in HALVES if half in files and half in halves}
            return {**open_libsvm(files, numbering, trains)}
        arrays = _renamed(file, halves) if file.names else _read(path, partial(_half, halves))
        found = _divide(arrays, str(data), halves)
        for half, source in found.items():
            source.reopen = partial(_reopen, replace(file, path=path.absolute()), half, len(source))
        return {**found}
    if isinstance(data, Mapping) and not is_sparse(data) and _is_divided(data, halves):
        return {**_divide(data, place, halves)}
    return {"train": _undivided(data, place)} if "train" in halves else {}


def _libsvm_files(path: Path, renamed: bool) -> dict[str, list[Path]]:
    """A lone file is for training."""
    if not path.is_dir():
        return {"train": [path]} if path.suffix.lower() not in _READERS and is_libsvm(path) else {}
    if (parts := find_parts(path)).keys() - {"val"}:
        return parts
    return {} if find_idx(path) or _npy_files(path, renamed) else find_published(path)


def _npy_files(folder: Path, any_name: bool) -> dict[str, Path]:
    return {f.stem: f for f in folder.glob("[!.]*.npy") if any_name or _half(HALVES, f.stem)}


def _is_divided(data: Mapping[str, Any], halves: Collection[str]) -> bool:
    """A model's inputs may have names that end in _val."""
    ends = {_half(HALVES, name) for name in data}
    all_named = None not in ends and ends - (set() if "val" in halves else {"val"})
    return bool({"x_train", "X_train"} & set(data) or all_named)


def _undivided(data: Any, place: str) -> Source:
    if isinstance(data, tuple | list) and len(data) == 2:
        if isinstance(data[0], tuple):
            raise UsageError(
                f"{place} is a pair of pairs; give (x, y), and the other as test_data="
            )
        if isinstance(data[0], list) and len({np.shape(array) for array in data[0]}) > 1:
            raise UsageError(
                f"{place} has a list of arrays of unequal shapes; give several inputs as a dict by "
                "their names, and so too a list of graphs and the values on them"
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
        return Arrays(data, place)
    if isinstance(data, tuple | list) or not (
        hasattr(data, "__len__") and hasattr(data, "__getitem__")
    ):
        raise UsageError(
            f"{place} is a {type(data).__name__}; give a path, (x, y), a dict of arrays, or an "
            "object with len(data) and data[indices]"
        )
    return data


def _read(path: Path, wanted: Callable[[str], object], deep: bool = False) -> Mapping[str, Any]:
    """With None for the arrays that are not wanted. `deep` looks into an HDF5 file's groups."""
    if not path.exists():
        raise MissingError(f"the data {str(path)!r} does not exist; give {_KINDS}")
    if not path.is_dir():
        if not (read := _READERS.get(path.suffix.lower())):
            raise UsageError(f"the data {str(path)!r} is of no kind that is read; give {_KINDS}")
        return read_hdf5(path, wanted, deep) if read is read_hdf5 else read(path, wanted)
    if files := find_idx(path):
        return {name: read_idx(file) if wanted(name) else None for name, file in files.items()}
    if files := _npy_files(path, deep):
        return {name: read_array(file) if wanted(name) else None for name, file in files.items()}
    raise MissingError(
        f"{path} holds no file named like train-images-idx3-ubyte.gz or x_train.npy; give {_KINDS}"
    )


def _renamed(file: Renamed, halves: Collection[str]) -> dict[str, Any]:
    """A name without a half is for training. Arrays with the usual names count too, but the name
    "x" replaces all of those for training."""
    roles = {k if _half(HALVES, k) else f"{k}_train": v.strip("/") for k, v in file.names.items()}
    needed = {stored for role, stored in roles.items() if _half(halves, role)}
    arrays = _read(file.path, lambda name: name in needed or _half(halves, name), deep=True)
    roles = {role: stored for role, stored in roles.items() if file.strict or stored in arrays}
    for role, stored in roles.items():
        check_name(f"{file}: the dataset for {role}", stored, arrays)
    replaced = "x" in file.names and "x_train" in roles
    usual = {
        name: x
        for name, x in arrays.items()
        if "/" not in name
        and (name not in roles.values() or name[:2] in ("x_", "y_"))
        and not (replaced and name.endswith("_train"))
    }
    return usual | {role: arrays[stored] for role, stored in roles.items()}


def _half(halves: Collection[str], name: str) -> str | None:
    return next((half for half in halves if str(name).endswith(f"_{half}")), None)


def _divide(arrays: Mapping[str, Any], place: str, halves: Collection[str]) -> dict[str, Arrays]:
    if not any(_half(HALVES, name) for name in arrays):
        raise UsageError(
            f"{place} holds the arrays {list(arrays)}; name them x_train, y_train, x_test, y_test, "
            "or on the command line say which is which, as in --dataset x_train=images"
        )
    found: dict[str, dict[str, Any]] = {}
    for name in arrays:
        if half := _half(halves, name):
            if isinstance(arrays[name], Mapping):
                raise UsageError(f"{place}: {name!r} is a group; store one array under that name")
            found.setdefault(half, {})[name.removesuffix(f"_{half}")] = arrays[name]
    return {half: Arrays(named, f"{place} ({half})") for half, named in found.items()}


def held_out(data: Any, place: str, numbering: Numbering | None, half: str) -> tuple[str, Source]:
    """That half of `data`, with its name; or else its training examples, or its only ones."""
    for each in dict.fromkeys([half, "train", *HALVES]):
        # LIBSVM's test files tell where their ids start only together with the training files.
        wanted = {each, "train"} if numbering is None else {each}
        if each in (found := open_data(data, place, numbering, wanted, trains=False)):
            return each, found[each]
    raise UsageError(f"{place} is empty; give at least one example")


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
