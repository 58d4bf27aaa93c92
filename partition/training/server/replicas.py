"""One copy of the model on its own devices. It fetches weights and pushes gradients by part."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from partition.data import Batch, Position
from partition.errors import LostError, ShardError, ShardLostError
from partition.runtime.execution.program import ByLayer
from partition.runtime.mesh.devices import spans_processes
from partition.runtime.mesh.processes import everywhere
from partition.runtime.network import share_cores, without_weights
from partition.training.examples.feeding import Feeder
from partition.training.job import Job, Leaves
from partition.training.server.division import Division
from partition.training.server.pulling import Pulling, Slots, summed
from partition.training.server.shards import Push, SparseRows
from partition.training.stepping.objective import Objective, within
from partition.workers.actors import Actor, answers, item_of


class ReplicaOptions(NamedTuple):
    """How a replica works. The defaults are for portions of one batch of all the examples."""

    whole_batch: bool = True  # whether the examples are in order, and a loss is a share of the mean
    n_fetch: float = math.inf
    local_learning_rate: float = 0.0
    overlap: bool = False
    exchanges: bool = False  # whether a push's answer brings the weights, if they are due


class Order(NamedTuple):
    """One task: batches whose gradients are summed into one push."""

    generation: int
    task: int
    batches: Sequence[Position]
    fetch: bool  # whether it must wait for new weights first
    ticket: int = 0  # differs between the copies of a task


class Receipt(NamedTuple):
    """Says that every shard has a task's push."""

    generation: int
    task: int
    losses: list[tuple[float | None, int]]  # each batch's, or None if rejected, and its examples
    staleness: int = 0
    ticket: int = 0


class Replica:
    """At most one fetch and one push are under way, so that none pile up at a slow shard.

    One that spans processes has such an object in each. They must take the same steps, so they
    decide nothing by what has arrived so far. `crowd` is how many share a machine's cores.
    """

    def __init__(
        self,
        job: Job,
        options: ReplicaOptions,
        single: bool,
        shards: Sequence[Actor],
        crowd: int,
        mesh: Mesh,
    ) -> None:
        self._options, self._spans = options, spans_processes(mesh)
        self._batches = job.batches(job.plan.batch_size, shuffle=not options.whole_batch)
        network = without_weights(job.plan, mesh, job.kernel)
        share_cores(network, crowd)
        program = network.program
        self._feeder, self._bounds = Feeder(program), program.plan.dataflow.bounds
        objective = Objective(job, network)
        self._tables, self._division = objective.tables, Division(program, single)
        keeps = options.n_fetch > 1 and not options.whole_batch
        self._pulling = Pulling(program, job.pulled, self._division, keeps)
        self._leaves = job.leaves(network)
        shardings = trained, running, _ = Leaves._make(map(program.shardings, self._leaves))
        # A lone CPU device computes on its shard's arrays as they are.
        self._direct = mesh.size == 1 and mesh.devices.flat[0].platform == "cpu"
        self._direct &= not (program.plan.dataflow.lookups or program.plan.dataflow.graphs)
        examples = len(job.examples) if options.whole_batch else None

        def gradient(leaves: Leaves, tables: Any, batch: Batch) -> tuple[Array, ByLayer, ByLayer]:
            loss, gradient, running = objective.gradient(leaves, tables, batch, examples)
            # Decided here, so that all shards agree. Optimisers square what they are given.
            squares = sum(jnp.vdot(x, x) for x in jax.tree.leaves((gradient, running)))
            return jnp.where(jnp.isfinite(squares), loss, jnp.nan), gradient, running

        self._gradient = jax.jit(
            gradient, in_shardings=(shardings, None, None), out_shardings=(None, trained, running)
        )
        self._compiled, self._dtype = False, job.plan.dtype
        self._abandoned = -1
        self._age = 0  # the batches since a fetch began
        self._versions: list[int] = []
        self.connect(shards)

    def connect(self, shards: Sequence[Actor]) -> None:
        """Uses these shards from now on, and drops any calls under way to earlier ones."""
        self._shards, self._generation = [shards[number] for number in self._division.shards], -1
        self._fetching: list[Future[Any]] = []
        self._coming: list[Future[Any]] = []  # a fetch that went with the last push
        self._pushing: tuple[Receipt, list[Future[Any]]] | None = None

    def prepare(self) -> list[Receipt]:
        """Compiles, so that no task waits for a replica that joins a run under way."""
        self._lower(self._load(Position()))
        return []

    def work(self, order: Order | None) -> list[Receipt]:
        """Does a task, or with None waits for the last push. Gives what has arrived since."""
        if order is None:
            return self._settle()
        if order.generation != self._generation or order.fetch:
            self._start_fetch(with_frozen=order.generation != self._generation)
            self._end_fetch()
            self._generation = order.generation
        accrued, versions, rows = None, None, list[list[SparseRows]]()
        losses: list[tuple[float | None, int]] = []
        for position in order.batches:
            if order.generation <= self._abandoned and not self._spans:
                return self._settle()
            batch = self._load(position)
            if not self._compiled:
                self._feeder.check_alike()
                self._compile(batch)
            self._refresh()
            if versions is None:
                versions = self._versions
                before = running = self._leaves.running
            leaves = self._leaves._replace(running=running)
            leaves = self._pulling.filled(leaves, batch, self._pull, rows)
            loss, gradient, statistics = self._gradient(leaves, self._tables, batch)
            value = float(np.asarray(loss))
            losses.append((value if math.isfinite(value) else None, batch.real))
            if not math.isfinite(value):
                continue
            gradient, touched = self._pulling.detach(gradient, batch)
            rows.append(touched)
            if rate := self._options.local_learning_rate:
                stepped = within(self._bounds, _less(self._leaves.trained, rate, gradient))
                self._leaves = self._leaves._replace(trained=stepped)
                self._pulling.descend(touched, rate)
            accrued, running = gradient if accrued is None else _plus(accrued, gradient), statistics
        receipts = self._settle()
        self._start_push(
            Receipt(order.generation, order.task, losses), accrued, rows, versions, before, running
        )
        return receipts if self._options.overlap else self._settle()

    def abandon(self, generation: int) -> None:
        """Stops any work on that generation, which other replicas have finished."""
        self._abandoned = generation

    def _load(self, position: Position) -> Batch:
        if self._direct:
            return self._batches[position]
        return self._feeder.load(self._batches, position)

    def _lower(self, batch: Batch) -> None:
        leaves = self._pulling.filled(self._leaves, batch, None)
        self._gradient.lower(leaves, self._tables, batch).compile()

    def _pull(self, slots: list[Slots]) -> list[Any]:
        with everywhere():
            asked = zip(self._shards, slots, strict=True)
            return from_shards([shard.call("pull", own) for shard, own in asked])

    def _compile(self, batch: Batch) -> None:
        """Compiles, and fetches again, since others may have made many updates meanwhile."""
        self._lower(batch)
        self._compiled = True
        self._start_fetch()
        self._end_fetch()

    def _refresh(self) -> None:
        """Before a batch. A fetch that overlaps is used now if it is there, or else next time."""
        self._end_fetch()
        if self._age >= self._options.n_fetch:
            self._start_fetch(self._coming)
            there = not self._spans and all(call.done() for call in self._fetching)
            if there or not self._options.overlap:
                self._end_fetch()
        self._age += 1

    def _start_fetch(self, calls: Sequence[Future[Any]] = (), with_frozen: bool = False) -> None:
        self._fetching = [*calls] or [shard.call("fetch", with_frozen) for shard in self._shards]
        self._age, self._coming = 0, []

    def _end_fetch(self) -> None:
        if self._fetching:
            with everywhere():
                pieces, *groups, versions = zip(*from_shards(self._fetching), strict=True)
            trained = pieces[0] if self._direct else self._division.join(pieces)
            running, frozen = map(self._division.join, groups)
            self._leaves = Leaves(trained, running, frozen or self._leaves.frozen)
            self._versions, self._fetching = list(versions), []
            self._pulling.forget()

    def _start_push(
        self,
        receipt: Receipt,
        gradient: ByLayer | None,
        rows: list[list[SparseRows]],
        versions: Any,
        *running: ByLayer,
    ) -> None:
        divide = self._division.divide
        if gradient is not None and self._dtype != "float32":
            gradient = _rounded(gradient, self._dtype)
        gradients = [None] * len(self._shards) if gradient is None else divide(gradient)
        losses = [loss for loss, _ in receipt.losses if loss is not None]
        count, loss = len(losses), sum(losses) / max(len(losses), 1)
        sums = [summed([own[i] for own in rows], self._dtype) for i in range(len(self._shards))]
        shares = zip(self._shards, gradients, sums, versions, *map(divide, running), strict=True)
        both = self._options.exchanges and self._age >= self._options.n_fetch
        calls = [
            shard.call(
                "exchange" if both else "push",
                Push(
                    receipt.generation, receipt.task, own, version, before, after, count, some, loss
                ),
            )
            for shard, own, some, version, before, after in shares
        ]
        self._pushing = receipt, [item_of(call, 0) for call in calls] if both else calls
        self._coming = [item_of(call, 1) for call in calls if both]

    def _settle(self) -> list[Receipt]:
        if self._pushing is None:
            return []
        (receipt, pushes), self._pushing = self._pushing, None
        with everywhere():
            return [receipt._replace(staleness=max(from_shards(pushes)))]


def from_shards(calls: list[Future[Any]]) -> list[Any]:
    try:
        return answers(calls)
    except LostError as error:
        raise ShardLostError(str(error)) from error
    except Exception as error:
        raise ShardError(f"a parameter shard failed. {type(error).__name__}: {error}") from error


@jax.jit(static_argnums=1)
def _rounded(gradient: ByLayer, dtype: str) -> ByLayer:
    return jax.tree.map(lambda g: g.astype(dtype), gradient)


@jax.jit
def _less(weights: ByLayer, rate: float, gradient: ByLayer) -> ByLayer:
    return jax.tree.map(lambda w, g: w - rate * g, weights, gradient)


@jax.jit(donate_argnums=0)
def _plus(accrued: ByLayer, gradient: ByLayer) -> ByLayer:
    return jax.tree.map(jnp.add, accrued, gradient)
