"""Collects the nodes and the constants of an ONNX graph. A value is known by its name."""

import hashlib
import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from partition.formats import check_exportable


class Builder:
    def __init__(self, reserved: Collection[str]) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[Any, Any] = {}
        self._names = (name for n in itertools.count() if (name := f"t{n}") not in reserved)
        self._bytes = 0

    def name(self) -> str:
        return next(self._names)

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """An input that is no name becomes a constant."""
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        results = [self.name() for _ in range(count)]
        self.nodes.append(helper.make_node(operator, names, results, **attributes))
        return results

    def constant(self, value: Any) -> str:
        """Equal ones, such as tied weights, are stored once."""
        array = np.asarray(value, order="C")
        array = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
        key = array.shape, array.dtype, hashlib.sha256(array.ravel().data).digest()
        if key not in self.constants:
            self._bytes += array.nbytes
            check_exportable(self._bytes)
            self.constants[key] = numpy_helper.from_array(array, self.name())
        return self.constants[key].name

    def reshape(self, x: str, *shape: int) -> str:
        """All but the batch axis."""
        return self("Reshape", x, [0, *shape])

    def spread(self, x: Any, like: str, *shape: int) -> str:
        """Broadcasts x to that shape, for each of the examples in `like`."""
        return self("Expand", x, self("Concat", self("Shape", like, end=1), shape, axis=0))
