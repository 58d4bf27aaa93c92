"""Keeps Ctrl-C from getting lost.

JAX has a callback in the garbage collector. Python only prints a KeyboardInterrupt that is raised
there, and carries on.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def repeating_lost_interrupts() -> Iterator[None]:
    previous = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if not issubclass(unraisable.exc_type, KeyboardInterrupt):
            return previous(unraisable)
        # A moment later, since an exception in this hook would be dropped too.
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = previous
