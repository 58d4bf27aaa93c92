"""Sandblaster L-BFGS (Dean et al. 2012). The coordinator sees only scalars: the vectors stay on the
shards, and replicas share out the gradient of all the examples."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import jax
import numpy as np

from partition.data import Position
from partition.dsl import Dropout
from partition.dsl.inputs import Weights
from partition.errors import UsageError, whole_number
from partition.storage import LazyArrays
from partition.training.job import Footprint, Halted, Job, OnStep, Outcome, Trainer
from partition.training.optimizer.states import export_state, import_state
from partition.training.server import Receipt, Replica, ReplicaOptions, Server, VectorShard
from partition.training.server.scheduler import Scheduler, by_home
from partition.training.strategies.lbfgs import WORKING_VECTORS, Lbfgs
from partition.workers.actors import Backend, Remote

_PUSHES = 16  # that a replica makes for one gradient, if there are portions enough
_MOST_PORTIONS = 8  # in one push
_PATIENCE = 1.25  # a copy is handed out once portions have taken this many times the usual time


@dataclass(frozen=True)
class Sandblaster:
    """L-BFGS on all the examples, with the last `history` pairs of vectors. It takes no optimiser.

    `batch_size` is the portion that a replica computes at once, and an epoch is one iteration. The
    run ends early once it has converged, or has stalled short of that.
    """

    replicas: int
    _: KW_ONLY
    history: int = 10

    def __post_init__(self) -> None:
        for name in ("replicas", "history"):
            value = whole_number(f"Sandblaster: {name}", getattr(self, name))
            object.__setattr__(self, name, value)

    @property
    def _footprint(self) -> Footprint:
        pairs = self.history + 1
        return Footprint(in_shards=2 * pairs + WORKING_VECTORS, in_replica=1, saved=pairs)

    def _start(self, job: Job, backend: Backend) -> Trainer:
        flow = job.plan.dataflow
        if bounded := sorted(flow.bounds.keys() - job.frozen):
            raise UsageError(
                f"Sandblaster cannot keep a weight within bounds, but {bounded[0]!r} has some; "
                "pass it through pt.Activation('softplus') instead, or use another strategy"
            )
        for node in flow.layers:
            if isinstance(node.layer, Dropout) and node.layer.rate:
                fault = "draws new masks at every call; leave it out"
            elif node.name in flow.running and node.name not in job.frozen:
                fault = (
                    "uses each portion's statistics; use LayerNorm, or leave it out of trainable"
                )
            else:
                continue
            raise UsageError(
                f"Sandblaster needs a loss that depends on the weights alone, but layer "
                f"{node.name!r} {fault}, or use another strategy"
            )
        return _Coordinator(job, backend, self)


def _patience(usual: float) -> float:
    return _PATIENCE * usual


class _HaltedError(Exception):
    """An iteration was given up."""


class ShardedVectors:
    """The vectors that L-BFGS works on."""

    def __init__(self, job: Job, backend: Backend, replicas: int) -> None:
        make_replica = partial(Replica, backend.share(replace(job, weights={})), ReplicaOptions())
        self.server = server = Server(job, backend, VectorShard, replicas, make_replica)
        self.scheduler = Scheduler(server.replicas, server.shards, _patience, renew=server.renew)
        portions = job.batches(job.plan.batch_size).ahead(Position())
        size = min(max(len(portions) // (_PUSHES * replicas), 1), _MOST_PORTIONS)
        self._tasks = [portions[i : i + size] for i in range(0, len(portions), size)]
        self.evaluations = 0
        self.halted: Halted = lambda: False

    def evaluate(self) -> float:
        receipts: list[Receipt] = []
        deal = by_home(len(self._tasks), len(self.server.replicas))
        if not self.scheduler.run(self._tasks, deal, receipts.append, self.halted):
            raise _HaltedError
        self.evaluations += 1
        shares = (loss for receipt in receipts for loss, _ in receipt.losses)
        return math.fsum(math.inf if share is None else share for share in shares)

    def dot(self, a: str, b: str) -> float:
        return sum(self.server.ask("dot", a, b))

    def combine(self, target: str, terms: Mapping[str, float]) -> None:
        self.server.ask("combine", target, terms)

    def drop(self, *names: str) -> None:
        self.server.ask("drop", *names)


class _Coordinator:
    def __init__(self, job: Job, backend: Backend, options: Sandblaster) -> None:
        self._job, self._vectors = job, ShardedVectors(job, backend, options.replicas)
        self._server, self._lbfgs = self._vectors.server, Lbfgs(self._vectors, options.history)
        self.network, self._history = self._server.network, options.history
        # A vector of the history never changes, so it need come from another process only once.
        self._remote = isinstance(backend, Remote)
        self._fetched: dict[str, tuple[Weights, ...]] = {}

    @property
    def ended(self) -> str | None:
        return self._lbfgs.ended

    @property
    def failed_replicas(self) -> int:
        return self._vectors.scheduler.failures

    def advance(self, first: Position, most: int | None, on_step: OnStep, halted: Halted) -> None:
        self._vectors.halted, self._vectors.evaluations = halted, 0
        with suppress(_HaltedError):
            loss = self._lbfgs.iterate()
            on_step(Outcome(loss, len(self._job.examples), self._vectors.evaluations))
        self._server.publish()

    def mend(self) -> None:
        self._server.mend(self._vectors.scheduler.next_generation())
        self._lbfgs, self._fetched = Lbfgs(self._vectors, self._history), {}

    def adopt(self, changed: bool) -> None:
        if changed:
            self._server.adopt()
            self._lbfgs.forget()
            self._lbfgs.loss, self._lbfgs.ended = None, None

    def state(self) -> LazyArrays:
        """The history, oldest first. The loss and the gradient are computed anew."""
        names = [name for pair in self._lbfgs.pairs for name in pair[:2]]
        scales = np.array(self._lbfgs.scales or (0.0, 0.0))
        new = [name for name in names if name not in self._fetched]
        pieces = zip(*self._server.ask("state", new), strict=True)
        known = self._fetched | dict(zip(new, pieces, strict=True))
        self._fetched = {name: known[name] for name in names if self._remote}
        trees = [
            {"history": [known[name][part] for name in names], "scales": scales}
            for part in range(len(self._server.shards))
        ]
        weights = self._job.leaves(self.network).trained
        return export_state(self.network, weights, trees, self._server.division)

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        weights = self._job.leaves(self.network).trained
        count = (len(state) - 1) // len(jax.tree.leaves(weights))
        pieces = self._server.division.divide(weights)
        like = [{"history": [own] * count, "scales": np.zeros(2)} for own in pieces]
        trees = import_state(self.network, weights, like, state, self._server.division)
        gradient, loss = trees[0]["scales"].tolist()
        self._lbfgs.scales = (gradient, loss) if gradient else None
        pairs = [self._lbfgs.new_names() for _ in range(count // 2)]
        names = [name for pair in pairs for name in pair]
        vectors = [dict(zip(names, tree["history"], strict=True)) for tree in trees]
        self._server.give("restore", vectors)
        for pair in pairs:
            self._lbfgs.remember(*pair)
