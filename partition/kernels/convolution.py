"""A product with one kernel for all sites, as XLA's own convolution, which is cuDNN's on a GPU.

It runs on boxes. Its table is a pair: where each site of the input's box lies in the buffer, and
where each site of the result lies in the output's box. Either is None if it would move nothing.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from partition.kernels.buffers import Buffer, divided, joined
from partition.kernels.choice import KernelBackend
from partition.kernels.order import after
from partition.kernels.protocol import Geometry
from partition.kernels.varying import zeros


@dataclass(frozen=True)
class Convolution:
    """It takes the place of a back end, for a product and its two gradients."""

    backend: KernelBackend
    boxes: Geometry

    @property
    def dtype(self) -> str:
        return self.backend.dtype

    def run(self, call: str, *operands: Any, **options: Any) -> Any:
        assert not options.pop("batch_first")
        return getattr(self, call)(*operands, **options)

    def forward(self, table: Any, x: Buffer, w: Array, bias: Array, *, rectify: bool) -> Array:
        y = self._pick(table[1], self._convolve(self._pick(table[0], x), w)) + bias[:, :, None]
        return jax.nn.relu(y) if rectify else y

    def input_gradient(self, table: Any, w: Array, dy: Array, *, inputs: tuple[int, ...]) -> Buffer:
        like = zeros((math.prod(self.boxes.inputs), w.shape[1], dy.shape[2]), dy)
        (dx,) = jax.linear_transpose(lambda x: self._convolve(x, w), like)(self._boxed(table, dy))
        return self._put(table[0], dx, inputs)

    def weight_gradient(
        self, table: Any, x: Buffer, dy: Array, *, shape: tuple[int, ...]
    ) -> tuple[Array, Array]:
        # The table waits for dy, or XLA would keep the forward pass's box beside its buffer.
        x = self._pick(None if table[0] is None else after(dy, table[0]), x)
        backward = jax.linear_transpose(lambda w: self._convolve(x, w), zeros(shape, dy))
        return backward(self._boxed(table, dy))[0], dy.sum(2)

    def _pick(self, table: Array | None, x: Buffer) -> Array:
        return joined(x) if table is None else self.backend.run("pool", table, x, largest=False)

    def _put(self, table: Array | None, y: Array, sizes: tuple[int, ...]) -> Buffer:
        """The transpose of `_pick`."""
        if table is None:
            return divided(y, sizes)
        return self.backend.run("pool_gradient", table, None, y, inputs=sizes)

    def _boxed(self, table: Any, dy: Array) -> Array:
        return joined(self._put(table[1], dy.astype(jnp.float32), (math.prod(self.boxes.outputs),)))

    def _convolve(self, x: Array, w: Array) -> Array:
        boxes, grid = self.boxes, "DHW"[: len(self.boxes.inputs)]
        dtype = "float32" if self.backend.on_cpus else self.dtype  # a CPU only emulates bfloat16
        y = lax.conv_general_dilated(
            x.reshape(*boxes.inputs, *x.shape[1:]).astype(dtype),
            w.reshape(*boxes.window, *w.shape[1:]).astype(dtype),
            window_strides=boxes.strides,
            padding=boxes.padding,
            rhs_dilation=boxes.dilation,
            dimension_numbers=(f"{grid}CN", f"{grid}IO", f"{grid}CN"),
        )
        return lax.collapse(y, 0, len(grid)).astype(jnp.float32)
