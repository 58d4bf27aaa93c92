"""Opens a run's training, validation and test examples, each with the loss or metrics for it."""

import logging
import math
import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from partition.data import Examples, Labels, held_out, open_data
from partition.data.labels import Kind
from partition.data.sources import Source
from partition.dsl import Model
from partition.errors import UsageError
from partition.training.losses import Loss, labels_for
from partition.training.metrics import has_classes
from partition.training.weighting import class_weights, weighted


class Wishes(NamedTuple):
    """The arguments of `train` that bear on its data."""

    validation_data: Any
    test_data: Any
    metrics: tuple[str, ...]
    class_weight: Any
    ignore_label: Any
    needs_validation: bool


class Validation(NamedTuple):
    examples: Examples
    loss: Loss
    metrics: tuple[str, ...]
    asked_for: bool  # or else it only lay beside the training data, and must not stop a run


class Test(NamedTuple):
    examples: Examples
    metrics: tuple[str, ...]


class Datasets(NamedTuple):
    examples: Examples
    loss: Loss
    validation: Validation | None
    test: Test | None


def open_datasets(
    model: Model, data: Any, loss: Loss, labels: Labels | None, wishes: Wishes
) -> Datasets:
    """`labels` are those that the loss names."""
    sources, flow = open_data(data, "data"), model.dataflow
    if "train" not in sources:
        name = "the data" if isinstance(data, Mapping) else data
        raise UsageError(f"{name} has only test examples; add x_train and y_train")
    labels = _labels(model, sources["train"], labels, wishes)
    examples = Examples(sources["train"], flow, "the training data", labels)
    weights = None
    if wishes.class_weight is not None or wishes.ignore_label is not None:
        weights = class_weights(wishes.class_weight, counts := examples.label_counts())
        if len(counts) > 1 == np.count_nonzero(counts):
            logging.getLogger("partition").warning(
                "All training labels that count are of one class; check them, and ignore_label."
            )
    asked_for = wishes.validation_data is not None or wishes.needs_validation

    def loss_of(own: Examples) -> Loss:
        if labels is None or weights is None:
            return loss
        own_counts = counts if own is examples else own.label_counts()
        return weighted(loss, labels, weights, own_counts, len(own))

    def validation_of(source: Source) -> Validation:
        own = Examples(source, flow, "the validation data", labels)
        return Validation(own, loss_of(own), wishes.metrics, asked_for)

    training_loss, validation, first_id = loss_of(examples), None, examples.first_id
    if wishes.validation_data is not None:
        half, source = held_out(wishes.validation_data, "validation_data", first_id, "val")
        if half == "train" and open_data(wishes.validation_data, "", first_id, ["test"]):
            raise UsageError(
                "validation_data has training and test examples, but none for validation; add "
                "x_val and y_val to it, or give the arrays that you mean"
            )
        validation = validation_of(source)
    else:
        try:
            found = open_data(data, "data", first_id, ["val"])
            validation = validation_of(found["val"]) if found else None
            if validation:
                _check_arrays(examples, validation.examples)
        except UsageError as error:
            validation = do_without(error, asked_for)
    if wishes.needs_validation and not validation:
        raise UsageError(
            "patience needs examples to validate on; give validation_data (--validation-data), or "
            "add x_val and y_val to the data"
        )
    held = sources.get("test")
    if wishes.test_data is not None:
        _, held = held_out(wishes.test_data, "test_data", first_id, "test")
    if wishes.metrics and held is None and not validation:
        raise UsageError(
            f"metrics is {[*wishes.metrics]}, but there is nothing to measure on; give "
            "validation_data or test_data, or add x_val or x_test and their labels to the data"
        )
    test = None if held is None else _test(model, held, labels, wishes.metrics)
    return Datasets(examples, training_loss, validation, test)


def do_without(error: Exception, asked_for: bool) -> Validation | None:
    """What follows from a fault in the validation data."""
    if asked_for:
        raise error
    logging.getLogger("partition").warning("The validation data is not used: %s.", error)
    return None


def _check_arrays(training: Examples, validation: Examples) -> None:
    """A loss of the user's own may read any of the training data's arrays."""
    wanted, given = (own[np.arange(1)].keys() for own in (training, validation))
    if lacking := sorted(wanted - given):
        raise UsageError(f"the data has {lacking[0]}_train; add {lacking[0]}_val too")


def _labels(model: Model, source: Source, named: Labels | None, wishes: Wishes) -> Labels | None:
    """For a loss that does not name its labels, the options tell what they are."""
    ignored = wishes.ignore_label
    if ignored is not None and (not isinstance(ignored, numbers.Real) or isinstance(ignored, bool)):
        raise UsageError(f"ignore_label is {ignored!r}; give one number, such as -1 or NaN")
    for_classes = [f"the metric {name!r}" for name in wishes.metrics if name != "r2"]
    for_classes += ["class_weight"] * (wishes.class_weight is not None)
    labels = named
    if labels is None:
        if not (for_classes or wishes.metrics or ignored is not None):
            return None
        option = [*for_classes, "the metric 'r2'" if wishes.metrics else "ignore_label"][0]
        labels = labels_for(option, model, "values")
        y = Examples(source, model.dataflow, "the training data", None)[np.arange(1)].get("y")
        numbered = y is not None and y.size != math.prod(labels.shape)
        kind: Kind = "probabilities" if for_classes or numbered else "values"
        labels = replace(labels, kind=kind, as_given=True)
    if labels.kind == "values" and for_classes:
        raise UsageError(
            f"{for_classes[0]} needs classes, but the loss takes values; use the loss "
            "'cross_entropy' or 'binary_cross_entropy', or leave that out"
        )
    if labels.kind != "values" and "r2" in wishes.metrics:
        raise UsageError(
            "the metric 'r2' needs values, but the labels are classes; use 'accuracy' or 'auc', "
            "or the loss 'squared_error'"
        )
    return replace(labels, ignored=None if ignored is None else float(ignored))


def _test(
    model: Model, source: Source, labels: Labels | None, metrics: tuple[str, ...]
) -> Test | None:
    """A classifier's accuracy is always measured."""
    examples = Examples(source, model.dataflow, "the test data", labels)
    if labels.kind != "values" if labels else has_classes(model, examples[np.arange(1)]):
        metrics = tuple(dict.fromkeys(["accuracy", *metrics]))
    if metrics:
        return Test(examples, metrics)
    logging.getLogger("partition").warning(
        "The test data is not used: its 'y' is not class numbers, so it gives no accuracy. For "
        "values, give metrics=['r2'] (--metrics r2).%s",
        " For logits and labels of 0 and 1, give metrics=['accuracy'] or ['auc']." * (not labels),
    )
    return None
