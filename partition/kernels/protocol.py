"""What a back end says of its costs, which needs no JAX. `Portable` lists the arithmetic."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

NARROW = "bfloat16", "int8"  # the types of weights that only `forward` takes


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
