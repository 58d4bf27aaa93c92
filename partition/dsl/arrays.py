"""Checks the arrays that are given to layers."""

import reprlib
from typing import Any

import numpy as np

from partition.errors import UsageError
from partition.ir.arrays import Data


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
