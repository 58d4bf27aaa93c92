"""Opens a run's training, validation and test examples, each with the loss or metrics for it."""

import logging
import math
import numbers
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from partition.data import Examples, Labels, held_out, open_data
from partition.data.labels import Kind
from partition.data.libsvm import Numbering
from partition.data.sources import Source
from partition.dsl import Model
from partition.dsl.listed import flattened
from partition.errors import UsageError, check_name
from partition.training.examples.outputs import GIVEN, Labelled, Summed
from partition.training.scoring.losses import (
    Loss,
    Named,
    OutputName,
    choose_loss,
    labels_for,
    outputs_of,
)
from partition.training.scoring.metrics import Asked, checked_metrics, has_classes
from partition.training.scoring.weighting import class_weights, weighted


class DataOptions(NamedTuple):
    """The arguments of `train` that bear on its data."""

    loss: Any
    validation_data: Any
    test_data: Any
    metrics: Any
    class_weight: Any
    ignore_label: Any
    needs_validation: bool


class Validation(NamedTuple):
    examples: Examples
    loss: Loss
    metrics: list[Asked]


class Test(NamedTuple):
    examples: Examples
    metrics: list[Asked]


class Datasets(NamedTuple):
    examples: Examples
    loss: Loss
    validation: Validation | None
    test: Test | None


class _Head(NamedTuple):
    """The loss, labels, metrics and class weights of one output."""

    loss: Loss | None
    labels: Labels | None
    metrics: Asked
    class_weight: Any


def open_datasets(
    model: Model, data: Any, options: DataOptions, given: Collection[str]
) -> Datasets:
    """`given` names the layers that start from given weights."""
    flow = model.dataflow
    trained = any(x.name in given and not flow.learned.issuperset(x.inputs) for x in flow.layers)
    sources = open_data(data, "data", model.numbering if trained else None, trains=not trained)
    if "train" not in sources:
        name = "the data" if isinstance(data, Mapping) else data
        raise UsageError(f"{name} has only test examples; add x_train and y_train")
    heads = _heads(model, sources["train"], options)
    labels = {output: head.labels for output, head in heads.items() if head.labels}
    examples = Labelled(sources["train"], flow, "the training data", labels)
    counts, weights = {}, {}
    for output in labels:
        if heads[output].class_weight is not None or options.ignore_label is not None:
            counts[output] = own = examples.counts(output)
            weights[output] = class_weights(heads[output].class_weight, own)
            if len(own) > 1 == np.count_nonzero(own):
                logging.getLogger("partition").warning(
                    "All training labels that count are of one class; check them, and ignore_label."
                )

    def loss_of(own: Labelled) -> Loss:
        losses = {output: head.loss for output, head in heads.items() if head.loss}
        for output, by_class in weights.items():
            found = counts[output] if own is examples else own.counts(output)
            plain = losses.get(output, GIVEN)
            losses[output] = weighted(
                plain, labels[output], by_class, found, own.rows(labels[output].on)
            )
        if None in losses:
            return losses[None]
        return Summed(losses, options.loss if callable(options.loss) else None)

    metrics, numbering = [head.metrics for head in heads.values()], examples.numbering
    training_loss, validation = loss_of(examples), None
    if (source := _validation_source(data, options, numbering)) is not None:
        held = Labelled(source, flow, "the validation data", labels, examples)
        validation = Validation(held, loss_of(held), metrics)
    elif options.needs_validation:
        raise UsageError(
            "patience needs examples to validate on; give validation_data (--validation-data), or "
            "add x_val and y_val to the data"
        )
    tested = sources.get("test")
    if options.test_data is not None:
        _, tested = held_out(options.test_data, "test_data", numbering, "test")
    if any(asked.names for asked in metrics) and tested is None and not validation:
        raise UsageError(
            f"metrics is {options.metrics!r}, but there is nothing to measure on; give "
            "validation_data or test_data, or add x_val or x_test and their labels to the data"
        )
    test = None if tested is None else _test(model, tested, labels, metrics)
    return Datasets(examples, training_loss, validation, test)


def _validation_source(
    data: Any, options: DataOptions, numbering: Numbering | None
) -> Source | None:
    if options.validation_data is None:
        return open_data(data, "data", numbering, ["val"]).get("val")
    half, source = held_out(options.validation_data, "validation_data", numbering, "val")
    if half == "train" and open_data(options.validation_data, "", numbering, ["test"]):
        raise UsageError(
            "validation_data has training and test examples, but none for validation; add "
            "x_val and y_val to it, or give the arrays that you mean"
        )
    return source


def _heads(model: Model, source: Source, options: DataOptions) -> dict[OutputName, _Head]:
    ignored, outputs = options.ignore_label, outputs_of(model)
    if ignored is not None and (not isinstance(ignored, numbers.Real) or isinstance(ignored, bool)):
        raise UsageError(f"ignore_label is {ignored!r}; give one number, such as -1 or NaN")
    own, example = callable(options.loss), dict[str, np.ndarray]()
    if own and (options.metrics or options.class_weight is not None or ignored is not None):
        example = flattened(
            Examples(source, model.dataflow, "the training data", None)[np.arange(1)]
        )
    losses = {} if own and None not in outputs else _by_output("loss", options.loss, outputs)
    # What is not given by output is for all that have labels.
    usual = [*losses] or [output for output in outputs if output in example] or outputs
    metrics = _by_output("metrics", options.metrics, outputs, usual)
    weights = _by_output("class_weight", options.class_weight, outputs, usual)
    heads = {}
    for output in dict.fromkeys([*usual, *metrics, *weights]):
        loss, named = (
            choose_loss(losses[output], model, output) if output in losses else (None,) * 2
        )
        if not (loss or own) and weights.get(output) is not None:
            raise UsageError(f"class_weight names {output!r}, but loss does not; add it there")
        asked = Asked(output, checked_metrics(metrics.get(output)), isinstance(loss, Named))
        y = example.get(output or "y")
        labels = _labels(model, asked, weights.get(output), ignored, named, y)
        heads[output] = _Head(loss, labels, asked, weights.get(output))
    return heads


def _by_output(
    option: str, given: Any, outputs: Collection[OutputName], usual: Collection[OutputName] = ()
) -> dict[OutputName, Any]:
    """A dict whose keys are class numbers is one value."""
    if not (isinstance(given, Mapping) and any(isinstance(key, str) for key in given)):
        return dict.fromkeys(usual or outputs, given)
    if None in outputs:
        raise UsageError(
            f"{option} is {given!r}, but the model's one output has no name; give what is for that "
            "output alone"
        )
    for name in given:
        check_name(f"{option}: the model's outputs", name, map(str, outputs))
    return {**given}


def _labels(
    model: Model,
    asked: Asked,
    class_weight: Any,
    ignored: Any,
    named: Labels | None,
    y: np.ndarray | None,
) -> Labels | None:
    """Unless the loss has `named` them, the options and one example's `y` tell what they are."""
    of = f" of {asked.output!r}" * (asked.output is not None)
    for_classes = [f"the metric {name!r}{of}" for name in asked.names if name != "r2"]
    for_classes += [f"class_weight{of}"] * (class_weight is not None)
    labels = named
    if labels is None:
        if not (for_classes or asked.names or ignored is not None):
            return None
        labels = labels_for("", model, "values", asked.output)
        numbered = y is not None and math.prod(y.shape[1:]) != math.prod(labels.shape)
        kind: Kind = "probabilities" if for_classes or numbered else "values"
        labels = replace(labels, kind=kind, as_given=True)
    if labels.kind == "values" and for_classes:
        raise UsageError(
            f"{for_classes[0]} needs classes, but the loss takes values; use the loss "
            "'cross_entropy' or 'binary_cross_entropy', or leave that out"
        )
    if labels.kind != "values" and "r2" in asked.names:
        raise UsageError(
            f"the metric 'r2'{of} needs values, but the labels are classes; use 'accuracy' or "
            "'auc', or the loss 'squared_error'"
        )
    return replace(labels, ignored=None if ignored is None else float(ignored))


def _test(
    model: Model, source: Source, labels: dict[OutputName, Labels], metrics: list[Asked]
) -> Test | None:
    """A classifier's accuracy is always measured."""
    examples = Labelled(source, model.dataflow, "the test data", labels)

    def completed(asked: Asked) -> Asked:
        own = labels.get(asked.output)
        classes = (
            own.kind != "values" if own else has_classes(model, flattened(examples[np.arange(1)]))
        )
        return asked._replace(names=(*dict.fromkeys(("accuracy",) * classes + asked.names),))

    metrics = [*map(completed, metrics)]
    if any(asked.names for asked in metrics):
        return Test(examples, metrics)
    logging.getLogger("partition").warning(
        "The test data is not used: its 'y' is not class numbers, so it gives no accuracy. For "
        "values, give metrics=['r2'] (--metrics r2).%s",
        " For logits and labels of 0 and 1, give metrics=['accuracy'] or ['auc']." * (not labels),
    )
    return None
