"""Refuses a run that cannot fit, before anything is allocated for it."""

import math
from collections.abc import Collection

import jax
import numpy as np
import optax
from rich.filesize import decimal

from partition.errors import UsageError
from partition.hardware.machine import host_memory
from partition.hardware.presets import Hardware, platform_of
from partition.planning.cost.memory import memory, untouched_bytes
from partition.planning.fitting import devices_to_fit
from partition.planning.plans import Plan
from partition.runtime.mesh.devices import device_memory, granted_share, hardware_here
from partition.training.optimizer.adapters import trained_layouts
from partition.training.optimizer.states import Public
from partition.training.strategies import Strategy


def check_capacity(
    plan: Plan,
    strategy: Strategy,
    optimizer: optax.GradientTransformation | None,
    frozen: Collection[str],
    here: bool = True,
    kernel: str = "auto",
    unpulled: Collection[str] = (),
) -> None:
    """Against the hardware that the plan was made for, and against the devices that are `here`.
    A run on others must have room here for its copy of the weights and of the optimiser's state.

    The "cpu" preset stands for whatever is here, unless its memory was changed; then that decides.
    `unpulled` are the layers on sparse inputs that a step needs the whole kernel of.
    """
    in_step, in_shards, in_replica, saved, states = strategy._footprint
    slots = 0 if optimizer is None else _state_per_weight(plan, optimizer, frozen, in_step)
    if not here:
        _check_copy(plan, slots * states + saved)
    replicas = strategy.replicas
    on_cpu = jax.default_backend() == "cpu" if here else plan.hardware.name == "cpu"
    if in_shards:
        # The shards are in the host's memory, and the run's network keeps a copy of the weights.
        own, theirs = (slots, 0) if in_step else (in_replica, slots)
        slots = own + ((theirs + in_shards + 1) / replicas if on_cpu else 1)

    hardware = plan.hardware
    stated = hardware.name != "cpu" or hardware.memory != Hardware().memory
    running_on = hardware_here() if here and not stated else hardware

    def needed(plan: Plan) -> int:
        step = plan.dataflow, plan.step, plan.batch_size, running_on
        untouched = {k: untouched_bytes(x, plan.batch_size) for k, x in plan.placements.items()}
        gradients = sum(untouched.pop(layer) * (layer not in frozen) for layer in unpulled)
        # A replica pulls only what it reads.
        spared = 0 if in_step else sum(untouched.values()) * (1 + in_replica)
        return sum(memory(*step, slots, frozen, in_step, kernel)) + gradients - spared

    usable = granted_share() if platform_of(hardware) == "gpu" else None

    def refuse(limit: str, each: int | None) -> UsageError:
        """`each` is the memory of the devices to suggest, or None for the plan's hardware."""
        enough = devices_to_fit(plan, needed, lambda p: each or p.costs.capacity(replicas, usable))
        size = decimal(each or int(plan.hardware.memory))
        if not enough:
            fix = "no number of devices was found that would do, so"
        elif on_cpu and each and enough * replicas == 1:
            fix = "one device would do, or"
        elif on_cpu and each:
            fix = f"it would take {enough * replicas:,} devices with {size} each of their own, so"
        else:
            fix = f"{enough:,} devices of {size} each would do, or"
        return UsageError(
            f"the plan does not fit: a step needs {decimal(needed(plan))} of memory a device, but "
            f"{limit}; {fix} try a smaller batch size or model"
        )

    planned = plan.costs.capacity(replicas, usable)
    if stated and needed(plan) > planned:
        holder = "each device" if planned <= hardware.memory else "its share of a host"
        note = " for JAX (see XLA_PYTHON_CLIENT_MEM_FRACTION)" * (planned < int(hardware.memory))
        raise refuse(f"{holder} of {str(hardware)!r} has {decimal(planned)}{note}", None)
    if not here or (stated and hardware.name == "cpu"):
        return
    size = device_memory()
    sharing = math.ceil(plan.devices * replicas / jax.process_count()) if on_cpu else 1
    if needed(plan) * sharing > size:
        limit = f"each of these devices has {decimal(size)}"
        if on_cpu:
            limit = f"this machine has {decimal(size)} for all of its CPU devices together"
        raise refuse(limit, size)


def _check_copy(plan: Plan, slots: float) -> None:
    """A new copy arrives before the last is let go."""
    if (needed := int(8 * plan.model.num_parameters * (1 + slots))) > host_memory():
        raise UsageError(
            f"the run does not fit: the process that starts it needs {decimal(needed)} for the "
            f"weights and the optimiser's state, but this machine has {decimal(host_memory())}; "
            "start it on a node with more memory"
        )


def has_room_for_a_copy(size: int) -> bool:
    """Of a run's arrays, of which training itself may hold several times as much."""
    return 8 * size <= host_memory()


def _state_per_weight(
    plan: Plan,
    optimizer: optax.GradientTransformation,
    frozen: Collection[str],
    in_step: bool,
) -> float:
    """Of one device's weights. An optimiser that gathers them also has three whole copies:
    on every device if they are `in_step`, and otherwise in one shard."""
    trained = trained_layouts(plan, frozen)
    leaves = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.whole_shape, np.float32), trained)

    def size(tree: object) -> int:
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    state = jax.eval_shape(optimizer.init, leaves)
    share = size(state) / max(size(leaves), 1)
    if isinstance(state, Public) and plan.devices > 1:
        return (share + 3) * (plan.devices if in_step else 1)
    return share
