"""All that a strategy knows of where replicas and shards run: it calls them, and gets futures."""

from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar, runtime_checkable

import jax
from jax.sharding import Mesh

from partition.errors import TrainingError

# A run in which nothing ends for this long is stuck. It allows for compiling a very large model.
STALL_SECONDS = 1800.0
POLL_SECONDS = 0.1  # some platforms deliver no signal during a wait
LIVES = 5  # something that is lost this often, with no progress in between, is given up
BESIDE = "abandon", "progress"  # the calls that do not wait for an actor's others

# Those of JAX's options that change a result. A `with` sets them for its own thread alone.
_OPTIONS = (
    "default_matmul_precision",
    "default_prng_impl",
    "enable_x64",
    "numpy_dtype_promotion",
    "threefry_partitionable",
)

T = TypeVar("T")


class Actor(Protocol):
    """An object that lives elsewhere. Arguments and results are plain data and NumPy arrays."""

    name: str

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Calls run one at a time, in order. Those in `BESIDE` do not wait, nor does "fetch" if
        the result is not copied. A failure of any kind is the future's exception."""


class Backend(Protocol):
    """Starts actors. `make` is called where the actor lives, with the devices that it has there.

    An actor takes the place of any earlier one of its number.
    """

    crowd: int  # the replicas' processes or threads on one machine

    @property
    def home(self) -> Mesh | None:
        """For the caller's own network, if the default will not do."""

    def share(self, value: T) -> T:
        """Stands for the value in a `make`, and is sent only once however many have it."""

    def shard(self, part: int, make: Callable[[jax.Device], object]) -> Actor: ...

    def replica(self, number: int, make: Callable[[Mesh], object]) -> Actor: ...

    def close(self) -> None: ...


@runtime_checkable
class Remote(Backend, Protocol):
    """A back end whose actors are processes, which may be lost."""

    kernel: str | None  # the one that its replicas use, if that is not the CPU's

    def group(self, make: Callable[[], object]) -> Actor:
        """One actor that has the devices of all replicas."""


def jax_options() -> dict[str, Any]:
    """The calling thread's values of those options, to be set in its actors."""
    return {name: jax.config.values[f"jax_{name}"] for name in _OPTIONS}


def answers(calls: Sequence[Future[Any]], who: str = "a parameter shard") -> list[Any]:
    if all(call.done() for call in calls):
        return [call.result() for call in calls]
    # Polls are counted, not the clock, so that a suspended job is not taken for a stuck one.
    for _ in range(round(STALL_SECONDS / POLL_SECONDS)):
        done, waiting = futures.wait(calls, POLL_SECONDS)
        if not waiting or any(call.exception() for call in done):
            return [call.result() for call in calls if call in done]
    raise TrainingError(f"{who} gave no answer in {STALL_SECONDS:g} s")


def then(call: Future[Any], read: Callable[[Future[Any]], Any]) -> Future[Any]:
    """The future result, or error, of `read(call)` once the call is done."""
    future = Future[Any]()

    def done(call: Future[Any]) -> None:
        try:
            future.set_result(read(call))
        except BaseException as error:
            future.set_exception(error)

    call.add_done_callback(done)
    return future


def item_of(call: Future[Any], index: int) -> Future[Any]:
    return then(call, lambda call: call.result()[index])


def ask_all(shards: Sequence[Actor], method: str, *arguments: Any) -> list[Any]:
    return answers([shard.call(method, *arguments) for shard in shards])
