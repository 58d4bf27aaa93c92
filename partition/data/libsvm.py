"""LIBSVM's files as a source of examples, and how their ids and labels meet a model's.

Each file is read through once, in pieces. Of a set that is large for this machine, only the places
of its lines are kept, and a batch's lines are parsed when they are asked for.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from partition import dsl
from partition.data.arrays import require_here
from partition.data.labels import Labels
from partition.data.libsvm_text import Parsed, Piece, parse, pieces, row_of
from partition.errors import UsageError
from partition.formats import unpacked_name
from partition.hardware.machine import host_memory
from partition.ir.dataflow import Dataflow
from partition.ir.nodes import Node

# How a model's training files were numbered: their first id, or if their classes start at 1,
# [first id, 1]. It is JSON, and others only keep it and give it back.
Numbering = int | list[int]

_KEPT_SHARE = 1 / 16  # of the machine's memory, up to which a set's text is kept, parsed
_SAME_FOR_ALL_IDS = dsl.Rescale, dsl.Dropout, dsl.Activation, dsl.Flatten, dsl.BatchNorm


@dataclass
class _Set:
    """What the files of a set show together, and where."""

    numbering: Numbering | None
    trains: bool
    zero: str = ""
    largest: tuple[int, str] = (-1, "")
    several: str = ""  # a line that has not exactly one label
    labels: list[np.ndarray] = field(default_factory=list)  # the distinct ones of each half

    def note(self, piece: Piece, found: Parsed) -> None:
        if found.x.nnz:
            ids, lengths = found.x.indices, np.diff(found.x.indptr)
            if not (self.zero or ids.min()):
                self.zero = piece.place(row_of(ids.argmin(), lengths))
            if ids.max() > self.largest[0]:
                self.largest = int(ids.max()), piece.place(row_of(ids.argmax(), lengths))
        if not self.several and (odd := found.counts != 1).any():
            self.several = f"{piece.place(odd.argmax())} has {found.counts[odd.argmax()]} labels"


def open_libsvm(
    files: Mapping[str, Sequence[Path]], numbering: Numbering | None, trains: bool
) -> dict[str, "Libsvm"]:
    """All the files are numbered alike: by `numbering`, if training has settled it."""
    shared = _Set(numbering, trains)
    return {half: Libsvm(own, shared) for half, own in files.items()}


class Libsvm:
    def __init__(self, files: Sequence[Path], shared: _Set) -> None:
        from scipy import sparse

        self._files, self._set = [file.absolute() for file in files], shared
        packed = [file for file in files if unpacked_name(file) != file]  # which cannot seek
        room = _KEPT_SHARE * host_memory()
        kept = bool(packed) or sum(file.stat().st_size for file in files) <= room
        matrices, labels, counts = [], [np.zeros(0)], [np.zeros(1, np.int32)]
        offsets, self._ends = [np.zeros(0, np.int64)], [0]
        for file in files:
            self._ends.append(self._ends[-1])
            for piece in pieces(file, self._ends[-1]):
                if packed and (room := room - sum(map(len, piece.lines))) < 0:
                    raise UsageError(
                        f"{packed[0]} is of a set whose text takes over a sixteenth of this "
                        "machine's memory; unpack it, so that it can be read a batch at a time"
                    )
                shared.note(piece, found := piece.checked())
                matrices += [found.x] * kept
                offsets += [np.array(piece.starts, np.int64)] * (not kept)
                labels.append(found.labels)
                counts.append(found.counts)
                self._ends[-1] += len(piece.lines)
        self._x = sparse.vstack(matrices, "csr") if matrices else None
        self._y, self._offsets = np.concatenate(labels), np.concatenate(offsets)
        # Where each example's labels start, unless it has just one.
        self._starts = np.concatenate(counts).cumsum() if shared.several else None
        shared.labels.append(np.unique(self._y))
        self._node: Any = None
        self._first_id = self._first_label = self._classes = 0  # until there is a model

    def __len__(self) -> int:
        return self._ends[-1]

    @property
    def numbering(self) -> Numbering:
        return [self._first_id, 1] if self._first_label else self._first_id

    def for_model(self, flow: Dataflow, labels: Labels | None) -> "Libsvm":
        """With the width of the model's input, and classes from 0. Labels that are ignored become
        NaN first, since 0 may be one of them."""
        own, known = copy.copy(self), self._set.numbering
        first_id, first_label = known if isinstance(known, list) else (known, None)
        first_label = 0 if isinstance(known, int) else first_label
        own._node = flow.nodes.get("x", flow.inputs[0])
        own._first_id = self._settled_id(flow, own._node, first_id)
        ignored = labels.ignored if labels else None
        own._y = y = np.where(self._y == ignored, np.nan, self._y)
        present = np.concatenate(self._set.labels)
        present, several = present[present != ignored], self._set.several
        shape = flow.nodes[flow.outputs].shape if isinstance(flow.outputs, str) else ()
        own._classes = outputs = (labels.shape if labels else shape or (0,))[-1]
        classes = np.arange(max(outputs, 2))
        if labels and several and (labels.kind != "probabilities" or outputs < 2):
            raise UsageError(
                f"{several}; give it one, with a decimal point if it needs one, or use the loss "
                "'binary_cross_entropy' with an output for each class"
            )
        if labels and labels.kind == "values":
            return own
        if not several and not first_label and np.isin(y[~np.isnan(y)], (-1, 1)).all():
            own._y = y = np.maximum(y, 0)
        # Only where they cannot start at 0. A loss that does not name its labels has its own view.
        if first_label is None and (several or (labels and not labels.as_given)):
            first_label = int(len(classes) in present and np.isin(present - 1, classes).all())
        own._first_label = first = first_label or 0
        own._y = y - first
        if (first or several) and not (good := np.isin(own._y, classes) | np.isnan(y)).all():
            if labels:
                at = good.argmin()
                row = at if self._starts is None else row_of(at, np.diff(self._starts))
                raise UsageError(
                    f"{self._files[np.searchsorted(self._ends, row, 'right') - 1]}: example {row} "
                    f"has the label {y[at]:g}, but the model's classes are {first} to "
                    f"{classes[-1] + first}; mend or drop it"
                )
            own._y = y[:0]  # to predict needs none
        return own

    def _settled_id(self, flow: Dataflow, node: Node, first: int | None) -> int:
        zero, (largest, place), width = self._set.zero, self._set.largest, math.prod(node.shape)
        if first == 1 and zero:
            raise UsageError(
                f"{zero} has the id 0, but the model was trained on ids that start at 1; drop "
                "it, or number the file as the training data was"
            )
        is_open = first is None and not zero and 0 < largest < width
        if is_open and not (self._set.trains and _takes_any_order(flow, node)):
            raise UsageError(
                f"{self._files[0]} has neither the id 0 nor the id {width}, so it does not show "
                "where its ids start, and the model's results depend on that; add 0:0 to one line "
                f"if they start at 0, or {width}:0 if they start at 1"
            )
        first = int(not zero) if first is None else first
        if largest >= width + first:
            raise UsageError(
                f"{place} has the id {largest}, but the model's input has the ids {first} to "
                f"{width + first - 1}; drop it, or widen the input to {largest + 1 - first}"
            )
        return first

    def __getitem__(self, indices: np.ndarray) -> dict[str, Any]:
        from scipy import sparse

        x = parse(self._lines(indices)).x if self._x is None else self._x[indices]
        node, arrays = self._node, (x.data, x.indices - self._first_id, x.indptr)
        x = sparse.csr_array(arrays, (len(indices), math.prod(node.shape)))
        x = x if node.sparse else x.toarray().reshape(-1, *node.shape)
        return {"x": x, "y": self._labels(indices)} if len(self._y) else {"x": x}

    def _labels(self, indices: np.ndarray) -> np.ndarray:
        """In a set with several labels, a row with a 1 for each."""
        if not self._set.several:
            return self._y[indices]
        rows = np.zeros((len(indices), max(self._classes, 2)), np.float32)
        for row, index in zip(rows, indices, strict=True):
            ends = (index, index + 1) if self._starts is None else self._starts[index : index + 2]
            if np.isnan(own := self._y[slice(*ends)]).any():
                row[:] = np.nan
            else:
                row[own.astype(int)] = 1
        return rows

    def _lines(self, indices: np.ndarray) -> list[bytes]:
        lines, owners = [], np.searchsorted(self._ends, indices, "right") - 1
        for owner in np.unique(owners):
            require_here(self._files[owner])
            with self._files[owner].open("rb") as file:
                for offset in self._offsets[indices[owners == owner]]:
                    file.seek(offset)
                    lines.append(file.readline())
        return lines


def _takes_any_order(flow: Dataflow, node: Node) -> bool:
    """Whether, before training, one of the node's positions is as good as another."""
    readers = (x for x in flow.layers if node.name in (y.name for y in flow.sources(x)))
    return all(
        isinstance(x.layer, dsl.Dense)
        or (isinstance(x.layer, _SAME_FOR_ALL_IDS) and _takes_any_order(flow, x))
        for x in readers
    )
