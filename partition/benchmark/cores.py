"""One CPU device uses every core. To see what more devices give, each must get only its own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from partition.kernels.choice import cores


@contextmanager
def only_cores(count: int) -> Iterator[None]:
    """Confines all threads of this process, where the system can: on Linux."""
    if count >= cores() or not hasattr(os, "sched_setaffinity"):
        yield
        return
    allowed = os.sched_getaffinity(0)
    _confine(set(sorted(allowed)[:count]))
    try:
        yield
    finally:
        _confine(allowed)


def _confine(allowed: set[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), allowed)
