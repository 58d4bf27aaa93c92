"""DiLoCo (Douillard et al. 2023): replicas that train alone, and meet once in many steps."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np
import optax

from partition.data import Position
from partition.errors import UsageError, whole_number
from partition.ir.parts import even_bounds
from partition.storage import LazyArrays
from partition.training.job import Footprint, Halted, Job, OnStep, Outcome, Trainer
from partition.training.optimizer.adapters import Adapters
from partition.training.optimizer.calling import check_optimizer
from partition.training.optimizer.ftrl import FtrlState
from partition.training.optimizer.states import OUTER, export_state, import_state, owned_by
from partition.training.server import AveragingShard, InnerReplica, Receipt, Rounds, Server
from partition.training.server.rounds import state_for
from partition.training.server.scheduler import in_order, patience
from partition.workers.actors import Backend, Remote

_LATE_FACTOR = 10  # a round waits no longer than this many usual tasks for a replica
_REPLICAS = "replicas"  # the name of their number in a saved state


@dataclass(frozen=True)
class DiLoCo:
    """In a round, each replica takes `inner_steps` steps from the shards' weights w with its own
    copy of the run's optimiser, and ends at wᵢ. The shards then give the mean of w − wᵢ, weighted
    by steps, to `outer_optimizer` as a gradient. That is by default
    `optax.sgd(0.7, momentum=0.9, nesterov=True)`.

    A round closes when every live replica has pushed, or soon after `quorum` of them have. A late
    replica's work goes into a later round. An epoch's end closes a round.
    """

    replicas: int
    _: KW_ONLY
    inner_steps: int = 50
    outer_optimizer: optax.GradientTransformation | None = field(default=None, repr=False)
    quorum: int | None = None

    def __post_init__(self) -> None:
        for name in ("replicas", "inner_steps"):
            object.__setattr__(self, name, whole_number(f"DiLoCo: {name}", getattr(self, name)))
        if self.quorum is not None:
            object.__setattr__(self, "quorum", whole_number("DiLoCo: quorum", self.quorum))
            if self.quorum > self.replicas:
                raise UsageError(
                    f"DiLoCo: quorum is {self.quorum}; give at most the number of replicas, "
                    f"which is {self.replicas}"
                )
        if self.outer_optimizer is not None:
            check_optimizer("DiLoCo: outer_optimizer", self.outer_optimizer)

    @property
    def _footprint(self) -> Footprint:
        """Shards have the weights, new ones, a momentum, and a push from each replica."""
        return Footprint(in_step=True, in_shards=3 + self.replicas, saved=1, states=self.replicas)

    def _check(self, job: Job, inner: Adapters) -> None:
        if self.outer_optimizer is None and inner.keeps(FtrlState):
            raise UsageError(
                "DiLoCo: FTRL computes the weights anew from its state, and can diverge under the "
                "default outer momentum; give outer_optimizer=optax.sgd(1.0), or use pt.Downpour"
            )
        most = math.ceil(len(job.examples) / (job.plan.batch_size * self.replicas))
        if most < self.inner_steps:
            logging.getLogger("partition").warning(
                "An epoch's end closes a round, so a replica takes at most %d inner steps, not %d.",
                most,
                self.inner_steps,
            )

    def _outer(self, job: Job) -> Adapters:
        given = self.outer_optimizer or nesterov()
        return Adapters(given, job.plan, job.frozen, "DiLoCo: outer_optimizer")

    def _start(self, job: Job, backend: Backend) -> Trainer:
        return _InRounds(job, backend, self)


def nesterov(rate: float = 0.7, momentum: float = 0.9) -> optax.GradientTransformation:
    return optax.sgd(rate, momentum=momentum, nesterov=True)


def tasks_of(batches: Sequence[Position], replicas: int, steps: int) -> list[Sequence[Position]]:
    """A task for each replica in each round. The last round shares out evenly what is left."""
    tasks = []
    for first in range(0, len(batches), replicas * steps):
        own = batches[first : first + replicas * steps]
        tasks += [own[a:b] for a, b in pairwise(even_bounds(len(own), min(replicas, len(own))))]
    return tasks


class _InRounds:
    ended = None

    def __init__(self, job: Job, backend: Backend, options: DiLoCo) -> None:
        self._job, self._options, outer = job, options, options._outer(job)
        self._batches = job.batches(job.plan.batch_size)
        bounds, remote = job.plan.dataflow.bounds, isinstance(backend, Remote)
        self._server = server = Server(
            replace(job, optimizer=outer.optimizer, elementwise=outer.elementwise, pulled=()),
            backend,
            partial(AveragingShard, outer.optimizer, bounds, remote),
            options.replicas,
            partial(InnerReplica, backend.share(replace(job, weights={}))),
        )
        self.network, late = server.network, partial(patience, _LATE_FACTOR)
        self._rounds = Rounds(server.replicas, server.shards, late, server.renew, options.quorum)

    @property
    def failed_replicas(self) -> int:
        return self._rounds.failures

    def advance(self, first: Position, most: int | None, on_step: OnStep, halted: Halted) -> None:
        def on_receipt(receipt: Receipt) -> None:
            for loss, examples in receipt.losses:
                on_step(Outcome(loss, examples, staleness=receipt.staleness))

        replicas, steps = self._options.replicas, self._options.inner_steps
        # Whole rounds, so that checkpoints change no result.
        most = most and math.ceil(most / (replicas * steps)) * replicas * steps
        tasks = tasks_of(self._batches.ahead(first, most), replicas, steps)
        self._rounds.run(tasks, in_order(len(tasks)), on_receipt, halted)
        self._server.publish()

    def mend(self) -> None:
        self._server.mend(self._rounds.next_generation())

    def adopt(self, changed: bool) -> None:
        if changed:
            self._server.adopt()
            self._server.reconnect()

    def state(self) -> LazyArrays:
        """The first replica's has the names that any other strategy goes on from."""
        server, weights = self._server, self._job.leaves(self.network).trained
        outer = export_state(self.network, weights, server.ask("state"), server.division)
        state = {OUTER + name: make for name, make in outer.items()}
        names, states = self._rounds.states()

        def inner(number: int, name: str) -> np.ndarray:
            return state_for(number, states())[name].copy()

        state[_REPLICAS] = partial(np.array, self._options.replicas)
        for number in range(self._options.replicas):
            state |= {_owner(number) + name: partial(inner, number, name) for name in names}
        return state

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        """A run that was saved under another strategy starts its outer optimiser anew."""
        saved = range(int(state.get(_REPLICAS, 1)))[: self._options.replicas]
        self._rounds.restore([dict(owned_by(_owner(number), state)) for number in saved])
        if _REPLICAS in state:
            outer = owned_by(OUTER, state)
            server, weights = self._server, self._job.leaves(self.network).trained
            like, what = server.ask("state"), "outer optimiser"
            trees = import_state(self.network, weights, like, outer, server.division, what)
            server.give("restore", trees)


def _owner(replica: int) -> str:
    return f"replica {replica}" if replica else ""
