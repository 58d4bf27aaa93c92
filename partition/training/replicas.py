"""One copy of the model on its own devices. It takes weights and gives gradients part by part."""

import jax

from partition.data import Batch
from partition.runtime import Network
from partition.runtime.devices import PART, along, to_parts
from partition.runtime.program import ByLayer
from partition.training.job import Objective
from partition.training.losses import Loss


class Replica:
    def __init__(self, network: Network, loss: Loss) -> None:
        objective = Objective(network, loss)
        self._tables = objective.tables
        self._sharding = along(network._program.mesh, PART)
        self._devices = list(network._program.mesh.devices.flat)
        self._gradient = jax.jit(objective.gradient, out_shardings=(None, self._sharding))

    def gradient(self, weights: list[ByLayer], batch: Batch) -> tuple[float, list[ByLayer]]:
        loss, gradient = self._gradient(self.join(weights), self._tables, batch)
        return float(loss), divide(gradient)

    def join(self, parts: list[ByLayer]) -> ByLayer:
        """Puts each part on its device, as one array for each weight."""

        def leaf(*pieces: jax.Array) -> jax.Array:
            shape = (len(pieces) * len(pieces[0]), *pieces[0].shape[1:])
            return jax.make_array_from_single_device_arrays(shape, self._sharding, list(pieces))

        return jax.tree.map(leaf, *map(jax.device_put, parts, self._devices))


def divide(weights: ByLayer) -> list[ByLayer]:
    """The inverse of `Replica.join`."""
    leaves, structure = jax.tree.flatten(weights)
    return [
        jax.tree.unflatten(structure, part) for part in zip(*map(to_parts, leaves), strict=True)
    ]
