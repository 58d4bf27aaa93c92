"""Arrays that belong to a model: constants, a matrix's values, and where a parameter starts."""

import hashlib
import reprlib
from typing import Any

import numpy as np

from partition.errors import UsageError


class Data:
    """A copy that cannot change, and so can be compared and hashed."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = np.array(array, "<f4" if array.dtype.kind == "f" else "<i4", order="C")
        self.array.flags.writeable = False
        content = hashlib.sha256(self.array.dtype.kind.encode())
        content.update(self.array.data)
        self.shape, self.digest = array.shape, content.hexdigest()[:32]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Data) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<{'×'.join(map(str, self.shape))} array, {self.digest}>"


def _array(place: str, value: Any, kinds: str, wanted: str) -> np.ndarray:
    try:
        array = np.asarray(value.array if isinstance(value, Data) else value)
    except ValueError:  # rows of unequal lengths
        array = np.asarray(None)
    if array.dtype.kind not in kinds or not array.ndim or not array.size:
        raise UsageError(f"{place} is {reprlib.repr(value)}; give {wanted}")
    return array


def check_finite(place: str, array: np.ndarray) -> None:
    if not (good := abs(array) <= np.finfo(np.float32).max).all():
        at = np.unravel_index(good.argmin(), array.shape)
        raise UsageError(f"{place}{list(map(int, at))} is {array[at]}; give finite numbers")


def numbers(place: str, value: Any) -> Data:
    array = _array(place, value, "biuf", "a dense array of numbers, such as (rows, features)")
    check_finite(place, array)
    return Data(array.astype(np.float32))


def rows_of(count: int, place: str, value: Any) -> Data:
    """Numbers of the rows of an array that has `count`."""
    array = _array(place, value, "iu", "an array of whole numbers")
    if len(wrong := array[(array < 0) | (array >= count)]):
        raise UsageError(f"{place} names row {wrong[0]}; use rows 0 to {count - 1}")
    return Data(array)
