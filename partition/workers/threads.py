"""The back end that gives each replica and each shard a thread in this process."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import jax
from jax.sharding import Mesh

from partition.errors import TrainingError
from partition.runtime.mesh.devices import independent_meshes, own_cpu_devices
from partition.workers.actors import BESIDE, POLL_SECONDS, T, jax_options

_GRACE_SECONDS = 5.0  # for actors to end their current call once the run is over
_UNDER_WAY = 2  # calls to one actor, beyond which a caller is held back for a while


class Threads:
    home = None

    def __init__(self, replicas: int, parts: int) -> None:
        self._shape, self.crowd, self._options = (replicas, parts), replicas, jax_options()
        self._replicas: list[Threaded] = []
        self._shards: list[Threaded] = []

    @cached_property
    def _meshes(self) -> list[Mesh]:
        return independent_meshes(*self._shape)

    def share(self, value: T) -> T:
        return value

    def shard(self, part: int, make: Callable[[jax.Device], object]) -> "Threaded":
        device = own_cpu_devices("shards", self._shape[1], inline=True)[part]
        self._shards.append(Threaded(f"shard {part}", make(device), self._options))
        return self._shards[-1]

    def replica(self, number: int, make: Callable[[Mesh], object]) -> "Threaded":
        target = make(self._meshes[number])
        self._replicas.append(Threaded(f"replica {number}", target, self._options))
        return self._replicas[-1]

    def close(self) -> None:
        for actors in (self._replicas, self._shards):  # in this order, since replicas call shards
            deadline = time.monotonic() + _GRACE_SECONDS
            for actor in actors:
                actor.stop()
            for actor in actors:
                actor.thread.join(max(0.0, deadline - time.monotonic()))
            actors.clear()


class Threaded:
    """An actor. Its thread is a daemon, so that one that is stuck does not keep the process."""

    def __init__(self, name: str, target: object, options: dict[str, Any] | None = None) -> None:
        self.name, self._target, self._stopped = name, target, False
        self._options = options or {}
        self._calls = deque[Future[Any]](maxlen=_UNDER_WAY + 1)
        self._mail = queue.SimpleQueue[Any]()
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self.thread.start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        future = Future[Any]()
        if self._stopped or method in ("fetch", *BESIDE):
            self._run(future, method, arguments)
        else:
            # A replica that ran on while pushes queue up would gain nothing but staleness.
            self._calls.append(future)
            ahead = self._calls[0] if len(self._calls) > _UNDER_WAY else None
            self._mail.put((future, method, arguments))
            if ahead and not ahead.done():
                futures.wait([ahead], _GRACE_SECONDS)
        return future

    def stop(self) -> None:
        self._stopped = True
        self._mail.put(None)

    def _serve(self) -> None:
        with ExitStack() as stack:
            for name, value in self._options.items():
                stack.enter_context(getattr(jax, name)(value))
            self._take_calls()

    def _take_calls(self) -> None:
        while not (self._stopped and self._mail.empty()):
            try:
                letter = self._mail.get(timeout=100 * POLL_SECONDS)
            except queue.Empty:
                continue
            if letter:
                self._run(*letter)
            del letter  # which may hold a gradient
        self._target = None

    def _run(self, future: Future[Any], method: str, arguments: tuple[Any, ...]) -> None:
        try:
            if self._stopped:
                raise TrainingError("the run is over")
            future.set_result(getattr(self._target, method)(*arguments))
        except BaseException as error:
            error.add_note(f"raised in {self.name}")
            future.set_exception(error)
            if threading.current_thread() is threading.main_thread():
                raise  # perhaps Ctrl-C, in a call that ran on the spot
