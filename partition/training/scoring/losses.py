"""Losses, each `f(net, batch)` with one value for each example."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast, get_args

import jax
import optax
from jax import Array

from partition.data import Labels
from partition.data.labels import Kind
from partition.dsl import Model
from partition.errors import UsageError, check_name
from partition.runtime import Network
from partition.training.scoring.readings import Reading, last_layer, reading_of

Loss = Callable[[Network, dict[str, Array]], Array]
OutputName = str | None  # the name of one of several outputs, or None for a lone one


def mean_by_example(losses: Array) -> Array:
    return losses.mean(tuple(range(1, losses.ndim)))  # a reshape would gather what lies in slabs


def _cross_entropy(net: Network, batch: dict[str, Array]) -> Array:
    """Of logits on the last axis against class numbers."""
    return optax.softmax_cross_entropy_with_integer_labels(net(batch), batch["y"])


def _binary_cross_entropy(net: Network, batch: dict[str, Array]) -> Array:
    """Of each logit by itself."""
    logits, y = net(batch), batch["y"]
    if y.ndim == logits.ndim:
        return optax.sigmoid_binary_cross_entropy(logits, y)
    return optax.sigmoid_binary_cross_entropy(logits, jax.nn.one_hot(y, logits.shape[-1])).mean(-1)


def _squared_error(net: Network, batch: dict[str, Array]) -> Array:
    return (net(batch) - batch["y"]) ** 2


@dataclass(frozen=True)
class Named:
    """The mean over an example's labels of a function that gives a loss for each."""

    by_label: Loss

    def __call__(self, net: Network, batch: dict[str, Array]) -> Array:
        return mean_by_example(self.by_label(net, batch))


cross_entropy = Named(_cross_entropy)

_NAMED: dict[str, tuple[Loss, Kind]] = {
    "cross_entropy": (cross_entropy, "classes"),
    "binary_cross_entropy": (Named(_binary_cross_entropy), "probabilities"),
    "squared_error": (Named(_squared_error), "values"),
}


def outputs_of(model: Model) -> list[OutputName]:
    return [*shapes] if isinstance(shapes := model.output_shape, dict) else [None]


def labels_for(place: str, model: Model, kind: Kind, output: OutputName) -> Labels:
    names: Any = model.dataflow.outputs
    node = model.dataflow.nodes[names if output is None else names[output]]
    shape = node.shape[bool(node.on) :]
    if kind == "classes" and shape[-1] < 2:
        raise UsageError(
            f"{place} needs one output with a logit for each of 2 or more classes, but the model's "
            f"output is {shape}; use the loss 'binary_cross_entropy' or 'squared_error'"
        )
    return Labels(kind, shape, on=node.on)


def choose_loss(loss: str | Loss, model: Model, output: OutputName) -> tuple[Loss, Labels | None]:
    """The function, and the labels that it needs, if it is named or says so."""
    if callable(loss) and output is not None:
        raise UsageError(
            f"loss is a function for the output {output!r}; give a name for each output, or one "
            "function that returns a dict by output"
        )
    if callable(loss):
        wanted = getattr(loss, "labels", getattr(getattr(loss, "func", None), "labels", None))
        if not isinstance(wanted, str):  # an object may keep its own data under that name
            return loss, None
        check_name("loss.labels", wanted, get_args(Kind))
        return loss, labels_for(f"loss.labels = {wanted!r}", model, cast(Kind, wanted), output)
    check_name("loss", loss, _NAMED)
    function, kind = _NAMED[loss]
    place = f"the loss {loss!r}" + f" of {output!r}" * (output is not None)
    if kind == "probabilities" and reading_of(model, output) is Reading.PROBABILITY:
        raise UsageError(
            f"{place} takes logits, but layer {last_layer(model, output).name!r} ends in a "
            "sigmoid; leave that out, or use a loss function of your own"
        )
    return function, labels_for(place, model, kind, output)
