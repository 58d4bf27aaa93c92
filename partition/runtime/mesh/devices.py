"""Devices and meshes. The mesh's axis names are fixed here."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxlib import xla_client

from partition.errors import UsageError, whole_number
from partition.hardware.machine import cores, host_memory
from partition.hardware.presets import Hardware, usable_share

PART, REPLICA = "part", "replica"

MOST_CPU_DEVICES = 256  # each is a thread in every collective
_POOL = "PJRT_NPROC"  # the variable that sets the threads of a new CPU client
_KINDS = {"h100": "h100", "h200": "h200", "v4": "tpu-v4", "lite": "tpu-v5e", "v5e": "tpu-v5e"}


def _widen_pool() -> None:
    """Before JAX 0.12, a launch that waits for room in a CPU device's queue holds a thread that the
    queued collectives need. With a second thread for each device, it only waits."""
    flag = re.search(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    devices = max(jax.config.values["jax_num_cpu_devices"], int(flag[1]) if flag else 1)
    threads = max(int(os.environ.get(_POOL) or cores()), 2)
    if 2 * devices > threads and jax.__version_info__ < (0, 12):
        os.environ[_POOL] = str(2 * devices)


_widen_pool()  # for devices that were asked of JAX itself, unless it has started


def use_cpu_devices(n: int) -> None:
    """Makes JAX divide the CPU into `n` devices. Call it before anything runs on JAX."""
    divide_cpu(n)
    _widen_pool()


def divide_cpu(n: int) -> None:
    """For the commands, which wait for each result, and are a little quicker with fewer threads."""
    n = whole_number("the number of CPU devices", n, most=MOST_CPU_DEVICES)
    try:
        jax.config.update("jax_num_cpu_devices", n)
    except RuntimeError:
        if (present := len(jax.local_devices(backend="cpu"))) < n:
            raise UsageError(
                f"{n} CPU devices are wanted, but JAX has started with {present} already; call "
                f"pt.use_cpu_devices({n}) before anything runs on JAX"
            ) from None


def keep_to_cpu(devices: int) -> None:
    """Unless JAX has started, it will leave accelerators alone, and have that many CPU devices."""
    with suppress(RuntimeError):  # which says that it has started
        jax.config.update(
            "jax_num_cpu_devices", max(devices, jax.config.values["jax_num_cpu_devices"])
        )
    jax.config.update("jax_platforms", "cpu")


def device_memory() -> int:
    """An accelerator's, or the machine's, which its CPU devices share."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or host_memory()


def granted_share() -> float:
    """The share of a GPU's memory that JAX takes."""
    given = os.environ.get("XLA_CLIENT_MEM_FRACTION")
    given = given or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
    return float(given or usable_share(Hardware("h100")))


def hardware_here() -> Hardware:
    """The nearest preset for this process's devices. An accelerator has its own memory."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return Hardware()
    kind = device.device_kind.lower()
    usual, share = ("tpu-v5p", 1.0) if device.platform == "tpu" else ("a100", granted_share())
    name = next((name for word, name in _KINDS.items() if word in kind), usual)
    return Hardware(name, memory=device_memory() / share, devices_per_host=jax.local_device_count())


def cpu_mesh(parts: int) -> Mesh:
    present = jax.local_devices(backend="cpu")[:parts]
    return Mesh(present if len(present) == parts else own_cpu_devices("host", parts), (PART,))


def device_grid(replicas: int, parts: int) -> np.ndarray:
    """[replicas, parts]: the first devices there are, and equally many of each process.

    If they do not divide so, each process takes all of them from its own.
    """
    present, needed = jax.devices(), replicas * parts
    if len(present) < needed:
        platform = present[0].platform
        who = f"{replicas} replicas of {parts} need" if replicas > 1 else "the plan needs"
        more = f", or call pt.use_cpu_devices({needed}) before anything runs on JAX"
        raise UsageError(
            f"{who} {needed} devices, but JAX has {len(present)} ({platform}); use fewer"
            + more * (platform == "cpu")
        )
    processes = jax.process_count()
    each, rest = divmod(needed, processes)
    chosen = [d for i in range(processes) for d in jax.local_devices(i)[:each]]
    if rest:
        chosen = jax.local_devices()[:needed]
    if len(chosen) < needed:
        raise UsageError(
            f"{needed} devices cannot be taken in equal numbers from {processes} processes with "
            f"{jax.local_device_count()} each; make replicas × devices a multiple of {processes}"
        )
    return np.array(chosen).reshape(replicas, parts)


def part_mesh(parts: int) -> Mesh:
    """For one replica, on the first devices."""
    return Mesh(device_grid(1, parts)[0], (PART,))


def independent_meshes(replicas: int, parts: int) -> list[Mesh]:
    """A mesh for each replica, such that no replica's programs wait for another's."""
    rows = list(device_grid(replicas, parts))
    if rows[0][0].platform == "cpu":
        threads = max(cores() // replicas, parts)
        own = (own_cpu_devices(f"replica {n}", parts, threads, parts == 1) for n in range(replicas))
        rows = [*own]
    return [Mesh(row, (PART,)) for row in rows]


@cache
def own_cpu_devices(owner: str, count: int, threads: int = 0, inline: bool = False) -> np.ndarray:
    """Devices whose programs wait for no other owner's. One CPU client runs a device's programs in
    turn, and those of several devices one at a time, even on disjoint devices.

    `inline` ones compute in the caller's thread, which spares a program two thread switches.
    """
    before = {_POOL: os.environ[_POOL]} if _POOL in os.environ else {}
    # No spare threads: training queues no programs, and idle threads spin.
    os.environ[_POOL] = str(threads or cores())
    try:
        client: Any = xla_client.make_cpu_client(asynchronous=not inline, num_devices=count)
    finally:
        del os.environ[_POOL]
        os.environ.update(before)
    return np.array(client.devices())


def check_mesh(mesh: Mesh | AbstractMesh, parts: int) -> None:
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise UsageError(f"mesh is {mesh!r}; give a jax.sharding.Mesh")
    if mesh.shape.get(PART) != parts:
        raise UsageError(
            f"the mesh has the axes {dict(mesh.shape)}, but the plan has {parts} parts; give the "
            f"mesh an axis {PART!r} of that size"
        )


def along(mesh: Mesh | AbstractMesh, axis: str | None) -> NamedSharding:
    """Splits an array's first axis along one of the mesh's axes, or with None leaves it whole.

    An axis of one device is left unnamed, since XLA keeps a collective over it, as a slow copy.
    """
    return NamedSharding(
        mesh, PartitionSpec(axis) if mesh.shape.get(axis, 1) > 1 else PartitionSpec()
    )


def from_parts(
    mesh: Mesh | AbstractMesh, shape: tuple[int, ...], part: Callable[[int], np.ndarray]
) -> jax.Array:
    """One array of the parts, each of `shape`, end to end. Each is made only where it is kept."""
    return jax.make_array_from_callback(
        (mesh.shape[PART] * shape[0], *shape[1:]),
        along(mesh, PART),
        lambda index: part((index[0].start or 0) // shape[0]),  # type: ignore[index]
    )


def on_every_device(mesh: Mesh | AbstractMesh, array: np.ndarray) -> jax.Array:
    """Unlike `device_put`, it does not compare the array with those of other processes."""
    return jax.make_array_from_callback(array.shape, along(mesh, None), lambda _: array)


def shares_threads(mesh: Mesh | AbstractMesh) -> bool:
    """Whether it is several CPU devices, on which a long queue of programs can deadlock."""
    return isinstance(mesh, Mesh) and mesh.size > 1 and mesh.devices.flat[0].platform == "cpu"


def spans_processes(mesh: Mesh | AbstractMesh) -> bool:
    return isinstance(mesh, Mesh) and mesh.is_multi_process


def own_parts(mesh: Mesh | AbstractMesh) -> list[int]:
    """Those that this process holds."""
    parts = range(mesh.shape[PART])
    if not spans_processes(mesh):
        return [*parts]
    held = along(mesh, PART).addressable_devices_indices_map((len(parts),)).values()
    return sorted({index[0].start or 0 for index in held if index})


def to_parts(array: jax.Array) -> list[np.ndarray]:
    """The inverse of `from_parts`, for this process's own. From CPU devices, it copies nothing."""
    if len(array.sharding.device_set) == 1:
        return [np.asarray(array)]
    if array.is_fully_replicated:
        return [np.asarray(array.addressable_shards[0].data)]
    by_start = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
    return [np.asarray(by_start[start]) for start in sorted(by_start)]


def every_part(array: jax.Array) -> Iterable[np.ndarray]:
    """Those of other processes too, one at a time, which all processes must then ask for."""
    parts, sharding = to_parts(array), array.sharding
    if array.is_fully_addressable or array.is_fully_replicated:
        return parts
    assert isinstance(sharding, NamedSharding)
    if len(parts) == (count := sharding.mesh.shape[PART]):
        return parts
    return (np.asarray(one_part(sharding.mesh, array, part)) for part in range(count))


@partial(jax.jit, static_argnums=0)
def one_part(mesh: Mesh | AbstractMesh, array: jax.Array, part: int) -> jax.Array:
    """On every device."""

    @jax.shard_map(mesh=mesh, in_specs=(PartitionSpec(PART), None), out_specs=PartitionSpec())
    def send(own: jax.Array, part: int) -> jax.Array:
        return lax.psum(jnp.where(lax.axis_index(PART) == part, own, 0), PART)

    return send(array, part)


@partial(jax.jit, static_argnums=0)
def sum_of_parts(mesh: Mesh | AbstractMesh, array: jax.Array) -> jax.Array:
    """Of one row from each part, on every device."""
    total = jax.shard_map(mesh=mesh, in_specs=PartitionSpec(PART), out_specs=PartitionSpec())
    return total(lambda own: lax.psum(own[0], PART))(array)


def to_host(array: jax.Array) -> np.ndarray:
    whole = array.is_fully_addressable or array.is_fully_replicated
    return np.asarray(array if whole else multihost_utils.process_allgather(array, tiled=True))
