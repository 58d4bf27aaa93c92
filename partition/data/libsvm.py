"""LIBSVM's text files, which scikit-learn parses. A line is `label id:value id:value ...`.

Each file is read through once, in pieces. Of a set that is large for this machine, only the places
of its lines are kept, and a batch's lines are parsed when they are asked for.
"""

import codecs
import copy
import io
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from partition.data.arrays import require_here
from partition.dsl.graph import Graph
from partition.errors import MissingError, UsageError
from partition.hardware.machine import host_memory

SUFFIXES = ".svm", ".libsvm"

_PIECE_BYTES = 8 << 20
_KEPT_SHARE = 1 / 16  # of the machine's memory, up to which a set's text is kept, parsed
_WIDEST = 2**31 - 1


def find_libsvm(path: Path, halves: Sequence[str]) -> dict[str, list[Path]]:
    """The files of each half. A lone file is for training."""
    if not path.is_dir():
        return {"train": [path]} if path.suffix.lower() in SUFFIXES and path.exists() else {}
    files = sorted(file for file in path.iterdir() if file.suffix.lower() in SUFFIXES)
    found = {x: [f for f in files if f.name.lower().startswith(x)] for x in halves}
    return {half: own for half, own in found.items() if own}


def open_libsvm(files: Mapping[str, Sequence[Path]], first_id: int | None) -> dict[str, "Libsvm"]:
    """All the files share their first id. That is `first_id`, if training has settled it."""
    halves = {half: Libsvm(own) for half, own in files.items()}
    zero = next((each.zero for each in halves.values() if each.zero), "")
    for each in halves.values():
        largest = max((each.largest for each in halves.values()), key=lambda x: x.id)
        each.zero, each.largest = zero, largest
        each.first_id = first_id
    return halves


class _Largest(NamedTuple):
    id: int
    place: str


class Libsvm:
    def __init__(self, files: Sequence[Path]) -> None:
        from scipy import sparse

        self._files = [file.absolute() for file in files]
        self.zero, self.largest = "", _Largest(-1, "")  # where the id 0 is, and the largest id
        self.first_id: Any = None  # until it is known
        kept = sum(file.stat().st_size for file in files) <= _KEPT_SHARE * host_memory()
        matrices, labels, offsets, counts = [], [np.zeros(0)], [np.zeros(0, np.int64)], [0]
        for file in files:
            counts.append(counts[-1])
            for lines, numbers, starts in _pieces(file):
                x, y = self._checked(lines, _Places(file, numbers, counts[-1]))
                matrices += [x] * kept
                offsets += [np.array(starts, np.int64)] * (not kept)
                labels.append(y)
                counts[-1] += len(y)
        self._x = sparse.vstack(matrices, "csr") if matrices else None
        self._y, self._offsets = np.concatenate(labels), np.concatenate(offsets)
        self._counts = counts
        self._node: Any = None

    def __len__(self) -> int:
        return len(self._y)

    def for_model(self, graph: Graph, signs: bool, ignored: float | None = None) -> "Libsvm":
        """With the width of the model's input. With `signs`, labels of −1 and 1 become 0 and 1.
        Those that are `ignored` become NaN first, since 0 may be one of them."""
        own = copy.copy(self)
        own._node = node = graph.nodes.get("x", graph.inputs[0])
        width = int(np.prod(node.shape))
        own.first_id = self._first_id(width)
        if self.largest.id >= width + own.first_id:
            raise UsageError(
                f"{self.largest.place} has the id {self.largest.id}, but the model's input has the "
                f"ids {own.first_id} to {width + own.first_id - 1}; drop it, or widen the input "
                f"to {self.largest.id + 1 - own.first_id}"
            )
        own._y = y = np.where(self._y == ignored, np.nan, self._y)
        if signs and np.isin(y[~np.isnan(y)], (-1, 1)).all():
            own._y = np.maximum(y, 0)
        return own

    def _first_id(self, width: int) -> int:
        if self.first_id == 1 and self.zero:
            raise UsageError(
                f"{self.zero} has the id 0, but the model was trained on ids that start at 1; drop "
                "it, or number the file as the training data was"
            )
        if self.first_id is not None or self.zero:
            return self.first_id or 0
        if self.largest.id < width:
            logging.getLogger("partition").warning(
                "%s has neither the id 0 nor the id %d, so it does not show where its ids start. "
                "They are taken to start at 1; if they start at 0, add 0:0 to one line.",
                *(self._files[0], width),
            )
        return 1

    def __getitem__(self, indices: np.ndarray) -> dict[str, Any]:
        from scipy import sparse

        x = _parsed(self._lines(indices))[0] if self._x is None else self._x[indices]
        node, arrays = self._node, (x.data, x.indices - self.first_id, x.indptr)
        x = sparse.csr_array(arrays, (len(indices), int(np.prod(node.shape))))
        x = x if node.sparse else x.toarray().reshape(-1, *node.shape)
        return {"x": x, "y": self._y[indices]}

    def _lines(self, indices: np.ndarray) -> list[bytes]:
        lines, owners = [], np.searchsorted(self._counts, indices, "right") - 1
        for owner in np.unique(owners):
            require_here(self._files[owner])
            with self._files[owner].open("rb") as file:
                for offset in self._offsets[indices[owners == owner]]:
                    file.seek(offset)
                    lines.append(file.readline())
        return lines

    def _checked(self, lines: list[bytes], places: "_Places") -> tuple[Any, np.ndarray]:
        try:
            x, y = _parsed(lines)
        except MissingError:
            raise
        except (ValueError, OverflowError):
            _blame(lines, places)
            raise
        rows = np.arange(len(y)).repeat(np.diff(x.indptr))
        if len(bad := [*rows[~np.isfinite(x.data)], *np.flatnonzero(~np.isfinite(y))]):
            raise UsageError(f"{places.of(min(bad))} has a NaN or an infinity; replace or drop it")
        if x.nnz:
            if not (self.zero or x.indices.min()):
                self.zero = places.of(rows[x.indices.argmin()])
            if x.indices[entry := x.indices.argmax()] > self.largest.id:
                self.largest = _Largest(int(x.indices[entry]), places.of(rows[entry]))
        return x, y


class _Places(NamedTuple):
    file: Path
    lines: list[int]
    first: int

    def of(self, row: Any) -> str:
        return f"{self.file}: example {self.first + row} (line {self.lines[row]})"


def _pieces(path: Path) -> Iterator[tuple[list[bytes], list[int], list[int]]]:
    """The lines that hold examples, their numbers, and where they start."""
    with path.open("rb") as file:
        offset = file.seek(3 if file.read(3) == codecs.BOM_UTF8 else 0)
        number = 0
        while piece := file.readlines(_PIECE_BYTES):
            lines, numbers, starts = [], [], []
            for line in piece:
                number, offset = number + 1, offset + len(line)
                if line.lstrip()[:1] not in (b"", b"#"):
                    lines.append(line)
                    numbers.append(number)
                    starts.append(offset - len(line))
            if lines:
                yield lines, numbers, starts


def _parsed(lines: list[bytes]) -> tuple[Any, np.ndarray]:
    try:
        from sklearn.datasets import load_svmlight_file
    except ImportError:
        raise MissingError("LIBSVM files need scikit-learn; pip install scikit-learn") from None
    text = io.BytesIO(b"\n".join(lines))
    return load_svmlight_file(text, n_features=_WIDEST, dtype=np.float32, zero_based=True)


def _blame(lines: list[bytes], places: _Places) -> None:
    low, high = 0, len(lines)
    while True:
        middle = (low + high + 1) // 2
        try:
            _parsed(lines[low:middle])
            low = middle
        except (ValueError, OverflowError) as error:
            if (high := middle) == low + 1:
                raise UsageError(
                    f"{places.of(low)} cannot be read ({str(error)[:100]}); it begins "
                    f"{lines[low][:60]!r}, and must be `label id:value ...`, with ids that ascend "
                    "and are below 2³¹"
                ) from error
