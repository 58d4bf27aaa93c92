"""Which of a batch's examples a device has."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from partition.runtime.mesh.devices import PART, REPLICA


@dataclass(frozen=True)
class BatchSlice:
    """The batch is divided among the `replicas`, and each replica's among its `parts`."""

    total: int  # the examples of all replicas, without padding
    replicas: int
    parts: int = 1

    @property
    def size(self) -> int:
        """Of a replica."""
        return -(-self.total // self.replicas)

    @property
    def order(self) -> np.ndarray:
        """The example in each place of all devices. Padding repeats the one before it."""
        within = np.minimum(np.arange(self.share * self.parts), self.size - 1)
        numbers = np.add.outer(np.arange(self.replicas) * self.size, within)
        return np.minimum(numbers, self.total - 1).ravel()

    @property
    def examples(self) -> Array:
        """The numbers of this device's in the whole batch. Those of padding are past its end."""
        own = lax.iota(jnp.int32, self.share)
        if self.parts > 1:
            own += lax.axis_index(PART) * self.share
            own = jnp.where(own < self.size, own, self.total)
        return own + (lax.axis_index(REPLICA) * self.size if self.replicas > 1 else 0)

    def sum(self, x: Array) -> Array:
        """Over the last axis and the replicas, without padding. The axis is kept."""
        if self.total % (self.replicas * self.parts):
            x = jnp.where(lax.broadcast_to_rank(self.examples < self.total, x.ndim), x, 0)
        x = x.sum(-1, keepdims=True)
        return lax.psum(x, REPLICA) if self.replicas > 1 else x

    def for_each_replica(self, x: Array) -> Array:
        """A value that all replicas have, as each one's own."""
        return lax.pcast(x, REPLICA, to="varying") if self.replicas > 1 else x

    @property
    def share(self) -> int:
        """Of one device."""
        return -(-self.size // self.parts)
