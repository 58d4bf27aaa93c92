"""Downpour SGD (Dean et al. 2012): replicas that train independently against parameter shards."""

from dataclasses import dataclass
from functools import partial

import jax
from flax import nnx
from jax.sharding import Mesh

from partition.data import Batches
from partition.errors import whole_number
from partition.runtime import Network
from partition.runtime.devices import independent_meshes
from partition.runtime.network import without_weights
from partition.training.job import Job, OnStep, Trainer, weights_of
from partition.training.replicas import Replica, divide
from partition.training.shards import Shard
from partition.training.threads import share_out


@dataclass(frozen=True)
class Downpour:
    """Each replica takes the next batch, fetches the weights, and pushes its gradient, at its own
    pace. There is one shard for each part, and it applies the optimiser to each push as it comes.

    The optimiser must be elementwise, since a shard sees only its own weights.
    """

    replicas: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "replicas", whole_number("Downpour: replicas", self.replicas))

    def _start(self, job: Job) -> Trainer:
        return _Asynchronous(job, independent_meshes(self.replicas, job.plan.devices))


class _Asynchronous:
    def __init__(self, job: Job, meshes: list[Mesh]) -> None:
        self.network = first = Network(job.plan, rngs=nnx.Rngs(job.seed), mesh=meshes[0])
        self._batches = Batches(job.examples, job.plan.batch_size, job.seed)
        self._replicas = [Replica(first, job.loss)] + [
            Replica(without_weights(job.plan, mesh), job.loss) for mesh in meshes[1:]
        ]
        hosts = jax.local_devices(backend="cpu")
        self._shards = [
            Shard(weights, job.optimizer, hosts[part % len(hosts)])
            for part, weights in enumerate(divide(weights_of(first)))
        ]

    def run_epoch(self, epoch: int, on_step: OnStep) -> None:
        workers = [partial(self._step, replica) for replica in self._replicas]
        share_out(self._batches.steps(epoch), workers, lambda result: on_step(*result))
        weights = self._replicas[0].join([shard.fetch() for shard in self._shards])
        nnx.update(self.network, {"layers": weights})

    def _step(self, replica: Replica, step: int) -> tuple[float, int]:
        batch = self._batches[step]
        loss, gradients = replica.gradient([shard.fetch() for shard in self._shards], batch)
        for shard, gradient in zip(self._shards, gradients, strict=True):
            shard.push(gradient)
        return loss, batch.real
