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
    from jax import lax

    from partition.kernels import buffers, graphs, norms, operations, ragged, sitewise, varying
else:
    jax, jnp, lax = map(_Deferred, ("jax", "jax.numpy", "jax.lax"))
    buffers, graphs, norms, operations, ragged, sitewise, varying = (
        _Deferred(f"partition.kernels.{name}")
        for name in ("buffers", "graphs", "norms", "operations", "ragged", "sitewise", "varying")
    )

__all__ = ["buffers", "graphs", "jax", "jnp", "lax", "norms", "operations"]
__all__ += ["ragged", "sitewise", "varying"]
