"""How a layer declares a weight, without making it."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from partition.dsl import arguments
from partition.errors import check_name
from partition.ir.nodes import Param, Shape


@dataclass(frozen=True)
class Weight:
    """An array of `shape` for each site, for each connection, or once for the whole layer.

    `per` is "site", "connection" or "layer". `init` is a number to fill it with, or a function
    `init(key, shape, dtype)`. By default the values are normal, with a variance of one over the
    number of values that a site reads.
    """

    shape: tuple[int, ...]
    _: KW_ONLY
    per: str = "site"
    init: float | Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        shape = arguments.sizes("Weight: shape", self.shape)
        object.__setattr__(self, "shape", (shape,) if isinstance(shape, int) else shape)
        check_name("Weight: per", self.per, ("site", "connection", "layer"))
        if self.init is not None and not callable(self.init):
            object.__setattr__(
                self, "init", arguments.number("Weight: init (if no function)", self.init)
            )


def kernel_and_bias(
    layer: Any, kernel: Shape, per: str, bias: Shape, bias_per: str = "site"
) -> dict[str, Param]:
    """Of a layer with the arguments `kernel_init` and `use_bias`."""
    params = {"kernel": Param(kernel, per, layer.kernel_init, is_kernel=True)}
    return params | ({"bias": Param(bias, bias_per, 0.0)} if layer.use_bias else {})
