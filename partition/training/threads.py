"""Runs workers on threads, in such a way that neither their errors nor Ctrl-C can be missed."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from partition.errors import TrainingError

# A run in which no step ends for this long is stuck. It allows for compiling a very large model.
STALL_SECONDS = 1800.0
_GRACE_SECONDS = 5.0  # for workers to end their current task once the run is over
_POLL_SECONDS = 0.1  # some platforms deliver no signal during a wait

Task = TypeVar("Task")


def share_out(
    tasks: Sequence[Task],
    workers: Iterable[Callable[[Task], Any]],
    on_result: Callable[[Any], None],
) -> None:
    """Each worker takes the next task whenever it is free. `on_result` runs in this thread."""
    remaining, results = queue.SimpleQueue[Task](), queue.SimpleQueue[Any]()
    for task in tasks:
        remaining.put(task)
    stop = threading.Event()

    def work(worker: Callable[[Task], Any]) -> None:
        while not stop.is_set():
            try:
                task = remaining.get_nowait()
            except queue.Empty:
                return
            try:
                results.put(worker(task))
            except BaseException as error:
                error.add_note(f"raised in {threading.current_thread().name}")
                stop.set()
                results.put(error)

    threads = [
        threading.Thread(target=work, args=(worker,), name=f"replica {number}", daemon=True)
        for number, worker in enumerate(workers)
    ]
    try:
        for thread in threads:
            thread.start()
        for _ in tasks:
            result = _next(results, threads)
            if isinstance(result, BaseException):
                raise result
            on_result(result)
    finally:
        stop.set()
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(0.0, deadline - time.monotonic()))


def _next(results: queue.SimpleQueue[Any], threads: list[threading.Thread]) -> Any:
    # Polls are counted, not the clock, so that a suspended job is not taken for a stuck one.
    for _ in range(round(STALL_SECONDS / _POLL_SECONDS)):
        try:
            return results.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            continue
    stuck = ", ".join(thread.name for thread in threads if thread.is_alive())
    raise TrainingError(
        f"{stuck} finished no step in {STALL_SECONDS:g} s; check that reading the data and the "
        "loss function return"
    )
