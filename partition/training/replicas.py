"""One copy of the model on its own devices. It takes weights and gives gradients part by part."""

import jax
import numpy as np

from partition.data import Batch
from partition.runtime import Network
from partition.runtime.devices import PART, along, from_parts, to_parts
from partition.runtime.network import Weights
from partition.runtime.program import ByLayer
from partition.training.job import Objective
from partition.training.losses import Loss


class Replica:
    def __init__(self, network: Network, loss: Loss) -> None:
        objective = Objective(network, loss)
        self._tables, self._mesh = objective.tables, network._program.mesh
        self._gradient = jax.jit(objective.gradient, out_shardings=(None, along(self._mesh, PART)))

    def gradient(self, weights: list[Weights], batch: Batch) -> tuple[float, list[Weights]]:
        loss, gradient = self._gradient(self.join(weights), self._tables, batch)
        return float(loss), divide(gradient)

    def join(self, parts: list[Weights]) -> ByLayer:
        """Puts each part on its device, as one array for each weight."""

        def leaf(*pieces: np.ndarray) -> jax.Array:
            return from_parts(self._mesh, pieces[0].shape, pieces.__getitem__)

        return jax.tree.map(leaf, *parts)


def divide(weights: ByLayer) -> list[Weights]:
    """The inverse of `Replica.join`."""
    leaves, structure = jax.tree.flatten(weights)
    parts = zip(*map(to_parts, leaves), strict=True)
    return [jax.tree.unflatten(structure, part) for part in parts]
