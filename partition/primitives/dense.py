"""The product in which each output reads all of the input."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from partition.ir.connectivity import Everything, SameSite
from partition.ir.feature_groups import repeat
from partition.ir.layouts import Layout, Value
from partition.ir.lowering import Lowering
from partition.ir.moves import Scatter, Sum
from partition.ir.nodes import Node, Param
from partition.ir.operations import Inner
from partition.ir.parts import Parts, cut_line
from partition.ir.placement import Choice, Placement, Split, Work
from partition.primitives.affine import Affine
from partition.primitives.deferred import Array, Context, OnnxContext, jnp, kernels, lax


class DenseProduct(Affine):
    """Split by outputs, a device has the kernel's columns for its own features. Split by inputs, it
    has the rows for its own inputs, and the devices add up their sums. The rows for a sparse input
    are dealt out by a hash of their ids."""

    def __init__(self, x: Node, params: Mapping[str, Param], activation: Any) -> None:
        super().__init__(params["kernel"].shape[-1:], x, Everything(), params, activation)

    def splits(self, whole: bool, tied: bool) -> tuple[Split, ...]:
        return (Split.INPUTS,) if self.source.sparse else (Split.OUTPUTS, Split.INPUTS)

    def divide(self, choice: Choice, homes: Parts, above: Parts | None) -> Work:
        devices, sites, everywhere = len(homes.counts), self.source.sites, not choice.scatter
        if choice.split is Split.OUTPUTS:
            return Work(homes, self.reads)  # type: ignore[arg-type]
        if self.source.sparse:
            return Work(Parts(np.arange(devices), devices), [Everything()], everywhere=everywhere)
        units = choice.work or above or Parts(cut_line(sites, devices), devices)
        groups = len(units.owners) // sites
        return Work(units, [repeat(SameSite(), sites, groups)], groups, everywhere=everywhere)

    def inner(self, place: Placement, result: Value, lowering: Lowering) -> Inner:
        if place.split is Split.OUTPUTS:
            return Inner()
        sums = Value.of(self, Layout(), True)
        if place.result_parts:
            return Inner((lowering.move(Scatter, sums, result, "inner", place.parts),))
        return Inner((lowering.move(Sum, sums, result, "inner"),))

    @property
    def multiply_adds(self) -> float:
        return self.source.sites * self.source.features * self.sites

    def run(self, c: Context, *operands: Any) -> Array:
        (x,), bias, inputs = operands, c.weights.get("bias"), math.prod(self.source.shape)
        if c.place.split is Split.OUTPUTS and c.compute.inputs[0].layout.batch_first:
            y = self._times_kernel(c, "fi,bi->fb", x.reshape(len(x), inputs))
        elif c.place.split is Split.OUTPUTS:
            y = self._times_kernel(c, "fi,ib->fb", x.reshape(inputs, x.shape[2]))
        elif c.place.result_parts:
            y = c.move(self._own_sums(c, x))
        else:
            sums = self._own_sums(c, x)
            if bias is not None:  # each feature's is added once, by its owner
                spread = jnp.broadcast_to(bias[:, None], (len(bias), sums.shape[1]))
                sums = kernels.add_at(sums, c.tables["sites"], spread)
            return c.activate(self.activation, c.move(sums).T)
        return c.activate(self.activation, (y if bias is None else y + bias[:, None])[:, None])

    def _own_sums(self, c: Context, x: Any) -> Array:
        """[feature, batch], over the inputs whose rows of the kernel this device has."""
        if self.source.sparse:
            rows, values = c.weights["kernel"][:, :, None], x.values.reshape(-1, 1, 1)
            return kernels.propagate(c.backend, x.own_graph(), rows, values)[:, :, 0].T
        if (groups := c.place.groups) > 1:
            by_group = x.reshape(len(x) * groups, x.shape[1] // groups, x.shape[2])
            sites = c.reads["taps"][:, 0]
            x = kernels.take(by_group, jnp.where(sites >= 0, sites * groups + c.groups, -1))
        elif c.place.work.padded:  # what the padding holds would give its weights a gradient
            x = jnp.where(c.tables["work"][:, None, None] >= 0, x, 0)
        return self._times_kernel(c, "if,ib->fb", lax.collapse(x, 0, 2))

    def _times_kernel(self, c: Context, sums: str, x: Array) -> Array:
        """`sums` spells the product, as for a kernel in float32."""
        kernel, own = c.weights["kernel"], c.place.split is Split.OUTPUTS
        if not c.narrow:
            kernel = kernel if own else lax.collapse(kernel, 0, 2)
            return kernels.dense_product(c.backend, sums, kernel, x)
        x = (x.T if ",bi" in sums else x).astype(jnp.float32)[None]
        table, bias = (
            jnp.zeros((len(kernel), 1), jnp.int32),
            jnp.zeros_like(kernel[:, 0, 0], x.dtype),
        )
        y = kernels.narrow_product(c.backend, table, x, kernel, bias, batch_first=False)
        y = lax.collapse(y, 0, 2)[: c.place.parts.size if own else self.sites]
        if c.scale is None:
            return y
        return y * (kernels.take(c.scale, c.tables["sites"]) if own else c.scale)[:, None]

    def export_product(self, c: OnnxContext, x: str) -> str:
        b, kernel = c.b, c.weights["kernel"]
        return b.reshape(b("MatMul", b.reshape(x, len(kernel)), kernel), 0, 1)
