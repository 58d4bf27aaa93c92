"""Products with a trained kernel, which end in a bias and an activation."""

from collections.abc import Mapping
from typing import Any

from partition.ir.connectivity import SameSite
from partition.ir.nodes import Node, Param, Shape
from partition.ir.placement import Placement
from partition.ir.primitive import Keeps, Primitive
from partition.primitives.deferred import Array, Context, OnnxContext, jnp, kernels


class Affine(Primitive):
    mixes = True

    def __init__(
        self, shape: Shape, x: Node, reads: Any, params: Mapping[str, Param], activation: Any
    ) -> None:
        super().__init__(shape, [x], [reads], params)
        self.activation = activation

    def rectifies(self, place: Placement) -> bool:
        """Whether its kernel applies the activation, a ReLU."""
        return False

    def kept(self, place: Placement) -> Keeps:
        return "result" if self.rectifies(place) else "sums" if self.activation else "inputs"

    def export(self, c: OnnxContext, *operands: str) -> str:
        y = self.export_product(c, *operands)
        y = c.b("Add", y, c.weight("bias")) if "bias" in self.params else y
        return c.activate(self.activation, y)

    def export_product(self, c: OnnxContext, x: str) -> str:
        raise NotImplementedError


class RowProduct(Affine):
    """Each row times one "kernel" `(in, out)`."""

    packs, in_chain = True, "rows"

    def __init__(self, x: Node, params: Mapping[str, Param], activation: Any) -> None:
        super().__init__((*x.grid, params["kernel"].shape[-1]), x, SameSite(), params, activation)

    def rectifies(self, place: Placement) -> bool:
        return self.activation == "relu"

    def run(self, c: Context, *operands: Array) -> Array:
        (x,), kernel, rectifies = operands, c.weights["kernel"], self.rectifies(c.place)
        bias = c.weights.get("bias", jnp.zeros(self.features, kernel.dtype))
        fused = rectifies and not c.padded  # which must be cleared afterwards
        y = kernels.linear_product(c.backend, x, kernel, bias, fused)
        y = c.activate(None if rectifies else self.activation, y)
        return kernels.rectified(c.backend, y) if rectifies and not fused else y

    def export_product(self, c: OnnxContext, x: str) -> str:
        return c.b("MatMul", x, c.weights["kernel"])
