"""The layers of a model from `pt.trace`: one for each module's weights, and one for each output."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from partition.dsl.calls import Layer
from partition.ir.nodes import Node, Param, Shape
from partition.ir.primitive import Primitive
from partition.primitives import Held, Result


@dataclass(frozen=True)
class Module(Layer):
    """`weights` are pairs of a name and a shape. Those that are `divided` have their first axis,
    of one length, among the sites."""

    weights: tuple[tuple[str, Shape], ...]
    divided: tuple[str, ...]

    _takes: ClassVar = 0, 0, "nothing"

    def _expand(self) -> Primitive:
        sites = next((shape[0] for name, shape in self.weights if name in self.divided), 1)
        params = {
            name: Param(shape[1:], "site") if name in self.divided else Param(shape, "layer")
            for name, shape in self.weights
        }
        return Held(sites, params)


@dataclass(frozen=True)
class Traced(Layer):
    function: Any
    shape: Shape

    _takes: ClassVar = 1, math.inf, "the inputs and the modules"

    def _expand(self, *sources: Node) -> Primitive:
        return Result(self.function, self.shape, [x for x in sources if x.batched])
