"""A plan: a choice for every layer, the step that follows from those, and its costs.

Its methods for users import what they need when they are called, since advice, files and pages are
all built on plans.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from partition.dsl.models import Model
from partition.errors import check_name
from partition.formats import PathLike, writing
from partition.ir.dataflow import LayerNode
from partition.ir.lowering import lower
from partition.ir.parts import Parts
from partition.ir.placement import Choice, Placement, parts_above, place_layer
from partition.ir.steps import Step
from partition.planning.cost.totals import Costs
from partition.planning.recomputing import fitted, in_blocks
from partition.planning.settings import Settings

# Given a layer, and the parts of each of its inputs (None if it does not lie in parts).
Decide = Callable[[LayerNode, Sequence[Parts | None]], Choice]


class Plan:
    """A model split across devices. Make one with `pt.plan` or `Plan.load`.

    `devices` and `batch_size` are per replica. The costs are for that size, and a network runs any.
    `dtype` is that of the values between layers, and of messages. Weights and sums are float32.
    """

    def __init__(self, model: Model, settings: Settings, decide: Decide) -> None:
        self.model, self.dataflow, self.settings = model, model.dataflow, settings
        self.devices, self.batch_size, self.hardware, self.dtype = settings
        self.choices: dict[str, Choice] = {}  # by layer
        self.placements: dict[str, Placement] = {}  # by primitive. A layer's last has its name
        known: dict[bytes, Parts] = {}  # equal owners are one object, whose halos are found once
        for layer in self.dataflow.layers:
            choice = decide(layer, parts_above(layer.inputs, self.placements))
            work = choice.work and known.setdefault(choice.work.digest, choice.work)
            parts = known.setdefault(choice.parts.digest, choice.parts)
            choice = choice._replace(parts=parts, work=work)
            self.placements |= place_layer(layer, choice, self.placements)
            self.choices[layer.name] = self.placements[layer.lead.name].choice
        self.plain_step = lower(self.dataflow, self.placements, self.devices, self.dtype)

    @cached_property
    def step(self) -> Step:
        """With the work that the backward pass should compute again."""

        def excess(step: Step) -> int:
            costs = Costs(self.dataflow, step, *self.settings)
            return sum(costs.memory) - costs.capacity()

        step = in_blocks(self.plain_step, self.batch_size, self.hardware, excess)
        return fitted(step, self.batch_size, self.hardware, excess)

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.dataflow, self.step, *self.settings)

    @property
    def fits(self) -> bool:
        """Whether the predicted memory of a training step is within that of `hardware`."""
        return self.costs.fits()

    def owners(self, name: str) -> np.ndarray:
        """The device of every output value of a layer, in the layer's output shape.

        For a layer that is split by batch, they are the owners that it would have by sites.
        """
        check_name("plan.owners", name, self.choices)
        place = self.placements[name]
        units = place.unit_owners
        return np.repeat(units, place.node.features // units.shape[1]).reshape(place.node.shape)

    def summary(self) -> dict[str, Any]:
        """The costs of one training step of one replica, in total and by layer."""
        return self.settings.written() | self.costs.summary()

    def advice(self) -> dict[str, Any]:
        """The ways to divide this many devices into parts and replicas, and what fewer would give.

        It plans the model again for each number of parts.
        """
        from partition.planning.advice import advise

        return deepcopy(advise(self))

    def save(self, path: PathLike) -> None:
        """Writes the plan as one JSON file."""
        from partition.storage.plans import write_plan

        write_plan(Path(path), self)

    def save_html(self, path: PathLike, *, title: str = "") -> None:
        """Writes one page, which needs no other file, with the owners, the costs and the advice."""
        from partition.report.page import plan_page

        with writing(Path(path)) as file:
            file.write(plan_page(self, title).encode())

    @staticmethod
    def load(path: PathLike, model: Model | None = None) -> "Plan":
        """Reads a saved plan. Pass `model` if it holds functions of your own."""
        from partition.storage.plans import read_plan

        return read_plan(Path(path), model)

    @cached_property
    def _digest(self) -> bytes:
        digest = hashlib.sha256(json.dumps(self.settings.written()).encode())
        for layer in self.dataflow.layers:
            split, parts, work, scatter = self.choices[layer.name]
            digest.update(f"{split} {scatter}".encode())
            digest.update(parts.digest + (work or self.placements[layer.lead.name].work).digest)
        return digest.digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and (self._digest, self.model) == (
            other._digest,
            other.model,
        )

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"<Plan: {self.model.num_parameters:,} parameters, devices={self.devices}>"

    def __str__(self) -> str:
        return _terminal().as_text(self.__rich__())

    def _repr_html_(self) -> str:
        """For notebooks."""
        return _terminal().as_html(self.__rich__())

    def __rich__(self) -> Any:
        return _terminal().plan_view(self)


def _terminal() -> Any:
    from partition.report import terminal

    return terminal
