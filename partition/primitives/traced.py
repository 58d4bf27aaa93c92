"""A model that is ordinary JAX code. Its `code` runs and costs all of it at once, so these only
tell the rest of the package the shapes of its weights and of its outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from partition.ir.connectivity import Everything
from partition.ir.nodes import Node, Param, Shape
from partition.ir.placement import Split
from partition.ir.primitive import Primitive


class Held(Primitive):
    """Weights, of which those for each site are divided."""

    def __init__(self, sites: int, params: Mapping[str, Param]) -> None:
        super().__init__((sites, 1), [], [], params)


class Result(Primitive):
    pointwise = True

    def __init__(self, code: Any, shape: Shape, inputs: Sequence[Node]) -> None:
        super().__init__(shape, inputs, [Everything()] * len(inputs))
        self.code = code

    def splits(self, whole: bool, tied: bool) -> tuple[Split, ...]:
        return (Split.NONE,)
