"""What a strategy is given, and what it must give back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from partition.data import Batch, Examples
from partition.errors import UsageError
from partition.planning import Plan
from partition.runtime import Network
from partition.runtime.network import Table
from partition.runtime.program import ByLayer
from partition.training.losses import Loss

# Called in the caller's thread after each step, with its mean loss and its number of examples.
OnStep = Callable[[float, int], None]


@dataclass(frozen=True)
class Job:
    plan: Plan
    examples: Examples
    loss: Loss
    optimizer: optax.GradientTransformation
    seed: int


class Trainer(Protocol):
    """A strategy at work. Between epochs nothing runs, and `network` has the newest weights."""

    network: Network

    def run_epoch(self, epoch: int, on_step: OnStep) -> None: ...


class Objective:
    """A network's loss as a pure function of its weights, `{layer: {"kernel": ..., ...}}`."""

    def __init__(self, network: Network, loss: Loss) -> None:
        self._loss = loss
        self._structure, self.tables = nnx.graphdef(network), nnx.state(network, Table)

    def gradient(self, weights: ByLayer, tables: Any, batch: Batch) -> tuple[Array, ByLayer]:
        """The mean loss of the batch's real examples, and its gradient."""

        def mean_loss(weights: ByLayer) -> Array:
            network = nnx.merge(self._structure, {"layers": weights}, tables)
            try:
                losses = self._loss(network, dict(batch.arrays))  # type: ignore[arg-type]
            except (TypeError, KeyError, AttributeError) as error:
                error.add_note(
                    "The loss is called as loss(net, batch), with a Network and a dict with the "
                    f"keys {list(batch.arrays)}. It must call the network itself."
                )
                raise
            size = len(next(iter(batch.arrays.values())))
            if jnp.shape(losses) != (size,):
                raise UsageError(
                    f"the loss gave the shape {jnp.shape(losses)}; it must give one value for each "
                    f"example, {(size,)}"
                )
            total = jnp.where(jnp.arange(size) < batch.real, losses, 0).sum()
            return total / jnp.asarray(batch.real, total.dtype)

        return jax.value_and_grad(mean_loss)(weights)


def weights_of(network: Network) -> ByLayer:
    return nnx.to_pure_dict(nnx.state(network, nnx.Param))["layers"]


def apply_gradient(
    optimizer: optax.GradientTransformation, weights: ByLayer, state: Any, gradient: ByLayer
) -> tuple[ByLayer, Any]:
    updates, state = optimizer.update(gradient, state, weights)
    return optax.apply_updates(weights, updates), state
