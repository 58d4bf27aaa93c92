"""HDF5 files. A dataset that lies in one piece is mapped, as an `.npy` file is."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from partition.formats import open_hdf5, reading


def read_hdf5(path: Path, wanted: Callable[[str], object], deep: bool = False) -> dict[str, Any]:
    """With None for what is not `wanted`. The file stays open while a dataset of it is kept."""
    with reading(path, "an HDF5 file"):
        file = open_hdf5(path)
        names = [*file]
        if deep:
            file.visit(names.append)
        return {name: _mapped(file[name]) if wanted(name) else None for name in names}


def _mapped(x: Any) -> Any:
    plain = (
        isinstance(x, h5py.Dataset)
        and x.shape
        and x.dtype.kind in "iuf"
        and x.id.get_type() == h5py.h5t.py_create(x.dtype)  # HDF5 would convert nothing
        and not (x.chunks or x.external)
        and x.id.get_storage_size() == x.nbytes
    )
    offset = plain and x.id.get_offset()
    return np.memmap(x.file.filename, x.dtype, "r", offset, x.shape) if offset else x
