"""What runs in each of the cluster's processes. It starts JAX, and then holds one object."""

import os
import socket
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import ray
from ray import cloudpickle

from partition.errors import TrainingError, UsageError
from partition.workers.ray.serialization import unpack

_JOIN_SECONDS = 600
_HEARTBEAT_SECONDS = 60  # longer than the driver's own deadline, which can name the process
# Up to this size, arguments and results go with their call. Ray's store takes more round trips.
_INLINE_BYTES = 1 << 24

HOST_OPTIONS: dict[str, Any] = {
    "num_cpus": 0,
    "concurrency_groups": {"beside": 1},
    "enable_task_events": False,
    "runtime_env": {
        "env_vars": dict.fromkeys(
            ("RAY_max_direct_call_object_size", "RAY_task_rpc_inlined_bytes_limit"),
            str(_INLINE_BYTES),
        )
    },
}


class Seat(NamedTuple):
    """A process's place in its group."""

    rank: int
    processes: int
    devices: int
    on_cpu: bool
    options: dict[str, Any]  # of JAX


class Host:
    """Ray never restarts it, and never repeats a call, so it cannot answer with an empty state."""

    def __init__(self) -> None:
        self._rank = 0
        self._target: Any = None
        self._error: Exception | None = None

    @ray.method(concurrency_group="beside")
    def ping(self) -> None:
        pass

    def load(self, module: str) -> None:
        """The first ping. Slow imports hold the interpreter, and would pass for a stall."""
        with suppress(Exception):  # `build` meets it again, and reports it
            import_module(module)

    def free_address(self) -> str:
        node = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in node else socket.AF_INET
        with socket.create_server((node, 0), family=family) as server:
            return f"{f'[{node}]' if ':' in node else node}:{server.getsockname()[1]}"

    def build(self, seat: Seat, coordinator: str | None, make: list[Any]) -> None:
        """`make` comes in a list, so that Ray does not unpack it before JAX is set up."""
        self._rank = seat.rank
        try:
            if home := os.environ.pop("PARTITION_HOME", None):  # for the user's own code
                os.environ["HOME"] = home
            start_jax(seat, coordinator, ray.util.get_node_ip_address())
            _check_seat(seat, ray.util.get_node_ip_address())
            self._target = unpack(make[0])()
        except Exception as error:
            self._error = error

    def run(self, method: str, *arguments: Any) -> Any:
        try:
            if self._error:
                raise self._error
            result = getattr(self._target, method)(*arguments)
        except Exception as error:
            try:
                cloudpickle.loads(cloudpickle.dumps(error))
            except Exception:  # Ray would report it as a failure of its own
                raise TrainingError(f"{type(error).__name__}: {error}") from error
            raise
        return None if self._rank else result  # the first answers for its group

    @ray.method(concurrency_group="beside")
    def run_beside(self, method: str, *arguments: Any) -> Any:
        return self.run(method, *arguments) if self._target else None


class ReplicaHost(Host):
    """Ray shows a class's name in `ps` and on its dashboard."""


class ShardHost(Host):
    pass


def _check_seat(seat: Seat, node: str) -> None:
    import jax

    wanted = seat.on_cpu or os.environ.get("JAX_PLATFORMS") == "cpu"
    if not wanted and jax.default_backend() == "cpu":
        raise UsageError(
            f"Ray gave a replica an accelerator on the node {node}, but JAX finds only the CPU "
            "there; install the extra [cuda] or [tpu] on that node, or to train on CPUs, start "
            "the nodes with --num-gpus=0"
        )


def start_jax(seat: Seat, coordinator: str | None, node: str) -> None:
    """`node` is the address at which the group's other processes reach this one."""
    import jax

    from partition.runtime.mesh.addresses import listen_at
    from partition.runtime.mesh.processes import highest

    for name, value in seat.options.items():
        jax.config.update(f"jax_{name}", value)
    jax.config.update("jax_num_cpu_devices", seat.devices)
    if seat.on_cpu:
        jax.config.update("jax_platforms", "cpu")
    if seat.processes == 1:
        return
    listen_at(node)
    jax.distributed.initialize(
        coordinator,
        seat.processes,
        seat.rank,
        cluster_detection_method="deactivate",
        initialization_timeout=_JOIN_SECONDS,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        coordinator_bind_address=coordinator,
    )
    highest(0)  # gloo connects at its first collective, and then waits only briefly
