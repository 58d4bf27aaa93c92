"""`plan` and `Plan`, as users see them. The packages beneath work on the `Partitioning` inside."""

import reprlib
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np

from partition.dsl.graph import Model, graph_of
from partition.errors import UsageError, check_name
from partition.formats import PLAN_FILE, PathLike, local_path, writing
from partition.hardware.presets import Hardware, as_hardware
from partition.ir.parts import Parts
from partition.ir.placement import Choice
from partition.planning import planner
from partition.planning.advice import advise
from partition.planning.encoding import pinned_parts
from partition.planning.partitioning import Partitioning, Settings
from partition.report.page import plan_page
from partition.report.terminal import plan_html, plan_text, plan_view
from partition.storage.plans import read_plan, write_plan

__all__ = ["Hardware", "Plan", "plan"]

Saved = tuple[Settings, dict[str, Choice]]


class Plan:
    """A model split across devices. Make one with `pt.plan` or `Plan.load`."""

    def __init__(self, partitioning: Partitioning) -> None:
        self._inside = partitioning

    @property
    def model(self) -> Model:
        return self._inside.model

    @property
    def devices(self) -> int:
        """Per replica."""
        return self._inside.devices

    @property
    def batch_size(self) -> int:
        """Per replica. The costs are for this size; a network runs any."""
        return self._inside.batch_size

    @property
    def hardware(self) -> Hardware:
        return self._inside.hardware

    @property
    def dtype(self) -> str:
        """Of the values between layers, and of messages. Weights and sums are float32."""
        return self._inside.dtype

    @property
    def fits(self) -> bool:
        """Whether the predicted memory of a training step is within that of `hardware`."""
        return self._inside.costs.fits()

    def owners(self, name: str) -> np.ndarray:
        """The device of every output value of a layer, in the layer's output shape.

        For a layer that is split by batch, they are the owners that it would have by sites.
        """
        check_name("plan.owners", name, self._inside.placements)
        place = self._inside.placements[name]
        units = place.unit_owners
        return np.repeat(units, place.node.features // units.shape[1]).reshape(place.node.shape)

    def summary(self) -> dict[str, Any]:
        """The costs of one training step of one replica, in total and by layer."""
        return self._inside.summary()

    def advice(self) -> dict[str, Any]:
        """The ways to divide this many devices into parts and replicas, and what fewer would give.

        It plans the model again for each number of parts.
        """
        return deepcopy(advise(self._inside))

    def save(self, path: PathLike) -> None:
        """Writes the plan as one JSON file."""
        write_plan(Path(path), self._inside)

    def save_html(self, path: PathLike) -> None:
        """Writes one page, which needs no other file, with the owners, the costs and the advice."""
        with writing(Path(path)) as file:
            file.write(plan_page(self._inside).encode())

    @classmethod
    def load(cls, path: PathLike, model: Model | None = None) -> "Plan":
        """Reads a saved plan. Pass `model` if it holds functions of your own."""
        return cls(read_plan(Path(path), model))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._inside == other._inside

    def __hash__(self) -> int:
        return hash(self._inside)

    def __repr__(self) -> str:
        return f"<Plan: {self.model.num_parameters:,} parameters, devices={self.devices}>"

    def __str__(self) -> str:
        return plan_text(self._inside)

    def _repr_html_(self) -> str:
        """For notebooks."""
        return plan_html(self._inside)

    def __rich__(self) -> Any:
        return plan_view(self._inside)


def inside(plan: Plan) -> Partitioning:
    return plan._inside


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
    _check_model(model)
    if not isinstance(owners, Mapping | None):
        raise UsageError(f"owners is a {type(owners).__name__}; give a dict by layer name")
    settings = Settings.checked(model, devices, batch_size, hardware, dtype)
    pinned: dict[str, Parts] = {}
    nodes = {node.name: node for node in graph_of(model).layers}
    for name, given in (owners or {}).items():
        check_name("owners", name, nodes)
        parts, leader = (
            pinned_parts(nodes[name], given, settings.devices),
            nodes[name].wiring.follows,
        )
        if not pinned.setdefault(leader or name, parts).same_as(parts):
            raise UsageError(
                f"owners: {name!r} must lie where the layers that share its weights or its state "
                "do, but they are given other owners; pin only one of them"
            )
    return Plan(planner.partition(model, settings, pinned))


def changed(before: Plan, devices: int, batch_size: int, hardware: Hardware, dtype: str) -> Plan:
    """With the same number of devices it keeps its owners, which may have been pinned."""
    old, settings = (
        inside(before),
        Settings.checked(before.model, devices, batch_size, hardware, dtype),
    )
    if settings == old.settings:
        return before
    if devices != old.devices:
        return Plan(planner.partition(old.model, settings))
    return Plan(Partitioning(old.model, settings, lambda node, _: old.placements[node.name].choice))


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
        _check_model(given)
        settings = Settings.checked(given, devices, batch_size, hardware, dtype)
        before, choices = saved if saved and saved[0].devices == devices else (None, {})
        if before == settings:
            return Plan(Partitioning(given, settings, lambda node, _: choices[node.name]))
        earlier = {name: choice.parts for name, choice in choices.items()}
        return Plan(planner.partition(given, settings, None, earlier))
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
            saved = read_plan(local_path(folder) / PLAN_FILE, given)
            return saved.settings, {name: x.choice for name, x in saved.placements.items()}
    return None


def _check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise UsageError(
            f"model is {reprlib.repr(model)}; build one with pt.sequential or pt.Model, or give "
            "the first result of pt.from_keras"
        )
