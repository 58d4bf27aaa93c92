"""An actor as one or more processes that are placed together, watched, and ended together.

An actor is replaced and never restarted, and no call is repeated, so none answers with empty state.
"""

import copy
import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)
from rich.text import Text

from partition.errors import ClusterError, LostError, ShardError
from partition.workers.actors import BESIDE, then
from partition.workers.ray.hosts import HOST_OPTIONS, ReplicaHost, Seat, ShardHost
from partition.workers.ray.placement import Demand
from partition.workers.ray.serialization import pack

SILENT_SECONDS = 15.0  # a process that answers no ping for this long has stalled
START_SECONDS = 90.0  # for its first answer, which follows its imports
PLACE_SECONDS = 300.0  # for the cluster to find room, perhaps on a node that it must start
_BLAME_SECONDS = 2.0  # when one process of a group fails, another's death may yet explain it
_BROKEN_LINK = re.compile(r"gloo/transport/tcp|ncclRemoteError|remote process exited")


class Handle:
    """A one-process actor, as other actors call it."""

    def __init__(self, name: str, host: Any) -> None:
        self.name, self._host = name, host

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        return then(_send(self._host, method, arguments), partial(_result, self.name))


class Processes:
    """An actor, as the driver calls it. Once one process is lost, all calls fail with its `fate`.

    Ray's callbacks must not call Ray, so `watch` and `end` are for another thread.
    """

    def __init__(
        self,
        name: str,
        demand: Demand,
        options: dict[str, Any],
        make: Callable[[], object],
        module: str,
    ) -> None:
        self.name, self._demand, parcel = name, demand, pack(make)
        self.fate: BaseException | None = None
        self._lock, self._waiting = threading.Lock(), set[Future[Any]]()
        self._ended = False
        self._suspicion: BaseException | None = None
        self._unplaced = self._starting = self._suspected = 0.0  # seconds
        self._place, self._hosts = _start(demand)
        self._pings = [host.load.remote(module).future() for host in self._hosts]
        self._silences: list[float | None] = [None] * demand.processes  # None until it is there
        address = self._hosts[0].free_address.remote() if demand.processes > 1 else None
        for rank, host in enumerate(self._hosts):
            seat = Seat(rank, demand.processes, demand.devices, demand.kind == "CPU", options)
            host.build.remote(seat, address, [parcel])

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self.name, self._hosts[0])

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        future = Future[Any]()
        with self._lock:
            if self.fate:
                future.set_exception(self.fate)
                return future
            self._waiting.add(future)
        results: dict[int, Any] = {}
        for rank, host in enumerate(self._hosts):
            returned = partial(self._returned, future, results, rank)
            _send(host, method, arguments).add_done_callback(returned)
        return future

    def watch(self, seconds: float) -> None:
        """That long after the last time. The clock is not read, so a driver may be suspended."""
        if self.fate:
            return None
        for rank, ping in enumerate(self._pings):
            if ping.done() and ping.exception():
                return self.fail(_death(self.name, ping.exception()))
            if ping.done():
                self._pings[rank] = self._hosts[rank].ping.remote().future()
                self._silences[rank] = 0
            elif (silence := self._silences[rank]) is not None:
                self._silences[rank] = silence + seconds
        if (silent := max(silence or 0 for silence in self._silences)) >= SILENT_SECONDS:
            self.fail(LostError(f"{self.name} gave no sign of life for {SILENT_SECONDS:g} s"))
        if None in self._silences:
            self._wait_for_start(seconds)
        if self._suspicion:
            self._suspected += seconds
            # Nobody reports the death of a whole host, so all must have answered since.
            if self._suspected >= max(_BLAME_SECONDS, 2 * silent):
                self.fail(self._suspicion)

    def end(self) -> None:
        self.fail(ClusterError(f"{self.name} has been ended"))
        if self._ended:
            return
        self._ended = True
        for host in self._hosts:
            ray.kill(host)
        if self._place:
            ray.util.remove_placement_group(self._place)

    def _wait_for_start(self, seconds: float) -> None:
        if self._place and ray.util.placement_group_table(self._place)["state"] != "CREATED":
            return self._wait_for_room(seconds)
        self._starting += seconds
        if self._starting >= START_SECONDS:
            self.fail(LostError(f"{self.name} did not start in {START_SECONDS:g} s"))

    def _wait_for_room(self, seconds: float) -> None:
        before, self._unplaced = self._unplaced, self._unplaced + seconds
        processes, _, kind, amount, _ = self._demand
        wants = f"{self.name} ({processes} × {amount:g} {kind})"
        if before < 2 * SILENT_SECONDS <= self._unplaced:
            logging.getLogger("partition").warning("Waiting for room for %s.", wants)
        if self._unplaced >= PLACE_SECONDS:
            self.fail(ClusterError(f"the cluster had no room for {wants} in {PLACE_SECONDS:g} s"))

    def _returned(
        self, future: Future[Any], results: dict[int, Any], rank: int, call: Future[Any]
    ) -> None:
        try:
            # Ray's arrays lie in its store, which a run's network outlives.
            results[rank] = copy.deepcopy(_result(self.name, call))
            if len(results) == len(self._hosts):
                self._settle(future, future.set_result, results[0])
        except ShardError as error:  # which leaves a group in step
            self._settle(future, future.set_exception, error)
        except LostError as error:
            self.fail(error)
        except BaseException as error:
            if len(self._hosts) == 1:
                self._settle(future, future.set_exception, error)
            elif _BROKEN_LINK.search(str(error)):
                self.fail(LostError(f"{self.name} has lost a connection between its processes"))
            else:  # the others may wait for this one forever
                self._suspicion = self._suspicion or error

    def fail(self, fate: BaseException) -> None:
        with self._lock:
            self.fate, waiting = self.fate or fate, [*self._waiting]
        for future in waiting:
            self._settle(future, future.set_exception, self.fate)

    def _settle(self, future: Future[Any], how: Callable[[Any], None], value: Any) -> None:
        with self._lock:
            self._waiting.discard(future)
        with suppress(InvalidStateError):  # the first outcome stands
            how(value)


def _start(demand: Demand) -> tuple[Any, list[Any]]:
    """The reservation, if there is one, and the processes."""
    remote: Any = ray.remote(**HOST_OPTIONS)(ReplicaHost if demand.amount else ShardHost)
    if not demand.amount:
        near = demand.node and NodeAffinitySchedulingStrategy(demand.node, soft=False)
        return None, [remote.options(scheduling_strategy=near).remote()]
    place = ray.util.placement_group([{demand.kind: demand.amount}] * demand.processes)
    share: dict[str, Any] = {"resources": {"TPU": demand.amount}}
    share = share if demand.kind == "TPU" else {f"num_{demand.kind.lower()}s": demand.amount}
    seats = (PlacementGroupSchedulingStrategy(place, rank) for rank in range(demand.processes))
    return place, [remote.options(scheduling_strategy=seat, **share).remote() for seat in seats]


def _send(host: Any, method: str, arguments: tuple[Any, ...]) -> Future[Any]:
    run = host.run_beside if method in BESIDE else host.run
    return run.remote(method, *arguments).future()


def _result(name: str, call: Future[Any]) -> Any:
    """Raises what was raised there, or else that the process is gone."""
    error: Any = call.exception()
    if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
        error.cause.add_note(f"raised in {name}:\n{Text.from_ansi(str(error)).plain}")
        raise error.cause
    if error:
        raise _death(name, error)
    return call.result()


def _death(name: str, cause: BaseException | None) -> LostError:
    death = LostError(f"{name} has died")
    death.__cause__ = cause
    return death
