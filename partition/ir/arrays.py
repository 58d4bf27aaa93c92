"""Arrays that belong to a model: constants, a matrix's values, and where a parameter starts."""

import hashlib
from typing import Any, Protocol

import numpy as np


class RowData(Protocol):
    """Fixed numbers for each row of a value. A device gets those of its own rows, as a table."""

    @property
    def row_shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...

    def rows(self, numbers: np.ndarray) -> np.ndarray: ...


class Data:
    """A copy that cannot change, and so can be compared and hashed."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = np.array(array, "<f4" if array.dtype.kind == "f" else "<i4", order="C")
        self.array.flags.writeable = False
        content = hashlib.sha256(self.array.dtype.kind.encode())
        content.update(self.array.data)
        self.shape, self.digest = array.shape, content.hexdigest()[:32]
        self.row_shape, self.dtype = self.shape[1:][-1:], self.array.dtype

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        return self.array.reshape(-1, *self.row_shape)[numbers]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Data) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<{'×'.join(map(str, self.shape))} array, {self.digest}>"
