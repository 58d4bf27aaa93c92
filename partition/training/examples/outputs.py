"""Labels and losses for each of a model's outputs. None stands for the name of a lone output.

The labels of a lone output are the data's "y". Those of one of several have its name.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from partition.data import Examples, Labels
from partition.data.labels import COUNTED
from partition.data.lists import Numbers
from partition.data.sources import Source
from partition.dsl.listed import flattened
from partition.errors import UsageError
from partition.ir.connectivity import On
from partition.ir.dataflow import Dataflow
from partition.runtime import Network
from partition.runtime.execution.packed import by_example
from partition.training.scoring.losses import Loss, Named, OutputName

_COUNTED_AT_ONCE = 1024  # examples


def seen_from(output: OutputName, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch, with that output's labels where those of a lone output are."""
    if output is None:
        return dict(batch)
    names = {"y": output, COUNTED: f"{output} counted"}
    return {**batch, **{k: batch[name] for k, name in names.items() if name in batch}}


class Labelled(Examples):
    """Examples with `labels` for some of the model's outputs."""

    def __init__(
        self,
        source: Source,
        flow: Dataflow,
        place: str,
        labels: Mapping[OutputName, Labels],
        like: Examples | None = None,
    ) -> None:
        self._named = {k: x for k, x in labels.items() if k is not None}
        super().__init__(source, flow, place, labels.get(None), like)

    def _labelled(self) -> dict[str, On | None]:
        return super()._labelled() | {name: x.on for name, x in self._named.items()}

    def _checked(self, given: Mapping[str, Any], numbers: Numbers) -> dict[str, np.ndarray]:
        batch = super()._checked(given, numbers)
        for output, labels in self._named.items():
            if output not in batch:
                raise UsageError(
                    f"{self._place} has the arrays {[*batch]}; add the labels of the output "
                    f"{output!r} under that name, or give a loss function of your own"
                )
            y = labels.shaped(batch[output], f"{self._place}, for the output {output!r}")
            good, fix = labels.good(y)
            self._require(good, output, y, numbers(output), fix)
            own = labels.for_batch(batch[output])
            batch |= {output if k == "y" else f"{output} counted": x for k, x in own.items()}
        return batch

    def counts(self, output: OutputName) -> np.ndarray:
        """Of that output's labels that count, by class."""
        if output is None:
            return self.label_counts()
        batches = (seen_from(output, flattened(x)) for x in self.in_order(_COUNTED_AT_ONCE))
        if not (total := np.sum([*map(self._named[output].counts, batches)], 0)).any():
            raise UsageError(
                f"{self._place} has no label for {output!r} but the one that is ignored; give some "
                "others, or change ignore_label"
            )
        return total


def _as_it_is(result: Any, batch: dict[str, Array]) -> Array:
    return result(batch)


GIVEN = Named(_as_it_is)  # for an output whose losses the user's function has given


@dataclass(frozen=True)
class Summed:
    """The sum of the `losses` of several outputs. With the user's `own` function, those take its
    results by output, in place of the network's."""

    losses: Mapping[Any, Loss]
    own: Loss | None = None

    def __call__(self, net: Network, batch: dict[str, Array]) -> Array:
        results: Any = net(batch) if self.own is None else self.own(net, batch)
        given = results if isinstance(results, Mapping) else {}
        if lacking := sorted(self.losses.keys() - given.keys()):
            raise UsageError(
                f"the loss gave no result for the output {lacking[0]!r}; with class_weight or "
                "ignore_label it must give a dict by output, with one value for each label"
            )
        if not given:
            return results

        def of(output: str) -> Array:
            result: Any = lambda _: given[output]  # noqa: E731 (it stands for the network)
            return by_example(
                batch, self.losses.get(output, GIVEN)(result, seen_from(output, batch))
            )

        first, *others = map(of, self.losses if self.own is None else given)
        return sum(others, first)
