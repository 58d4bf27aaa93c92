"""Downpour SGD (Dean et al. 2012): replicas that train independently against parameter shards."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import numpy as np

from partition.data import Position
from partition.dsl import BatchNorm
from partition.errors import UsageError, whole_number
from partition.storage import LazyArrays
from partition.training.job import Footprint, Halted, Job, OnStep, Outcome, Trainer
from partition.training.optimizer.states import export_state, import_state
from partition.training.server import (
    Clocks,
    OptimizingShard,
    Receipt,
    Replica,
    ReplicaOptions,
    Server,
)
from partition.training.server.scheduler import Scheduler, in_order, patience
from partition.workers.actors import Backend, Remote

_LATE_FACTOR = 30  # another replica takes over a task after this many usual ones


@dataclass(frozen=True)
class Downpour:
    """Each replica takes the next batch, fetches the weights, and pushes its gradient, at its own
    pace. There is one shard for each part, and it applies the optimiser to each push as it comes.

    A replica fetches every `n_fetch` of its steps, and pushes the sum of every `n_push` gradients.
    In between, it changes its own copy by SGD at `local_learning_rate`. With `overlap`, it computes
    on while a fetch or a push is under way. One replica takes the first `warmup_steps` alone. With
    `max_staleness`, none runs more steps than that ahead of the slowest.

    An optimiser that takes norms, uses shapes or reads the loss gets one shard for all parts.
    """

    replicas: int
    _: KW_ONLY
    n_fetch: int = 1
    n_push: int = 1
    local_learning_rate: float = 0.0
    warmup_steps: int = 0
    max_staleness: int | None = None
    overlap: bool = True

    def __post_init__(self) -> None:
        least = {"replicas": 1, "n_fetch": 1, "n_push": 1, "warmup_steps": 0}
        least |= {} if self.max_staleness is None else {"max_staleness": 0}
        for name, limit in least.items():
            value = whole_number(f"Downpour: {name}", getattr(self, name), limit)
            object.__setattr__(self, name, value)
        rate = self.local_learning_rate
        if not isinstance(rate, numbers.Real) or not 0 <= float(rate) < math.inf:
            raise UsageError(f"Downpour: local_learning_rate is {rate!r}; give a number, 0 or more")
        object.__setattr__(self, "local_learning_rate", float(rate))
        if not isinstance(self.overlap, bool):
            raise UsageError(f"Downpour: overlap is {self.overlap!r}; give True or False")

    @property
    def _footprint(self) -> Footprint:
        """An update makes new weights. A push under way, a sum and a local step keep a copy."""
        kept = self.overlap + (self.n_push > 1) + (self.local_learning_rate > 0)
        return Footprint(in_shards=1, in_replica=kept)

    def _start(self, job: Job, backend: Backend) -> Trainer:
        return _Asynchronous(job, backend, self)


class _Asynchronous:
    ended = None

    def __init__(self, job: Job, backend: Backend, options: Downpour) -> None:
        self._job, self._warmup = job, options.warmup_steps
        self._batches = job.batches(job.plan.batch_size)
        layers = (node.layer for node in job.plan.dataflow.layers)
        momenta = {str(x.name): x.momentum for x in layers if isinstance(x, BatchNorm)}
        bounds, remote = job.plan.dataflow.bounds, isinstance(backend, Remote)
        rate = options.local_learning_rate
        own = ReplicaOptions(False, options.n_fetch, rate, options.overlap, exchanges=remote)
        make_shard = partial(OptimizingShard, job.optimizer, bounds, momenta, remote)
        make_replica = partial(Replica, backend.share(replace(job, weights={})), own)
        self._server = server = Server(job, backend, make_shard, options.replicas, make_replica)
        self.network = server.network
        bound, self._size, clocks = options.max_staleness, options.n_push, None
        if bound is not None:
            self._size = min(self._size, bound + 1)  # or a replica would wait for its own push
            clocks = Clocks(options.replicas, bound, self._size)
        late = partial(patience, _LATE_FACTOR)
        self._scheduler = Scheduler(server.replicas, server.shards, late, clocks, server.renew)

    @property
    def failed_replicas(self) -> int:
        return self._scheduler.failures

    def advance(self, first: Position, most: int | None, on_step: OnStep, halted: Halted) -> None:
        def on_receipt(receipt: Receipt) -> None:
            for loss, examples in receipt.losses:
                on_step(Outcome(loss, examples, staleness=receipt.staleness))

        batches, warm = self._batches.ahead(first, most), max(self._warmup - first.step, 0)
        for stretch, alone in ((batches[:warm], True), (batches[warm:], False)):
            tasks = [stretch[i : i + self._size] for i in range(0, len(stretch), self._size)]
            if tasks and not self._scheduler.run(
                tasks, in_order(len(tasks)), on_receipt, halted, alone
            ):
                break
        self._server.publish()

    def mend(self) -> None:
        self._server.mend(self._scheduler.next_generation())

    def adopt(self, changed: bool) -> None:
        if changed:
            self._server.adopt()

    def state(self) -> LazyArrays:
        weights = self._job.leaves(self.network).trained
        return export_state(self.network, weights, self._server.ask("state"), self._server.division)

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        weights, like = self._job.leaves(self.network).trained, self._server.ask("state")
        trees = import_state(self.network, weights, like, state, self._server.division)
        self._server.give("restore", trees)
