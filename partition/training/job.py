"""What a strategy is given, and what it must give back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from partition.data import Batches, Examples, Position
from partition.dsl.inputs import Weights
from partition.kernels.choice import kernel_for_cpu
from partition.planning.plans import Plan
from partition.runtime import Network
from partition.runtime.execution.program import ByLayer
from partition.runtime.network import with_weights
from partition.storage import LazyArrays
from partition.training.scoring.losses import Loss


class Outcome(NamedTuple):
    """Of one step."""

    loss: float | None  # the mean, or None if the step was rejected
    examples: int  # that it used up of its epoch
    passes: int = 1  # that it made over them
    staleness: int | None = None  # in updates of a shard


class Footprint(NamedTuple):
    """The arrays of the weights' size that a strategy holds, beside the optimiser's."""

    in_step: bool = False  # whether the optimiser is on the devices, and applies gradients at once
    in_shards: int = 0
    in_replica: int = 0
    saved: int = 0  # in the process that starts a run on a cluster
    states: int = 1  # the copies of the optimiser's state, of which that process has each too


OnStep = Callable[[Outcome], None]  # called in the caller's thread
Halted = Callable[[], bool]


class Leaves(NamedTuple):
    """A network's weights by what training does to them, each as `{layer: {name: leaf}}`."""

    trained: ByLayer  # by the optimiser
    running: ByLayer  # statistics, which the network updates itself
    frozen: ByLayer


@dataclass(frozen=True)
class Job:
    plan: Plan
    examples: Examples
    loss: Loss
    optimizer: optax.GradientTransformation | None
    seed: int
    weights: Weights = field(default_factory=dict)  # to start from
    frozen: tuple[str, ...] = ()  # the layers that may not change
    kernel: str = "auto"
    # The layers on sparse inputs of whose kernels a step reads and updates only the touched rows.
    pulled: tuple[str, ...] = ()
    elementwise: bool = True  # whether the optimiser treats each value by itself

    @property
    def trainable(self) -> tuple[str, ...]:
        """The layers with weights that may change, in the model's order."""
        layers = self.plan.dataflow.layers
        return tuple(node.name for node in layers if node.weights and node.name not in self.frozen)

    def network(self, mesh: Mesh | None = None) -> Network:
        """As training starts. It is in inference mode, for testing and for the caller."""
        network = with_weights(self.plan, self.weights, self.seed, mesh=mesh, kernel=self.kernel)
        network.eval()
        return network

    def network_at(self, home: Mesh | None) -> Network:
        """The caller's copy: on the CPU devices `home`, or else on those that train."""
        kernel = self.kernel if home is None else kernel_for_cpu(self.kernel)
        return replace(self, kernel=kernel).network(home)

    def batches(self, size: int, shuffle: bool = True) -> Batches:
        # A loss calls the network on whatever it likes, so the network cannot know which rows are
        # padding. Where they would enter a statistic, the last batch is compiled at its own size.
        measured = self.plan.dataflow.running.keys() - self.frozen
        return Batches(self.examples, size, self.seed if shuffle else None, pad=not measured)

    def leaves(self, network: Network) -> Leaves:
        leaves = Leaves({}, {}, {})
        for layer, variables in network.layers.items():
            for name, variable in variables.items():
                changing = leaves.trained if isinstance(variable, nnx.Param) else leaves.running
                group = leaves.frozen if layer in self.frozen else changing
                group.setdefault(layer, {})[name] = variable.get_value()
        return leaves


class Trainer(Protocol):
    """A strategy at work. Between calls of `advance`, `network` has the newest weights."""

    network: Network

    @property
    def ended(self) -> str | None:
        """Why it can do no more, if so: "converged" or "stalled"."""

    @property
    def failed_replicas(self) -> int: ...

    def advance(self, first: Position, most: int | None, on_step: OnStep, halted: Halted) -> None:
        """Takes the steps from `first` on: to the end of the epoch, or `most` of them, or until it
        is `halted`. It leaves none out, and may go on to the end of a round."""

    def adopt(self, changed: bool) -> None:
        """Takes the network back from a caller, who may keep its arrays or have `changed` some."""

    def state(self) -> LazyArrays:
        """What it needs to go on, besides the weights, in shapes that do not depend on the plan."""

    def restore(self, state: Mapping[str, np.ndarray]) -> None: ...

    def mend(self) -> None:
        """Replaces the processes that are lost. It is then given its weights and state anew."""
