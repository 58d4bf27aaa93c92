"""A plan: one JSON file, with the model, the settings, and each layer's split and owners.

Version 2 added the splits "batch" and "connections", and "scatter", and gives equal owners and
equal matrices once. Version 3 added frozen layers and the behaviour of a user's functions. Older
versions are read as they are.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from partition.dsl.description import describe, restore
from partition.dsl.models import Model
from partition.errors import prefixed
from partition.formats import Format, reading, writing
from partition.hardware.presets import in_full
from partition.ir.dataflow import LayerNode
from partition.ir.parts import Parts
from partition.ir.placement import Choice
from partition.planning.encoding import decode, encode
from partition.planning.plans import Plan
from partition.planning.settings import Settings

_FORMAT = Format("plan", 3)


def write_plan(path: Path, plan: Plan) -> None:
    layers, first = {}, dict[Parts, str]()
    for name, choice in plan.choices.items():
        layers[name] = encode(choice, first.get(choice.parts))
        first.setdefault(choice.parts, name)
    document = plan.settings.written() | {"model": describe(plan.model), "layers": layers}
    document["hardware"] = in_full(plan.hardware)  # as presets may be measured again
    with writing(path) as file:
        file.write(json.dumps(_FORMAT.stamp(document)).encode() + b"\n")


def read_plan(path: Path, model: Model | None) -> Plan:
    with reading(path, "a saved plan"):
        saved = _FORMAT.parse(path.read_bytes(), path)
        found = restore(saved["model"], model, str(path))
        with prefixed(path):
            settings = Settings.checked(found, *(saved[key] for key in Settings._fields))
            choices: dict[str, Choice] = {}

            def decide(node: LayerNode, above: Sequence[Parts | None]) -> Choice:
                entry, whole = saved["layers"][node.name], not any(above)
                choice = decode(entry, found.dataflow, node, whole, settings.devices, choices)
                return choices.setdefault(node.name, choice)

            return Plan(found, settings, decide)
