"""Hands tasks to whichever replica is free, and hands them out again when one fails or is late.

It runs in the caller's thread, and sees no weights. Shards take each task's push once, so no task
counts twice however often it is done. The tasks of one `run` are a generation, and shards ignore
the pushes of earlier ones.
"""

import logging
import queue
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from partition.data import Position
from partition.errors import (
    ClusterError,
    LostError,
    ShardError,
    ShardLostError,
    TrainingError,
    UsageError,
)
from partition.training.server.clocks import Clocks
from partition.training.server.replicas import Order, Receipt
from partition.workers import actors
from partition.workers.actors import Actor, ask_all

LATE_SECONDS = 20.0  # the least after which `patience` calls a task late

Deal = Callable[[int], int | None]  # gives a replica a task that nobody has had, if one is left


def patience(factor: float, usual: float) -> float:
    return max(LATE_SECONDS, factor * usual)


def in_order(tasks: int) -> Deal:
    left = iter(range(tasks))
    return lambda replica: next(left, None)


def by_home(tasks: int, replicas: int) -> Deal:
    """Each replica always has the same run of tasks, so it reads the same data in order.
    When it is through, it takes the far half of the longest run that is left."""
    runs = [range(tasks * i // replicas, tasks * (i + 1) // replicas) for i in range(replicas)]

    def deal(replica: int) -> int | None:
        if not runs[replica]:
            other = max(range(replicas), key=lambda i: len(runs[i]))
            half = len(runs[other]) // 2
            runs[other], runs[replica] = runs[other][:half], runs[other][half:]
        own, runs[replica] = runs[replica], runs[replica][1:]
        return own[0] if own else None

    return deal


@dataclass
class _Member:
    actor: Actor
    since: float | None = None  # when its call began, if it is in one
    call: Future[Any] | None = None
    order: Order | None = None  # that of its call
    generation: int = -1  # in which its call began
    unpushed: list[Order] = field(default_factory=list)
    deaths: int = 0  # since it last finished a task
    failed: bool = False  # for good


class Scheduler:
    """`patience` gives the seconds after which a task is late, from the usual seconds of one.

    `renew` starts a replica in place of one that is lost.
    """

    def __init__(
        self,
        replicas: Sequence[Actor],
        shards: Sequence[Actor],
        patience: Callable[[float], float],
        clocks: Clocks | None = None,
        renew: Callable[[int], Actor] | None = None,
    ) -> None:
        self._renew, self.failures = renew, 0
        self._members = [_Member(actor) for actor in replicas]
        self._shards, self._patience, self._clocks = shards, patience, clocks
        self._returned = queue.SimpleQueue[tuple[int, Future[Any]]]()
        self._durations = defaultdict[int, deque[float]](partial(deque, maxlen=32))  # by length
        self._longest = 0  # the batches in this generation's longest task
        self._usual = self._late_after = float("inf")
        self._errors: list[BaseException] = []  # of the replicas that have failed for good
        self._generation, self._tickets = -1, count()
        self._open: dict[int, float] = {}  # tasks that are out, and when each was last handed out

    def next_generation(self) -> int:
        """Starts a generation. Tasks of earlier generations that are still out no longer count."""
        self._generation, self._open = self._generation + 1, {}
        return self._generation

    def run(
        self,
        tasks: Sequence[Sequence[Position]],
        deal: Deal,
        on_receipt: Callable[[Receipt], None],
        halted: Callable[[], bool],
        alone: bool = False,
    ) -> bool:
        """One generation, on all replicas or on one `alone`. Once `halted`, it finishes only the
        tasks that are out. Gives whether all were done."""
        ask_all(self._shards, "open", self.next_generation())
        left, waited, self._longest = len(tasks), 0.0, max(map(len, tasks), default=0)
        self._time_tasks()
        arrived: list[Receipt] = []
        try:
            while True:
                fresh = left > len(self._open) and not halted()
                if fresh or self._open:
                    self._hand_out(tasks, deal if fresh else lambda _: None, alone)
                for receipt in arrived:  # while the replicas work
                    on_receipt(receipt)
                if not (fresh or self._open):
                    return not left
                collected, seconds = {}, self._pause()
                try:
                    number, call = self._returned.get(timeout=seconds)
                except queue.Empty:
                    # Polls are counted, so that a suspended job is not taken for a stuck one.
                    waited = self._check_stall(waited + seconds)
                else:
                    collected[number] = self._collect(number, call)
                    left, waited = left - len(collected[number]), 0.0
                arrived = self._count(collected)
        finally:
            for member in self._members:
                if member.since is not None:
                    member.actor.call("abandon", self._generation)

    def _hand_out(self, tasks: Sequence[Sequence[Position]], deal: Deal, alone: bool) -> None:
        now, live = time.monotonic(), self._live()[: 1 if alone else None]
        long_ago = now - self._late_after
        if self._clocks:
            self._clocks.follow(live)
        for number, member in enumerate(self._members):
            if member.failed or member.since is not None:
                continue
            task = None
            if number in live and self._allows(number):
                task = self._choose(number, deal, long_ago)
            if task is not None:
                self._open[task] = now
                fetch = bool(self._clocks and self._clocks.begin(number, len(tasks[task])))
                order = Order(self._generation, task, tasks[task], fetch, next(self._tickets))
                self._send(number, order)
            elif member.unpushed:
                self._send(number, None)

    def _live(self) -> list[int]:
        """The replicas that have neither failed nor are late."""
        long_ago = time.monotonic() - self._late_after
        return [
            number
            for number, member in enumerate(self._members)
            if not member.failed and (member.since is None or member.since > long_ago)
        ]

    def _allows(self, number: int) -> bool:
        return not self._clocks or self._clocks.allow(number)

    def _pause(self) -> float:
        return min(actors.POLL_SECONDS, max(self._late_after / 4, 0.001))

    def _count(self, arrived: Mapping[int, Sequence[Receipt]]) -> list[Receipt]:
        """Given new receipts by replica, those whose pushes the shards have now applied."""
        return [receipt for own in arrived.values() for receipt in own]

    def _choose(self, number: int, deal: Deal, long_ago: float) -> int | None:
        """A failed replica's task, or else a new one, or else a copy of one that is late."""
        own = {o.task for o in self._members[number].unpushed if o.generation == self._generation}
        oldest = min(self._open.keys() - own, key=self._open.__getitem__, default=None)
        since = float("inf") if oldest is None else self._open[oldest]
        if since == -float("inf"):
            return oldest
        task = deal(number)
        return oldest if task is None and since < long_ago else task

    def _send(self, number: int, order: Order | None) -> None:
        member = self._members[number]
        member.since, member.order = time.monotonic(), order
        member.unpushed += [order] if order else []
        self._call(number, "work", order)

    def _call(self, number: int, method: str, *arguments: Any) -> None:
        member = self._members[number]
        member.generation = self._generation
        member.call = call = member.actor.call(method, *arguments)
        call.add_done_callback(lambda call: self._returned.put((number, call)))

    def _collect(self, number: int, call: Future[Any]) -> list[Receipt]:
        """The receipts that are the first of their tasks."""
        member = self._members[number]
        if call is not member.call:  # of an actor that has been given up since
            return []
        began, member.since = member.since, None
        if error := call.exception():
            self._lose(number, error)
            return []
        receipts: list[Receipt] = call.result()
        member.deaths = 0 if receipts else member.deaths
        pushed = {(receipt.generation, receipt.task) for receipt in receipts}
        member.unpushed = [
            order
            for order in member.unpushed
            if order.generation == self._generation and (order.generation, order.task) not in pushed
        ]
        if self._clocks:
            self._clocks.settle(number, sum(len(order.batches) for order in member.unpushed))
        if began and member.order and member.order.generation == self._generation:
            self._durations[len(member.order.batches)].append(time.monotonic() - began)
            self._time_tasks()
        current = (receipt for receipt in receipts if receipt.generation == self._generation)
        return [receipt for receipt in current if self._open.pop(receipt.task, None) is not None]

    def _time_tasks(self) -> None:
        """By the longest that were done, lest an epoch's short last ones make full ones late."""
        if length := max(self._durations, default=0):
            scale = max(self._longest / length, 1)
            self._usual = scale * statistics.median(self._durations[length])
            self._late_after = self._patience(self._usual)

    def _lose(self, number: int, error: BaseException) -> None:
        member = self._members[number]
        unpushed, member.unpushed, member.call = member.unpushed, [], None
        if isinstance(error, ShardLostError) and member.generation < self._generation:
            return  # the shard was replaced since, or else the next call fails too
        # A mistake in the data or the loss is no replica's fault, nor is a shard's, or Ctrl-C.
        if isinstance(error, UsageError | ShardError) or not isinstance(error, Exception):
            raise error
        self.failures, member.deaths = self.failures + 1, member.deaths + 1
        for order in unpushed:
            if order.generation == self._generation and order.task in self._open:
                self._open[order.task] = -float("inf")
        warn = logging.getLogger("partition").warning
        if isinstance(error, LostError):
            if self._renew and member.deaths < actors.LIVES:
                warn("A new replica takes the place of a lost one: %s.", error)
                member.actor = self._renew(number)
                member.since, member.order = -float("inf"), None  # so that nothing waits for it
                return self._call(number, "prepare")
            error = ClusterError(f"{error}, and was lost {member.deaths} times in a row")
        member.failed = True
        self._errors.append(error)
        if all(member.failed for member in self._members):
            raise self._errors[0]
        warn(
            "%s failed, and the others take over its data. %s: %s",
            member.actor.name.capitalize(),
            type(error).__name__,
            str(error).partition("\n")[0],
        )

    def _check_stall(self, waited: float) -> float:
        """Gives the seconds that count toward the deadline."""
        if waited >= actors.STALL_SECONDS:
            stuck = ", ".join(m.actor.name for m in self._members if m.since is not None)
            raise TrainingError(
                f"{stuck} finished no step in {actors.STALL_SECONDS:g} s; check that reading the "
                "data and the loss function return"
            ) from next(iter(self._errors), None)
        return waited
