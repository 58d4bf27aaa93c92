"""`plan`, and the other ways in which a plan comes about."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from partition.dsl.models import Model
from partition.errors import UsageError, check_name
from partition.formats import PLAN_FILE, PathLike, local_path
from partition.hardware.presets import Hardware, as_hardware
from partition.ir.parts import Parts
from partition.ir.placement import Choice
from partition.planning import planner
from partition.planning.encoding import pinned_parts
from partition.planning.plans import Plan
from partition.planning.settings import Settings

Saved = tuple[Settings, dict[str, Choice]]


def plan(
    model: Model,
    devices: int,
    batch_size: int,
    *,
    hardware: Hardware | str | None = None,
    dtype: str = "float32",
    owners: Mapping[str, Any] | None = None,
) -> Plan:
    """Splits `model` across `devices`. It needs no devices, and allocates no weights.

    `hardware` is a `Hardware` or its name, by default "cpu". With the `dtype` "bfloat16", values
    and messages are half as wide. `owners` pins layers: it maps a name to an integer array of the
    layer's grid shape.

    >>> from partition import Local, sequential
    >>> plan(sequential((5, 1), Local(1, 3, name="a")), 2, 32).owners("a").ravel().tolist()
    [0, 0, 0, 1, 1]
    """
    if not isinstance(owners, Mapping | None):
        raise UsageError(f"owners is a {type(owners).__name__}; give a dict by layer name")
    settings = Settings.checked(model, devices, batch_size, hardware, dtype)
    pinned: dict[str, Parts] = {}
    nodes = {node.name: node for node in model.dataflow.layers}
    for name, given in (owners or {}).items():
        check_name("owners", name, nodes)
        if nodes[name].on:
            raise UsageError(
                f"owners: {name!r} lies on {nodes[name].on}, which is cut for each batch; leave "
                "it out"
            )
        parts = pinned_parts(nodes[name], given, settings.devices)
        if not pinned.setdefault(nodes[name].follows or name, parts).same_as(parts):
            raise UsageError(
                f"owners: {name!r} must lie where the layers that share its weights or its state "
                "do, but they are given other owners; pin only one of them"
            )
    return planner.partition(model, settings, pinned)


def changed(before: Plan, devices: int, batch_size: int, hardware: Hardware, dtype: str) -> Plan:
    """With the same number of devices it keeps its owners, which may have been pinned."""
    settings = Settings.checked(before.model, devices, batch_size, hardware, dtype)
    if settings == before.settings:
        return before
    if devices != before.devices:
        return planner.partition(before.model, settings)
    return Plan(before.model, settings, lambda node, _: before.choices[node.name])


def choose_plan(
    given: Model | Plan,
    devices: int | None,
    batch_size: int | None,
    hardware: Hardware | str | None = None,
    dtype: str | None = None,
    saved: Saved | None = None,
) -> Plan:
    """A model is planned, by default for one device and batches of 128. A plan stays as it is."""
    if not isinstance(given, Plan):
        batch_size = 128 if batch_size is None else batch_size
        devices, dtype = 1 if devices is None else devices, "float32" if dtype is None else dtype
        settings = Settings.checked(given, devices, batch_size, hardware, dtype)
        before, choices = saved if saved and saved[0].devices == devices else (None, {})
        if before == settings:
            return Plan(given, settings, lambda node, _: choices[node.name])
        earlier = {name: choice.parts for name, choice in choices.items()}
        return planner.partition(given, settings, None, earlier)
    asked = {"devices": devices, "batch_size": batch_size, "dtype": dtype}
    for name, wanted in (asked | {"hardware": hardware and as_hardware(hardware)}).items():
        if wanted not in (None, getattr(given, name)):
            raise UsageError(
                f"{name} is {wanted}, but the plan was made for {getattr(given, name)}; leave "
                f"{name} out, or plan the model again"
            )
    return given


def saved_choices(given: Model | Plan, folder: PathLike | None) -> Saved | None:
    """Those of the run in a folder. They spare a cut, and keep each weight on its shard."""
    if folder is not None and isinstance(given, Model):
        with suppress(UsageError):  # then the run is new, or its own checks say what is wrong
            saved = Plan.load(local_path(folder) / PLAN_FILE, given)
            return saved.settings, saved.choices
    return None
