"""Losses, each `f(net, batch)` with one value for each example, and a classifier's accuracy."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import optax
from jax import Array

from partition.data import Examples
from partition.dsl import Model
from partition.errors import UsageError, check_name
from partition.runtime import Network

Loss = Callable[[Network, dict[str, Array]], Array]


def _inputs(net: Network, batch: Mapping[str, Any]) -> dict[str, Any]:
    return {node.name: batch[node.name] for node in net.plan._graph.inputs}


def cross_entropy(net: Network, batch: dict[str, Array]) -> Array:
    """Of logits on the last axis against class numbers, averaged over any grid."""
    losses = optax.softmax_cross_entropy_with_integer_labels(net(_inputs(net, batch)), batch["y"])
    return losses.reshape(len(losses), -1).mean(1)


def check_classifier(place: str, model: Model) -> None:
    shape = model.output_shape
    if isinstance(shape, dict) or shape[-1] < 2:
        raise UsageError(
            f"{place} needs one output with a logit for each of 2 or more classes, but the model's "
            f"output is {shape}; change the last layer, or use a loss function of your own"
        )


def choose_loss(loss: str | Loss, model: Model) -> Loss:
    if callable(loss):
        return loss
    check_name("loss", loss, ["cross_entropy"])
    check_classifier("the loss 'cross_entropy'", model)
    return cross_entropy


def has_classes(model: Model, example: Mapping[str, np.ndarray]) -> bool:
    """Whether "y" looks like class numbers for the model's output."""
    shape, y = model.output_shape, example.get("y")
    if y is None or isinstance(shape, dict):
        return False
    return shape[-1] > 1 and y.dtype.kind in "iu" and y.shape[1:] == shape[:-1]


def accuracy(net: Network, examples: Examples) -> float:
    """The share of labels whose logit is the largest. Negative labels do not count."""
    right = labels = 0
    for batch in examples.in_order(net.plan.batch_size):
        hits = net.predict(_inputs(net, batch)).argmax(-1) == batch["y"]
        right, labels = right + int(hits.sum()), labels + int((batch["y"] >= 0).sum())
    return right / max(labels, 1)
