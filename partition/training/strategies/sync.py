"""Replicas in step: one program over all of their devices."""

import time
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from partition.data import Position
from partition.errors import check_name, whole_number
from partition.runtime.communication.all_reduce import ALL_REDUCES
from partition.runtime.mesh.devices import PART, REPLICA, device_grid
from partition.storage import LazyArrays
from partition.training.job import Footprint, Halted, Job, OnStep, Outcome, Trainer
from partition.training.optimizer.states import owned_by
from partition.training.stepping.descent import Descent
from partition.workers.actors import Backend, Remote, answers

_CALL_SECONDS = 3.0  # for which a remote group is given steps at once, to spare round trips


@dataclass(frozen=True)
class Sync:
    """Each step averages the gradients of all replicas, as one replica would on a larger batch.

    `all_reduce` is "native" (XLA's own, which is NCCL on GPUs), "ring", "halving_doubling",
    "shuffle" or "hierarchical". All give the same result, to rounding.
    """

    replicas: int = 1
    _: KW_ONLY
    all_reduce: str = "native"

    def __post_init__(self) -> None:
        object.__setattr__(self, "replicas", whole_number("Sync: replicas", self.replicas))
        check_name("Sync: all_reduce", self.all_reduce, ALL_REDUCES)

    @property
    def _footprint(self) -> Footprint:
        return Footprint(in_step=True)

    def _start(self, job: Job, backend: Backend) -> Trainer:
        if isinstance(backend, Remote):
            return _RemoteSync(job, backend, self)
        return _LocalSync(job, self)


class _LocalSync(Descent):
    ended, failed_replicas = None, 0

    def __init__(self, job: Job, options: Sync) -> None:
        mesh = Mesh(device_grid(options.replicas, job.plan.devices), (REPLICA, PART))
        super().__init__(job, job.network(mesh), options.replicas, options.all_reduce)

    def advance(self, first: Position, most: int | None, on_step: OnStep, halted: Halted) -> None:
        self.take(self.batches.ahead(first, most), on_step, halted)

    def adopt(self, changed: bool) -> None:
        for layer, own in self._job.leaves(self.network).trained.items():
            for name in [*own]:  # a step uses up the arrays that it is given
                self.network.layers[layer][name].set_value(jnp.copy(own.pop(name)))

    def mend(self) -> None:
        """It has no process but the caller's own."""


class _Member(_LocalSync):
    """In each process of a remote group. It takes and gives only plain data."""

    def steps(self, first: Position, most: int) -> list[Outcome]:
        outcomes: list[Outcome] = []
        self.advance(first, most, outcomes.append, lambda: False)
        return outcomes

    def get_layer(self, layer: str) -> dict[str, np.ndarray]:
        return self.network._get_layer(layer)

    def set_layer(self, layer: str, arrays: dict[str, np.ndarray]) -> None:
        self.network._set_layer(layer, arrays)

    def state_names(self) -> list[str]:
        return [*self.state()]

    def state_array(self, name: str) -> np.ndarray:
        return self.state()[name]()


class _RemoteSync:
    """Has a remote group take the steps."""

    ended = None

    def __init__(self, job: Job, backend: Remote, options: Sync) -> None:
        self._new_group = partial(backend.group, partial(_Member, backend.share(job), options))
        self._group, self.failed_replicas = self._new_group(), 0
        self._job, self.network = job, job.network_at(backend.home)
        self._batches = job.batches(job.plan.batch_size * options.replicas)
        self._at_once = 1

    def advance(self, first: Position, most: int | None, on_step: OnStep, halted: Halted) -> None:
        batches, done = self._batches.ahead(first, most), 0
        while done < len(batches) and not halted():
            count, started = min(self._at_once, len(batches) - done), time.perf_counter()
            outcomes = self._ask("steps", batches[done], count)
            fitting = int(count * _CALL_SECONDS / (time.perf_counter() - started))
            done, self._at_once = done + count, max(fitting, 1)
            for outcome in outcomes:
                on_step(outcome)
        for layer in self._job.trainable:
            self.network._set_layer(layer, self._ask("get_layer", layer))

    def adopt(self, changed: bool) -> None:
        for layer in self.network.layers if changed else ():
            self._ask("set_layer", layer, self.network._get_layer(layer))

    def state(self) -> LazyArrays:
        return {name: self._ask("state_array", name).copy for name in self._ask("state_names")}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        self._ask("restore", dict(owned_by("", state)))

    def mend(self) -> None:
        self._group, self.failed_replicas = self._new_group(), self.failed_replicas + 1

    def _ask(self, method: str, *arguments: Any) -> Any:
        return answers([self._group.call(method, *arguments)], self._group.name)[0]
