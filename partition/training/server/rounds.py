"""A scheduler whose tasks count in rounds, each of which is one update of the shards.

Shards hold pushes until they are told which ones a round has. So all of them take the same, and a
push that comes from a replica after it was replaced changes nothing.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from partition.data import Position
from partition.errors import LostError
from partition.training.server.replicas import Receipt
from partition.training.server.scheduler import Deal, Scheduler
from partition.workers import actors
from partition.workers.actors import Actor, answers, ask_all

State = Mapping[str, np.ndarray]  # of a replica's optimiser
States = Callable[[], dict[int, State]]  # by replica

_GRACE = 0.1  # of a usual task's time, for which a round stays open once it has its quorum


def state_for(replica: int, states: Mapping[int, State]) -> State:
    """For one that is lost or late, another's stands in."""
    return states.get(replica, states[min(states)])


class Rounds(Scheduler):
    """A replica does one task in a round. A new one joins between rounds, with a copy of another's
    state, so that its schedules go on from where the run is."""

    def __init__(
        self,
        replicas: Sequence[Actor],
        shards: Sequence[Actor],
        patience: Callable[[float], float],
        renew: Callable[[int], Actor],
        quorum: int | None,
    ) -> None:
        super().__init__(replicas, shards, patience, renew=renew)
        self._quorum, self._closing = quorum or len(replicas), float("inf")
        self._pushed: dict[int, Receipt] = {}  # for the open round, by replica
        self._between = True  # whether the open round has handed out no task yet
        self._seated = dict(enumerate(replicas))  # the actors that have a state to go on with
        self._states: States = dict  # the newest that are known here
        self._asked: dict[int, Future[int]] = {}  # each replica, for its number of steps
        self._steps: dict[int, int] = {}  # their last answers

    def next_generation(self) -> int:
        self._pushed, self._between, self._closing = {}, True, float("inf")
        return super().next_generation()

    def states(self) -> tuple[list[str], States]:
        """The names in a state, and a function that waits for the replicas' present ones. So they
        cross the network while the run goes on."""
        before = self._states()
        while not before:  # for the names, and in case all are lost
            before = self._ask((self._free() or self._alive())[:1], "state")
        calls = {number: self._members[number].actor.call("state") for number in self._free()}

        @cache
        def states() -> dict[int, State]:
            found = {}
            for number, call in calls.items():
                with suppress(LostError):  # which its next task finds too
                    found[number] = answers([call], f"replica {number}")[0]
            return found or before

        self._states = states
        return [*state_for(0, before)], states

    def restore(self, states: Sequence[State]) -> None:
        """Replicas beyond those that were saved take copies in turn."""
        each = {number: states[number % len(states)] for number in range(len(self._members))}
        self._states, free = each.copy, self._free()
        for number in {*self._alive()} - {*free}:
            self._members[number].actor.call("restore", each[number])
        self._ask(free, "restore", each)

    def _alive(self) -> list[int]:
        return [number for number, member in enumerate(self._members) if not member.failed]

    def _free(self, seated: bool = True) -> list[int]:
        return [
            number
            for number in self._alive()
            if (member := self._members[number]).since is None
            and (member.actor is self._seated[number]) == seated
        ]

    def _ask(
        self, numbers: Sequence[int], method: str, each: Mapping[int, Any] | None = None
    ) -> dict[int, Any]:
        """The answers of those that give one. `each` has an argument for each."""
        calls, found = {}, {}
        for number in numbers:
            calls[number] = self._members[number].actor.call(
                method, *[each[number]] if each else ()
            )
        for number, call in calls.items():
            member = self._members[number]
            try:
                found[number] = answers([call], member.actor.name)[0]
            except Exception as error:
                member.generation = self._generation
                self._lose(number, error)
        return found

    def _hand_out(self, tasks: Sequence[Sequence[Position]], deal: Deal, alone: bool) -> None:
        new = self._free(seated=False)
        if new and (self._between or not self._working()):
            known = self._ask(self._free()[:1], "state") or self._states()
            each = {number: state_for(number, known) for number in new if known}
            for number in self._ask(new, "restore", each) if known else new:
                self._seated[number] = self._members[number].actor
        super()._hand_out(tasks, deal, alone)
        self._between = False

    def _allows(self, number: int) -> bool:
        return number not in self._pushed and self._members[number].actor is self._seated[number]

    def _working(self) -> bool:
        """Whether a live replica has a task that still counts."""
        orders = (order for number in self._live() for order in self._members[number].unpushed)
        return any(x.generation == self._generation and x.task in self._open for x in orders)

    def _pause(self) -> float:
        return min(super()._pause(), max(self._closing - time.monotonic(), 0.001))

    def _count(self, arrived: Mapping[int, Sequence[Receipt]]) -> list[Receipt]:
        self._pushed |= {number: receipt for number, own in arrived.items() for receipt in own}
        if len(self._pushed) >= self._quorum:
            self._closing = min(self._closing, time.monotonic() + _GRACE * self._usual)
        if not self._pushed or (self._working() and time.monotonic() < self._closing):
            return []
        receipts = sorted(self._pushed.values(), key=lambda receipt: receipt.task)
        self._pushed, self._between, self._closing = {}, True, float("inf")
        sizes = {x.ticket: sum(examples for _, examples in x.losses) for x in receipts}
        total = sum(sizes.values())
        loss = sum((loss or 0) * examples for x in receipts for loss, examples in x.losses) / total
        shares = {ticket: size / total for ticket, size in sizes.items()}
        stale = zip(*ask_all(self._shards, "close", shares, loss), strict=True)
        return [x._replace(staleness=max(own)) for x, own in zip(receipts, stale, strict=True)]

    def _check_stall(self, waited: float) -> float:
        """A task has many steps, so it may take longer than the deadline for one."""
        for number in self._alive() if waited > actors.STALL_SECONDS / 10 else ():
            if call := self._asked.get(number):
                if not call.done():
                    continue
                if not call.exception() and call.result() != self._steps.get(number, 0):
                    self._steps[number], waited = call.result(), 0.0
            self._asked[number] = self._members[number].actor.call("progress")
        return super()._check_stall(waited)
