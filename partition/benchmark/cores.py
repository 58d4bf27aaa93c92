"""One CPU device uses every core. To see what more devices give, each must get only its own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import jax

from partition.errors import UsageError
from partition.hardware.machine import cores
from partition.runtime.mesh.devices import MOST_CPU_DEVICES, divide_cpu


def all_devices(wanted: int | None) -> int:
    """Makes that many CPU devices, or one for each core, and gives how many devices to use."""
    with suppress(UsageError) if wanted is None else nullcontext():  # JAX may have started
        divide_cpu(wanted or min(cores(), MOST_CPU_DEVICES))
    present = jax.device_count()
    return wanted or (min(present, cores()) if jax.default_backend() == "cpu" else present)


@contextmanager
def only_cores(count: int) -> Iterator[None]:
    """Confines all threads of a process that computes on CPUs, where the system can: on Linux."""
    if jax.default_backend() != "cpu" or count >= cores() or not hasattr(os, "sched_setaffinity"):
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
