"""Values that are the same for all examples."""

from typing import Any

import numpy as np

from partition.ir.arrays import Data
from partition.ir.nodes import Param, Shape
from partition.ir.primitive import Primitive
from partition.primitives.deferred import Array, Context, OnnxContext, kernels


class Stored(Primitive):
    """A constant, which is `data`. Or the weight "value", or its rows that `data` numbers."""

    packs = True

    def __init__(self, shape: Shape, data: Data | None, value: Param | None = None) -> None:
        super().__init__(shape, [], [], {"value": value} if value else {})
        self.data = data

    def run(self, c: Context, *operands: Any) -> Array:
        rows = c.weights["value"] if self.params else c.tables["data"]
        rows = kernels.take(rows, c.tables["data"]) if self.params and self.data else rows
        return c.clear_padding(rows.reshape(len(rows), self.features, 1))

    def export(self, c: OnnxContext, *operands: str) -> str:
        rows: Any = self.data and self.data.rows(np.arange(self.sites))
        if not self.params:
            return c.b.constant(rows.reshape(1, self.sites, self.features))
        value = c.b.constant(c.weight("value"))
        return c.b("Gather", value, rows, axis=1) if self.data else value
