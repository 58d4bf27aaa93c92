"""A trained network: one `.npz` file with the model as JSON and the weights as users see them.

The weights do not depend on a plan. For a model with graphs, the file also has the owners of the
sites, so that loading it on as many devices cuts nothing. Layers are written and read in turn.

Version 2 gives a matrix once for all its layers. Version 3 added frozen layers and the behaviour of
a user's functions. Older versions are read as they are.
"""

import json
import math
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from partition.dsl.description import describe, restore
from partition.dsl.models import Model
from partition.errors import MissingError, OccupiedError, UsageError
from partition.formats import NETWORK_FILE, SUMMARY_FILE, Format, parse_json, reading, writing
from partition.ir.dataflow import LayerNode
from partition.ir.nodes import Node
from partition.ir.parts import Parts
from partition.planning.encoding import check_owners
from partition.planning.plans import Plan

_FORMAT = Format("network", 3)
_HEADER = "header.json"
_OWNERS = "cut.owners"  # which is no weight's name
_WHAT = "a saved network or a run folder"


def _member(layer: int, weight: str) -> str:
    # By position: a layer's name is the user's text, and need not be a safe file name.
    return f"{layer}.{weight}.npy"


def write_network(
    folder: Path, plan: Plan, weights: Callable[[str], dict[str, np.ndarray]]
) -> None:
    """`weights` gives one layer's weights by its name."""
    if folder.is_file():
        raise OccupiedError(f"{folder} is a file, and a network is saved in a folder; name another")
    header = {"model": describe(plan.model), "batch_size": plan.batch_size}
    cut = bool(plan.dataflow.edges) and plan.devices > 1
    header |= {"devices": plan.devices} if cut else {}
    with writing(folder / NETWORK_FILE) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_HEADER, json.dumps(_FORMAT.stamp(header)))
        for index, node in enumerate(plan.dataflow.layers):
            arrays = weights(node.name) if node.weights else {}
            if cut:
                owners = plan.choices[node.name].parts.owners
                arrays = arrays | {_OWNERS: owners.astype(np.min_scalar_type(plan.devices - 1))}
            for name, array in arrays.items():
                with archive.open(_member(index, name), "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)


class SavedNetwork:
    """An open file, so that all layers come from one save even while a run replaces it."""

    def __init__(self, path: Path, model: Model | None) -> None:
        self._path = path / NETWORK_FILE if path.is_dir() else path
        if path.is_dir() and not self._path.exists():
            raise MissingError(f"{path} holds no {NETWORK_FILE}; give the path of {_WHAT}")
        if path.is_file() and path.suffix.lower() in (".h5", ".hdf5"):
            raise UsageError(f"{path} is not {_WHAT}; open a Keras file with pt.from_keras")
        with reading(self._path, _WHAT), ExitStack() as opened:
            self._archive = opened.enter_context(zipfile.ZipFile(self._path))
            header = _FORMAT.parse(self._archive.read(_HEADER), self._path)
            self.model = restore(header["model"], model, str(path), trained=True)
            if header["version"] < 3 and (summary := self._path.parent / SUMMARY_FILE).exists():
                first_id = parse_json(summary.read_bytes()).get("first_id")
                self.model = self.model.with_numbering(first_id)  # which only a finished run had
            self.batch_size: int = header["batch_size"]
            self._devices = header.get("devices")
            opened.pop_all()

    def owners(self, devices: int) -> dict[str, Parts]:
        """By layer, if they were saved for that many devices."""
        found, distinct = {}, dict[bytes, Parts]()
        with reading(self._path, _WHAT):
            for index, node in enumerate(self.model.dataflow.layers * (devices == self._devices)):
                if node.on:  # whose owners are found for each batch
                    continue
                owners, homes = self._read(index, _OWNERS), Node(node.name, (node.homes,))
                parts = Parts(check_owners(str(self._path), homes, owners, devices), devices)
                found[node.name] = distinct.setdefault(parts.digest, parts)
        return found

    def weights(self, layer: str, but: Collection[str] = ()) -> dict[str, np.ndarray]:
        index, node = self._find(layer)
        with reading(self._path, _WHAT):
            return {name: self._read(index, name) for name in node.weights if name not in but}

    def rows(self, layer: str, name: str, count: int) -> Iterator[np.ndarray]:
        """A weight as a matrix with its last axis, that many rows at a time."""
        index, node = self._find(layer)
        *rest, width = shape = node.weights[name]
        with reading(self._path, _WHAT), self._archive.open(_member(index, name)) as member:
            np.lib.format.read_magic(member)
            if np.lib.format.read_array_header_1_0(member) != (shape, False, np.float32):
                raise ValueError(f"the {name} of layer {layer!r} is not float32 of shape {shape}")
            for left in range(math.prod(rest), 0, -count):
                rows = min(left, count)
                yield np.frombuffer(member.read(4 * rows * width), np.float32).reshape(rows, width)

    def _find(self, layer: str) -> tuple[int, LayerNode]:
        return next(x for x in enumerate(self.model.dataflow.layers) if x[1].name == layer)

    def _read(self, layer: int, name: str) -> np.ndarray:
        with self._archive.open(_member(layer, name)) as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    def close(self) -> None:
        self._archive.close()
