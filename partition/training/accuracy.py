"""A classifier's accuracy."""

from collections.abc import Mapping

import numpy as np

from partition.data import Examples
from partition.dsl import Model
from partition.runtime import Network
from partition.runtime.processes import everywhere


def has_classes(model: Model, example: Mapping[str, np.ndarray]) -> bool:
    """Whether "y" looks like class numbers for the model's output."""
    shape, y = model.output_shape, example.get("y")
    if y is None or isinstance(shape, dict):
        return False
    return shape[-1] > 1 and y.dtype.kind in "iu" and y.shape[1:] == shape[:-1]


def accuracy(net: Network, examples: Examples) -> float:
    """The share of class numbers whose logit is the largest, or of binary labels whose logit has
    the right sign. Negative labels do not count."""
    right = labels = 0
    batches = examples.in_order(net.plan.batch_size)
    for _ in range(0, len(examples), net.plan.batch_size):
        with everywhere():
            batch = next(batches)
        logits, y = net.predict(batch), batch["y"]
        hits = (logits > 0) == (y > 0.5) if y.ndim == logits.ndim else logits.argmax(-1) == y
        right, labels = right + int(hits.sum()), labels + int((y >= 0).sum())
    return right / max(labels, 1)
