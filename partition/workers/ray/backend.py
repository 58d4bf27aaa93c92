"""The back end that gives each replica and each shard processes of its own on a Ray cluster."""

import logging
import math
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import jax
import ray
from jax.sharding import Mesh
from ray.exceptions import RayError

from partition.errors import ClusterError
from partition.planning.plans import Plan
from partition.runtime.mesh.devices import cpu_mesh, own_cpu_devices, part_mesh
from partition.workers.actors import jax_options
from partition.workers.ray.connection import connected
from partition.workers.ray.placement import Demand, divide
from partition.workers.ray.processes import Processes
from partition.workers.ray.serialization import Shared

_WATCH_SECONDS = 0.5
_END_SECONDS = 20.0


class RayBackend:
    """With `together`, it makes room for one `group`, and otherwise for each `replica`.

    Each new process first imports `module`.
    """

    def __init__(
        self, address: str | None, plan: Plan, replicas: int, together: bool, module: str
    ) -> None:
        self._parts, self._actors = plan.devices, dict[str, Processes]()
        self._replaced: list[Processes] = []
        self._options, self._module = jax_options(), module
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="the watcher", daemon=True)
        with ExitStack() as stack:
            stack.enter_context(connected(address))
            alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
            own, nodes = ray.get_runtime_context().get_node_id(), [*alive.values()]
            self._nodes = sorted(alive, key=lambda node: node != own)
            shape = (1, replicas * plan.devices) if together else (replicas, plan.devices)
            self._demand = divide(nodes, *shape, plan.hardware)
            self.crowd = math.ceil(replicas * self._demand.processes / len(nodes))
            self.kernel = None if self._demand.kind == "CPU" else "xla"
            if self._demand.kind != "CPU":
                _warn_if_held_by_driver()
            self._watcher.start()
            self._connection = stack.pop_all()

    @property
    def home(self) -> Mesh:
        return cpu_mesh(self._parts)

    def share(self, value: Any) -> Any:
        return Shared(value)

    def shard(self, part: int, make: Callable[[jax.Device], object]) -> Processes:
        """Shards go round the nodes from the driver's, without which no run goes on anyway. A
        replacement goes there too, since Ray takes a minute to notice a node that is cut off."""
        name = f"shard {part}"
        node = self._nodes[0 if name in self._actors else part % len(self._nodes)]
        return self._start(name, Demand(node=node), partial(_on_device, make))

    def replica(self, number: int, make: Callable[[Mesh], object]) -> Processes:
        return self._start(f"replica {number}", self._demand, partial(_on_mesh, make, self._parts))

    def group(self, make: Callable[[], object]) -> Processes:
        return self._start("the group of replicas", self._demand, make)

    def close(self) -> None:
        with self._connection:
            self._closing.set()
            self._watcher.join(_END_SECONDS)

    def _start(self, name: str, demand: Demand, make: Callable[[], object]) -> Processes:
        if earlier := self._actors.get(name):
            self._replaced.append(earlier)
        try:
            self._actors[name] = actor = Processes(name, demand, self._options, make, self._module)
        except RayError as error:
            raise _failure(error) from error
        return actor

    def _watch(self) -> None:
        """It alone ends actors, so that a cluster that does not answer cannot keep the caller."""
        last = False
        while not last:
            last = self._closing.wait(_WATCH_SECONDS)
            replaced = [self._replaced.pop() for _ in range(len(self._replaced))]
            for actor in [*replaced, *self._actors.copy().values()]:
                try:
                    actor.watch(_WATCH_SECONDS)
                    if last or actor.fate or actor in replaced:
                        actor.end()
                except Exception as error:
                    actor.fail(_failure(error))


def _warn_if_held_by_driver() -> None:
    sparing = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "").lower() in ("false", "0")
    if (platform := jax.default_backend()) != "cpu" and not (platform == "gpu" and sparing):
        logging.getLogger("partition").warning(
            "JAX has started in this process, and holds %s, which replicas on this node then "
            "lack. Call jax.config.update('jax_platforms', 'cpu') before anything runs on JAX.",
            "most of its GPUs' memory" if platform == "gpu" else "its TPU chips",
        )


def _failure(error: Exception) -> ClusterError:
    return ClusterError(f"Ray has failed ({type(error).__name__}: {error})")


def _on_device(make: Callable[[jax.Device], object]) -> object:
    return make(own_cpu_devices("shards", 1, inline=True)[0])


def _on_mesh(make: Callable[[Mesh], object], parts: int) -> object:
    return make(part_mesh(parts))
