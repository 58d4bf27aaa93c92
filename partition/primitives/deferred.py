"""JAX and the kernels, imported when they are first used, so that planning never waits for them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as when it is pickled
            raise AttributeError(name)
        return getattr(import_module(self._module), name)


if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
    from jax import Array, lax

    from partition.kernels import interface as kernels
    from partition.kernels.buffers import Buffer
    from partition.runtime.execution.context import Context
    from partition.to_onnx.context import OnnxContext
else:
    Array = Buffer = Context = OnnxContext = Any
    jax, jnp, lax = map(_Deferred, ("jax", "jax.numpy", "jax.lax"))
    kernels = _Deferred("partition.kernels.interface")
