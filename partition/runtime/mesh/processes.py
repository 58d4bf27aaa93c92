"""Processes that run one program under `jax.distributed`: how they agree, and how the first acts
for all. Every process must make each of these calls. In a lone process they send nothing."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from partition.errors import TrainingError, UsageError
from partition.runtime.mesh import wire
from partition.runtime.mesh.addresses import listen_at

T = TypeVar("T")

_SMALLEST, _LARGEST = 1 << 12, 1 << 24  # bytes of a message; each size is compiled once

listen_at(None)


def several() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


def is_first() -> bool:
    return not several() or jax.process_index() == 0


def compile_alike() -> None:
    """From JAX 0.12 on, CPU processes match their messages by a hash of the program, with the
    Python stack that first called it. Two that came by different lines would wait for ever."""
    if several() and jax.default_backend() == "cpu":
        jax.config.update("jax_traceback_in_locations_limit", 0)


def highest(number: int) -> int:
    """Of the numbers that the processes give."""
    compile_alike()
    return int(multihost_utils.process_allgather(np.int32(number)).max()) if several() else number


@contextmanager
def everywhere() -> Iterator[None]:
    """An error in any process is raised in all, so that none is left waiting in a collective."""
    own = None
    try:
        yield
    except (Exception, SystemExit) as error:
        if not several():
            raise
        own = error
    if failed := highest(jax.process_index() + 1 if own else 0):
        told = _broadcast(wire.encode(own and _portable(own)), failed - 1)
        raise own or told


def check_alike(pieces: Sequence[tuple[int, Mapping[str, np.ndarray]]]) -> None:
    """The parts of a replica would silently compute on different examples. For each of this
    process's devices, `pieces` has the number of its first example, and its arrays."""
    for name in sorted(pieces[0][1]):
        marks = [(row, zlib.crc32(arrays[name].tobytes())) for row, arrays in pieces]
        told = multihost_utils.process_allgather(np.array(marks, np.uint32)).reshape(-1, 2)
        if len(np.unique(told, axis=0)) > len(np.unique(told[:, 0])):
            raise UsageError(
                f"the training data: {name!r} differs between processes that read the same "
                "examples; give all the same data, and if it is random, a generator of its own "
                "with a fixed seed"
            )


def check_same(what: str, mark: int) -> None:
    """For what decides a program's messages: with unlike programs, all would wait for ever."""
    if np.ptp(multihost_utils.process_allgather(np.uint32(mark))):
        raise UsageError(f"{what} differ between processes; give all of them the same arguments")


def on_first(
    action: Callable[[Callable[[Any], Any]], T], together: Callable[[Any], Any] = lambda _: None
) -> T:
    """Calls `action(ask)` in the first process, and gives its result, or its error, in all.

    `ask(key)` has every process call `together(key)`, which may therefore gather an array.
    Results and keys are plain data, as `wire` lists it.
    """
    if not several():
        return action(together)
    if not is_first():
        while (message := _broadcast(b""))[0] == "ask":
            together(message[1])
        if message[0] == "error":
            raise message[1]
        return message[1]

    def ask(key: Any) -> Any:
        _broadcast(wire.encode(("ask", key)))
        return together(key)

    try:
        encoded = wire.encode(("result", result := action(ask)))
    except Exception as error:
        _broadcast(wire.encode(("error", _portable(error))))
        raise
    _broadcast(encoded)
    return result


def _portable(error: BaseException) -> BaseException:
    """Only this package's classes of error can be sent."""
    if isinstance(error, SystemExit):
        return SystemExit(error.code if isinstance(error.code, int | None) else str(error.code))
    ours = isinstance(error, UsageError | TrainingError)
    sent = type(error)(str(error)) if ours else TrainingError(f"{type(error).__name__}: {error}")
    sent.add_note(f"raised in process {jax.process_index()}")
    return sent


def _broadcast(encoded: bytes, source: int = 0) -> Any:
    """In all but the `source`, the value that it has encoded."""
    sending = jax.process_index() == source
    data = np.frombuffer(encoded if sending else b"", np.uint8)
    digits = np.array(divmod(len(data), _LARGEST), np.int32)
    told = multihost_utils.broadcast_one_to_all(digits, sending)
    length = int(told[0]) * _LARGEST + int(told[1])
    size = min(max(1 << length.bit_length(), _SMALLEST), _LARGEST)
    received = bytearray()
    for start in range(0, length, size):
        block, own = np.zeros(size, np.uint8), data[start : start + size]
        block[: len(own)] = own
        arrived = multihost_utils.broadcast_one_to_all(block.view(np.uint32), sending)
        received += b"" if sending else arrived.tobytes()
    return None if sending else wire.decode(received)
