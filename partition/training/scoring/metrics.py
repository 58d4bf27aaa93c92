"""Accuracy, the area under the ROC curve, and R², as scikit-learn defines them.

Each is given batches of `(outputs, labels, counted)`. A site's outputs are one row. The labels and
their mask have that shape too, or one number for each row if they are class numbers.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from partition.data import Examples
from partition.data.labels import COUNTED, one_hot_values
from partition.dsl import Model
from partition.dsl.listed import flattened
from partition.errors import UsageError, check_name
from partition.runtime import Network
from partition.runtime.mesh.processes import everywhere
from partition.training.examples.outputs import seen_from
from partition.training.scoring.losses import OutputName, labels_for
from partition.training.scoring.readings import Reading, reading_of


class Asked(NamedTuple):
    """The metrics of one output."""

    output: OutputName
    names: tuple[str, ...]
    logits: bool = False  # whether the loss takes it for logits, whatever its last layer is


class _Metric(Protocol):
    def add(self, outputs: np.ndarray, y: np.ndarray, counted: np.ndarray) -> None: ...

    def result(self) -> float: ...


class _Accuracy:
    """Classes go by the largest logit, also as one-hot rows, and other rows value by value."""

    def __init__(self, reading: Reading = Reading.LOGIT) -> None:
        self._even = reading.value
        self._classes, self._signs = np.zeros(2, int), np.zeros(2, int)  # the right, and all
        self._one_hot = True

    def add(self, outputs: np.ndarray, y: np.ndarray, counted: np.ndarray) -> None:
        if y.ndim == 2:
            self._signs += ((outputs > self._even) == (y > 0.5))[counted].sum(), counted.sum()
            self._one_hot &= y.shape[1] > 1 and bool(one_hot_values(y)[counted].all())
            y, counted = y.argmax(1), np.asarray(counted.any(1))
        self._classes += (outputs.argmax(1) == y)[counted].sum(), counted.sum()

    def result(self) -> float:
        right, labels = (self._classes if self._one_hot else self._signs).tolist()
        return right / labels if labels else np.nan


class _Auc:
    """The mean over the classes or outputs that have both kinds of label, each against the rest."""

    def __init__(self, reading: Reading = Reading.LOGIT) -> None:
        self._logits = reading is Reading.LOGIT
        self._batches: list[tuple[np.ndarray, ...]] = []

    def add(self, outputs: np.ndarray, y: np.ndarray, counted: np.ndarray) -> None:
        scores = outputs
        if y.ndim == 1:
            if self._logits:  # the odds of the softmax, which keep their order where it rounds to 1
                scores = _log_odds(outputs.astype(float))
            y = y[:, None] == np.arange(outputs.shape[1])
            counted = np.broadcast_to(counted[:, None], y.shape)
        self._batches.append((scores, y > 0.5, counted))

    def result(self) -> float:
        columns = zip(*(np.concatenate(x).T for x in zip(*self._batches, strict=True)), strict=True)
        areas = []
        for scores, positive, counted in columns:
            cases, others = scores[positive & counted], np.sort(scores[~positive & counted])
            if len(cases) and len(others):  # a tie counts half
                below = sum(np.searchsorted(others, cases, side).sum() for side in _SIDES)
                areas.append(below / (2 * len(cases) * len(others)))
        return float(np.mean(areas)) if areas else np.nan


_SIDES: Any = "left", "right"


def _log_odds(logits: np.ndarray) -> np.ndarray:
    """Of each class against all the others."""
    none = np.full((len(logits), 1), -np.inf)
    before = np.logaddexp.accumulate(np.hstack([none, logits[:, :-1]]), 1)
    after = np.logaddexp.accumulate(np.hstack([none, logits[:, :0:-1]]), 1)[:, ::-1]
    return logits - np.logaddexp(before, after)


class _R2:
    """The mean over the outputs. Batches' variances are merged, so a large mean loses no digits."""

    def __init__(self, reading: Reading = Reading.LOGIT) -> None:
        self._count: Any = 0
        self._mean: Any = 0
        self._spread: Any = 0
        self._error: Any = 0

    def add(self, outputs: np.ndarray, y: np.ndarray, counted: np.ndarray) -> None:
        y, count = y.astype(float), counted.sum(0)
        mean = y.sum(0, where=counted) / np.maximum(count, 1)
        share, step = count / np.maximum(self._count + count, 1), mean - self._mean
        self._spread += np.square(y - mean).sum(0, where=counted) + step**2 * self._count * share
        self._error += np.square(y - outputs).sum(0, where=counted)
        self._mean, self._count = self._mean + step * share, self._count + count

    def result(self) -> float:
        some = self._count > 0
        error, spread = self._error[some], self._spread[some]
        left = np.divide(error, spread, out=(error > 0).astype(float), where=spread > 0)
        return float(1 - left.mean()) if some.any() else np.nan


METRICS: dict[str, Callable[..., _Metric]] = {"accuracy": _Accuracy, "auc": _Auc, "r2": _R2}


def checked_metrics(given: Any) -> tuple[str, ...]:
    given = () if given is None else given
    if not isinstance(given, Iterable):
        raise UsageError(f"metrics is {given!r}; give a list of names from {[*METRICS]}")
    names = [given] if isinstance(given, str) else [*given]
    for name in names:
        check_name("metrics", name, METRICS)
    if "r2" in names and len({*names}) > 1:
        raise UsageError(f"metrics is {names}, but 'r2' is for values, and the others for classes")
    return tuple(dict.fromkeys(names))


def has_classes(model: Model, example: Mapping[str, np.ndarray]) -> bool:
    """Whether "y" looks like class numbers for the model's output."""
    shape, y = model.output_shape, example.get("y")
    if y is None or isinstance(shape, dict):
        return False
    shape = labels_for("", model, "values", None).shape
    return shape[-1] > 1 and y.dtype.kind in "iu" and y.shape[1:] == shape[:-1]


def measure(net: Network, examples: Examples, wanted: Sequence[Asked]) -> dict[str, float | None]:
    """None where a metric is not defined. Negative class numbers do not count."""
    metrics, size = dict[OutputName, dict[str, _Metric]](), net.plan.batch_size
    for output, names, logits in filter(lambda asked: asked.names, wanted):
        reading = Reading.LOGIT if logits else reading_of(net.plan.model, output)
        start = "" if output is None else f"{output}_"
        metrics[output] = {start + name: METRICS[name](reading) for name in names}
    batches = examples.in_order(size)
    for _ in range(0, len(examples) if metrics else 0, size):
        with everywhere():
            batch = next(batches)
        predicted = net.predict(batch)
        for output, own in metrics.items():
            outputs = predicted if output is None else predicted[output]
            outputs = np.concatenate(outputs) if isinstance(outputs, list) else outputs
            outputs = outputs.reshape(-1, outputs.shape[-1])
            labels = seen_from(output, flattened(batch))
            if not len(outputs):
                continue
            y = labels["y"].reshape(outputs.shape if labels["y"].size == outputs.size else -1)
            counted = labels.get(COUNTED, np.ones(y.shape, bool)).reshape(y.shape)
            for metric in own.values():
                metric.add(outputs, y, counted & (y >= 0) if y.ndim == 1 else counted)
    results = {name: x.result() for own in metrics.values() for name, x in own.items()}
    return {name: value if np.isfinite(value) else None for name, value in results.items()}
