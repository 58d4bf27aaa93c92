"""A source, seen through a model: every batch that leaves here is fit to compute on."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from jax.dtypes import canonicalize_dtype

from partition.data.arrays import Arrays
from partition.data.labels import Labels
from partition.data.libsvm import Libsvm, Numbering
from partition.data.lists import Lists, Numbers, with_clean_graphs
from partition.data.rows import is_stored
from partition.data.sources import Source
from partition.dsl.inputs import check_ids, conform, for_device, is_sparse
from partition.dsl.listed import flattened
from partition.errors import UsageError
from partition.ir.connectivity import On
from partition.ir.dataflow import Dataflow
from partition.ir.nodes import USUAL_IDS

_CHECKED_AT_ONCE = 1 << 22  # values
_SAMPLED = 16  # examples, which tell where the arrays for a loss of the user lie


class Examples:
    """Arrays in memory are checked whole, at once. Other sources are checked batch by batch.

    With `labels`, "y" must hold those.
    """

    def __init__(
        self,
        source: Source,
        flow: Dataflow,
        place: str,
        labels: Labels | None,
        like: "Examples | None" = None,
    ) -> None:
        """Its arrays lie on a graph as those of the set that it is `like` do."""
        self.numbering: Numbering | None = None
        if isinstance(source, Libsvm):
            source = source.for_model(flow, labels)
            if labels and labels.ignored is not None:
                labels = replace(labels, ignored=math.nan)
            self.numbering = source.numbering
        self._source, self._flow, self._place, self._labels = source, flow, place, labels
        if not len(source):
            raise UsageError(f"{place} is empty; give at least one example")
        given, arrays = source.arrays if isinstance(source, Arrays) else {}, {}
        if flow.graphs:
            self._source = with_clean_graphs(source, flow, place)
            sample = np.unique(np.linspace(0, len(source) - 1, _SAMPLED).astype(int))
            known = (like._lists.places if like else {}) | self._labelled()
            self._lists: Lists = Lists(flow, place, known, self._read(sample), sample)
        elif isinstance(source, Arrays) and source.ragged:
            raise UsageError(source.ragged[0])
        elif given:  # so that a message has the user's own shape
            arrays = self._shaped({name: _outline(x) for name, x in given.items()})
        first = flattened(self[np.arange(1)]).values()
        sizes = (USUAL_IDS if is_sparse(x) else getattr(x, "size", 0) for x in first)
        self._values = max(sum(sizes), *(x.columns.size for x in flow.graphs.values()), 1)
        if given and not any(isinstance(x, np.memmap) or is_stored(x) for x in given.values()):
            self.check_all()
        elif labels and arrays and arrays["y"].size == len(self):  # small, unlike the inputs
            self._check_labels(labels, arrays["y"], np.arange(len(self)))

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, indices: np.ndarray) -> dict[str, Any]:
        given = self._read(indices)
        if not self._flow.graphs:
            return self._checked(given, lambda _: indices)
        return self._lists.checked(given, indices, self._checked)

    def _labelled(self) -> dict[str, On | None]:
        """Where the labels lie that have a known form."""
        return {"y": self._labels.on} if self._labels else {}

    def _read(self, indices: np.ndarray) -> Mapping[str, Any]:
        try:
            given = self._source[indices]
        except StopIteration as error:  # which would pass for the end of the batches
            raise UsageError(
                f"{self._place}[indices] raised StopIteration for example {indices[0]}; it must "
                "give the examples that it is asked for, in any order and as often as it is asked"
            ) from error
        except (TypeError, LookupError) as error:
            error.add_note(
                f"In {self._place}, data[indices] gets a NumPy array of indices below len(data), "
                "and gives a dict of arrays with a row for each."
            )
            raise
        if not isinstance(given, Mapping):
            raise UsageError(
                f"{self._place}[indices] gave a {type(given).__name__}; give a dict of arrays"
            )
        return given

    def _checked(self, given: Mapping[str, Any], numbers: Numbers) -> dict[str, np.ndarray]:
        batch = self._shaped({k: x if is_sparse(x) else np.asarray(x) for k, x in given.items()})
        for name, array in batch.items():
            if array.dtype.kind not in "biuf":
                raise UsageError(
                    f"{self._place}: {name!r} has the type {array.dtype}; give numbers"
                )
            if array.shape[:1] != (indices := numbers(name)).shape:
                raise UsageError(
                    f"{self._place}: {name!r} has shape {array.shape} for {len(indices)} indices; "
                    "give one row for each"
                )
            if not is_sparse(array):
                batch[name] = array.astype(array.dtype.newbyteorder("="), copy=False)
        for node in self._flow.inputs:
            raw, indices = batch[node.name], numbers(node.name)
            if node.sparse:
                self._check_matrix(node.name, raw, indices)
                continue
            with np.errstate(over="ignore"):
                x = batch[node.name] = for_device(raw)
            if x.dtype.kind == "f":
                self._require(np.isfinite(x), node.name, raw, indices, "replace or drop it")
        if self._labels:
            self._check_labels(self._labels, batch["y"], numbers("y"))
            batch |= self._labels.for_batch(batch["y"])
        for name, array in batch.items():  # JAX would wrap them
            if (
                array.dtype.kind in "iu"
                and not is_sparse(array)
                and (kept := canonicalize_dtype(array.dtype)) != array.dtype
            ):
                fix = f"JAX holds it as {kept}, so leave that array out, or make it smaller"
                self._require(array.astype(kept) == array, name, array, numbers(name), fix)
        return batch

    def check_all(self) -> None:
        for _ in self.in_order(math.ceil(_CHECKED_AT_ONCE / self._values)):
            pass

    def label_counts(self) -> np.ndarray:
        """Of the labels that count, by class. Of arrays, it reads only the labels."""
        labels, source = self._labels, self._source
        assert labels is not None
        size, name = math.ceil(_CHECKED_AT_ONCE / self._values), "y"
        if isinstance(source, Arrays) and not self._flow.graphs:
            name = "y" if "y" in source.arrays else "Y"
            source = Arrays({name: source.arrays[name]}, source.place)
            size = math.ceil(_CHECKED_AT_ONCE / math.prod(labels.shape))
        counts = []
        for indices in self._ranges(size):
            if isinstance(source, Arrays) and not self._flow.graphs:
                self._check_labels(labels, y := source[indices][name], indices)
                counts.append(labels.counts(labels.for_batch(y)))
            else:
                counts.append(labels.counts(flattened(self[indices])))
        if not (total := np.sum(counts, 0)).any():
            raise UsageError(
                f"{self._place} has no label but the one that is ignored; give some others, "
                "or change ignore_label"
            )
        return total

    def rows(self, on: On | None) -> int:
        """Of all examples. Without a graph, each is one row."""
        batches = self.in_order(math.ceil(_CHECKED_AT_ONCE / self._values))
        return sum(int(x[on.graph.name].counts(on).sum()) for x in batches) if on else len(self)

    def in_order(self, size: int) -> Iterator[dict[str, Any]]:
        return (self[indices] for indices in self._ranges(size))

    def _ranges(self, size: int) -> Iterator[np.ndarray]:
        for start in range(0, len(self), size):
            yield np.arange(start, min(start + size, len(self)))

    def _shaped(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Checks the arrays' names and shapes. It copies nothing."""
        shaped, inputs = dict(arrays), self._flow.inputs
        named = {node.name for node in inputs}
        for name, needed in {"x": bool(named - set(arrays)), "y": bool(self._labels)}.items():
            if needed and name not in arrays and name.upper() in set(arrays) - named:
                shaped[name] = shaped.pop(name.upper())
        # A lone input is "x" in the data, whatever the model calls it.
        if len(inputs) == 1 and not inputs[0].on and inputs[0].name not in shaped and "x" in shaped:
            x = conform(inputs[0], shaped["x"], f"{self._place}: 'x'")
            shaped[inputs[0].name] = shaped["x"] = x
        for name in [node.name for node in inputs] + ["y"] * bool(self._labels):
            if name not in shaped:
                other = ", or give pt.train a loss function that needs no labels" * (name == "y")
                raise UsageError(
                    f"{self._place} has the arrays {list(arrays)}; add {name!r}{other}"
                )
        for node in inputs:
            shaped[node.name] = conform(node, shaped[node.name], f"{self._place}: {node.name!r}")
        for name, array in shaped.items():
            if is_sparse(array) and not any(array is shaped[node.name] for node in inputs):
                raise UsageError(
                    f"{self._place}: {name!r} is a sparse matrix, which only the model's own "
                    "inputs may be; give its toarray(), or make it a pt.Input(..., sparse=True)"
                )
        if self._labels:
            self._labels.shaped(shaped["y"], self._place)
        return shaped

    def _check_matrix(self, name: str, x: Any, indices: np.ndarray) -> None:
        check_ids(x, f"{self._place}: {name!r}", indices)
        with np.errstate(over="ignore"):
            good = np.isfinite(x.data.astype(np.float32, copy=False))
        if not good.all():
            examples = indices.repeat(np.diff(x.indptr))
            self._require(good, name, x.data, examples, "replace or drop it")

    def _check_labels(self, labels: Labels, y: np.ndarray, indices: np.ndarray) -> None:
        good, fix = labels.good(y := labels.shaped(y))
        self._require(good, "y", y, indices, fix)

    def _require(
        self, good: np.ndarray, name: str, array: np.ndarray, indices: np.ndarray, fix: str
    ) -> None:
        if not good.all():
            where = np.unravel_index(good.argmin(), good.shape)
            raise UsageError(
                f"{self._place}: {name!r} has the value {array[where]} in example "
                f"{indices[where[0]]}; {fix}"
            )


def _outline(array: Any) -> Any:
    """A stored array is read if it is as small as labels, and otherwise gives only its shape."""
    if is_sparse(array):
        return array
    if not is_stored(array) or array.size == array.shape[0]:
        return np.asanyarray(array)
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)
