"""A loss whose labels count by their class's weight, or not at all.

The weights are scaled to a mean of 1 over a whole set. The set's loss is then the weighted mean of
scikit-learn, however the set is divided into batches or portions.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from partition.data import Labels
from partition.data.labels import COUNTED
from partition.errors import UsageError
from partition.runtime import Network
from partition.training.scoring.losses import Loss, Named, mean_by_example


def class_weights(given: Any, counts: np.ndarray) -> np.ndarray:
    """From the argument `class_weight`, and the training labels' counts by class."""
    if given is None:
        return np.ones(len(counts))
    if isinstance(given, str) and given == "balanced":
        even = counts.sum() / np.count_nonzero(counts)
        return np.divide(even, counts, out=np.ones(len(counts)), where=counts > 0)
    listed = given
    if isinstance(given, Mapping) and set(given) <= set(range(len(counts))):
        listed = [given.get(n, 1) for n in range(len(counts))]
    try:
        weights = np.array(listed, float)
    except (TypeError, ValueError):
        weights = np.zeros(0)
    if weights.shape != counts.shape or not (np.isfinite(weights) & (weights >= 0)).all():
        raise UsageError(
            f"class_weight is {given!r}; give 'balanced', or a number, 0 or more, for each of the "
            f"{len(counts)} classes"
        )
    return weights


def weighted(
    loss: Loss, labels: Labels, weights: np.ndarray, counts: np.ndarray, size: int
) -> Loss:
    """For a set of `size` examples, with those `counts`."""
    if len(weights) != len(counts):
        raise UsageError(
            "the validation data's labels have another form than the training data's; give class "
            "numbers in both, or rows in both"
        )
    if not (total := weights @ counts):
        raise UsageError(
            f"class_weight is {weights.tolist()}, so no label of the classes "
            f"{np.flatnonzero(counts).tolist()} counts; give one of those a weight above 0"
        )
    by_label = loss.by_label if isinstance(loss, Named) else loss
    return _Weighted(by_label, labels, tuple(weights * size / total))


@dataclass(frozen=True)
class _Weighted:
    loss: Loss
    labels: Labels
    weights: tuple[float, ...]  # by class

    def __call__(self, net: Network, batch: dict[str, Array]) -> Array:
        y = self.labels.converted(self.labels.shaped(batch["y"]))
        each = int(np.prod(y.shape[1:]))
        table = jnp.array([each * weight for weight in self.weights], jnp.float32)
        weights = table[y] if self.labels.numbered(y) else table[0] + y * (table[-1] - table[0])
        losses = self.loss(net, batch)
        if jnp.shape(losses)[:1] != y.shape[:1] or jnp.size(losses) != y.size:
            raise UsageError(
                f"the loss gave the shape {jnp.shape(losses)}; with class_weight or ignore_label "
                f"it must give one value for each label, {batch['y'].shape}. Take no mean, and "
                "of a single output use net(batch)[:, 0]"
            )
        losses = weights * losses.reshape(y.shape)
        return mean_by_example(jnp.where(batch.get(COUNTED, True), losses, 0))
