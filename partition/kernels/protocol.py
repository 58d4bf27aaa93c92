"""What a back end supplies: its arithmetic, and what that costs. The costs need no JAX."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from jax import Array

    from partition.kernels.buffers import Buffer
    from partition.kernels.ragged import End, Ragged, Table

NARROW = "bfloat16", "int8"  # the types of weights that only `forward` takes


class Arithmetic(Protocol):
    """Results are float32. `inputs` and `rows` are the sites of a part and of a halo apart.

    The first three are the gradients of Σ y·(w x + bias) by y, by x, and by w and the bias.
    """

    def forward(
        self, table: Table, x: Buffer, w: Array, bias: Array, *, batch_first: bool, rectify: bool
    ) -> Array: ...

    def input_gradient(
        self, table: Table, w: Array, dy: Array, *, inputs: tuple[int, ...], batch_first: bool
    ) -> Buffer: ...

    def weight_gradient(
        self, table: Table, x: Buffer, dy: Array, *, shape: tuple[int, ...], batch_first: bool
    ) -> tuple[Array, Array]: ...

    def dense(self, a: Array, b: Array, *, sums: str) -> Array: ...

    def linear(self, x: Array, w: Array, bias: Array | None, *, rectify: bool) -> Array: ...

    def linear_gradient(self, x: Array, dy: Array) -> tuple[Array, Array]: ...

    def row_norm(self, x: Array, scale: Array, bias: Array, *, epsilon: float) -> Array: ...

    def row_norm_gradient(
        self, x: Array, scale: Array, dy: Array, *, epsilon: float
    ) -> tuple[Array, ...]: ...

    def propagate(
        self, graph: Ragged, x: Buffer, w: Array, *, rows: tuple[int, ...], backwards: bool
    ) -> Buffer: ...

    def propagation_gradient(
        self, graph: Ragged, x: Buffer, dy: Array, *, shape: tuple[int, ...]
    ) -> Array: ...

    def gather(self, sites: Array, x: Buffer) -> Array: ...

    def aggregate(self, end: End, e: Array, *, rows: tuple[int, ...]) -> Buffer: ...

    def largest(self, targets: End, e: Array) -> Array: ...

    def softmax(self, targets: End, e: Array) -> Array: ...

    def pool(self, table: Array, x: Buffer, *, largest: bool) -> Array: ...

    def pool_gradient(
        self, table: Array, x: Buffer | None, dy: Array, *, inputs: tuple[int, ...]
    ) -> Buffer: ...

    def transpose(self, x: Array, *, leading: int) -> Array: ...

    def held(self, x: Array) -> Array:
        """`x`, as an array in memory, which XLA does not compute anew."""

    def huge_pages(self) -> Array: ...


class ProductSizes(NamedTuple):
    """The sizes of one device's share of a layer."""

    sites: int
    inputs: int
    connections: int  # of a window, its sites times its taps
    channels: int
    features: int
    batch: int
    ragged: bool = False
    shared: bool = False  # one kernel serves all sites
    batch_first: bool = False


class Geometry(NamedTuple):
    """Of a convolution from a box of `inputs` to one of `outputs`, with an entry for each axis."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]


class Workspace(NamedTuple):
    """What a back end holds for a product, beside its operands and results."""

    values: int = 0  # while it runs
    spare: float = 0  # of a convolution on a box: the sites computed for each that is needed
    looped: bool = False  # a loop makes the weights' gradient, which XLA then holds all step long


class KernelCosts(Protocol):
    @property
    def window_passes(self) -> float:
        """How often the values under a window cross the memory bus, for each site that reads."""

    def convolves(self, product: ProductSizes, axes: int, spare: float) -> bool:
        """Whether XLA's convolution is quicker for a shared kernel, despite its spare sites."""

    def schedules(self, product: ProductSizes) -> dict[str, tuple[int, Callable[..., Any]]]:
        """Tables of its own: the size of each, and how it follows from the connections' ends."""

    def workspace(self, product: ProductSizes) -> Workspace: ...
