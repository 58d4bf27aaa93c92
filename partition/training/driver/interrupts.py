"""Ctrl-C and SIGTERM: they wait for a checkpoint, and are never lost."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, Self

STEP_SECONDS = 120.0  # after a signal, a run whose step takes longer is broken off


class Interrupts:
    """While `deferring`, a signal only sets `pending`. A second Ctrl-C acts at once.

    Signals that are ignored stay so, and a run outside the main thread gets none. It may need
    that many `steps` to halt.
    """

    def __init__(self, wanted: bool, saves: bool = True, steps: int = 1) -> None:
        self._saves, self._seconds = saves, min(steps * STEP_SECONDS, threading.TIMEOUT_MAX)
        self._wanted = wanted and threading.current_thread() is threading.main_thread()
        self._previous: dict[int, Any] = {}
        self._timer = threading.Timer(self._seconds, self._give_up)
        self._process, self._overdue, self._saving = os.getpid(), False, False
        self.deferring = self.impatient = False
        self.pending: int | None = None

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM) if self._wanted else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._timer.cancel()
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.pending and kind is None:
            self.deliver(self.pending)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """A save may take as long as it needs. The time to halt starts anew after it."""
        self._saving = True
        try:
            yield
        finally:
            self._saving = False
            self._start_timer()

    def deliver(self, number: int) -> NoReturn:
        """As an exception, so that the caller's clean-up runs. A handler of theirs comes first."""
        if callable(handler := self._previous.get(number)):
            handler(number, None)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _handle(self, number: int, _: object) -> None:
        if os.getpid() != self._process:  # a forked worker, which has nothing to save
            signal.signal(number, self._previous[number])
            return signal.raise_signal(number)
        if self._overdue:
            self._overdue = False
            return None if self._saving else self.deliver(number)
        self.impatient |= bool(self.pending) and number == signal.SIGINT
        if self.impatient or not self.deferring:
            self.deliver(number)
        if not self.pending:  # schedulers may send SIGTERM more than once
            self.pending = number
            self._start_timer()
            # Not through a stream, which may be in the midst of a write.
            if number == signal.SIGINT and self._saves:
                with suppress(OSError):  # Ctrl-C also ends the reader of a pipe
                    os.write(2, b"\nsaving a checkpoint; press Ctrl-C again to quit without it\n")

    def _start_timer(self) -> None:
        if self.pending:
            self._timer.cancel()
            self._timer = threading.Timer(self._seconds, self._give_up)
            self._timer.start()

    def _give_up(self) -> None:
        self._overdue = True
        signal.pthread_kill(threading.main_thread().ident or 0, self.pending or signal.SIGINT)


@contextmanager
def repeating_lost_interrupts() -> Iterator[None]:
    """JAX has a callback in the garbage collector. Python only prints an exception that a signal
    raises there, and carries on."""
    previous = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        error = unraisable.exc_value
        terminated = isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM
        if not (terminated or isinstance(error, KeyboardInterrupt)):
            return previous(unraisable)
        # A moment later, since an exception in this hook would be dropped too.
        number = signal.SIGTERM if terminated else signal.SIGINT
        threading.Timer(0.05, signal.raise_signal, [number]).start()

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = previous
