"""Sums over all rows of a value, and over all examples. Padding counts in none."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from partition.ir.connectivity import SameSite
from partition.ir.layouts import Value
from partition.ir.lowering import Lowering
from partition.ir.moves import Sum
from partition.ir.nodes import Node, Param
from partition.ir.operations import Inner
from partition.ir.parts import Parts, cut_line, lone
from partition.ir.placement import Choice, Placement, Split, Work
from partition.ir.primitive import Primitive
from partition.primitives.deferred import Array, Context, OnnxContext, jnp, kernels, lax


class Running(NamedTuple):
    """A statistic's running average, which takes its place in inference."""

    name: str
    start: float
    momentum: float


class Total(Primitive):
    """The "sum", "mean" or "max" over an example's sites: a vector, which every device gets. It has
    a value for each feature, or for each of that many equal `groups` of them.

    With `running`, it is a mean over the examples of all replicas too. With `per_site` it is over
    those alone, and has the shape of x. Equal maxima share the gradient.
    """

    def __init__(
        self,
        x: Node,
        how: str = "mean",
        *,
        groups: int | None = None,
        running: Running | None = None,
        per_site: bool = False,
    ) -> None:
        super().__init__(x.shape if per_site else (groups or x.features,), [x], [SameSite()])
        self.how, self.average, self.per_site = how, running, per_site
        self.packs = not per_site
        self.keeps = "inputs" if how == "max" else "nothing"
        if running:
            shape, per = x.shape[len(x.grid) :], "site" if per_site else "layer"
            self.params = {running.name: Param(shape, per, running.start, running=True)}
            self.batched = False

    def reads_own_site(self, position: int) -> bool:
        return self.per_site

    def splits(self, whole: bool, tied: bool) -> tuple[Split, ...]:
        return (Split.OUTPUTS,) if self.per_site else (Split.INPUTS, Split.BATCH)

    def following(self, choice: Choice) -> Choice:
        if self.per_site:
            return super().following(choice)
        devices = len(choice.parts.counts)
        split = Split.BATCH if choice.split is Split.BATCH else Split.INPUTS
        return Choice(
            split,
            Parts(cut_line(self.sites, devices), devices),
            choice.parts.rows(self.source.index),
        )

    def divide(self, choice: Choice, homes: Parts, above: Parts | None) -> Work:
        sites, devices = self.source.sites, len(homes.counts)
        if self.per_site:
            return super().divide(choice, homes, above)
        if choice.split is Split.BATCH:
            return Work(lone(sites), [SameSite()], everywhere=not self.batched)
        rows = choice.work or above or Parts(cut_line(sites, devices), devices)
        return Work(rows, [SameSite()], everywhere=True)

    def inner(self, place: Placement, result: Value, lowering: Lowering) -> Inner:
        if place.result_parts:
            return Inner()
        first = lowering.move(Sum, result, result, "inner", self.how == "max")
        both = replace(result, rows=2 * result.rows)  # see `_largest`
        return Inner((first, lowering.move(Sum, both, both, "inner"))[: 1 + (self.how == "max")])

    @property
    def multiply_adds(self) -> float:
        return self.source.sites * self.source.features

    def _count(self, c: Context) -> Any:
        """Of each example's values, in each result."""
        if self.source.on:
            return c.tables["counts"][None, None] * float(self.source.features // self.sites)
        return float(math.prod(self.source.shape) // math.prod(self.shape))

    def run(self, c: Context, *operands: Array) -> Array:
        (x,), average, count = operands, self.average, self._count(c)
        if average and not c.measuring:
            y = c.weights[average.name].reshape(-1, self.features, 1)
        elif average:
            count = c.batch.sum(count).sum() if self.source.on else c.batch.total * count
            y = c.move(c.batch.sum(c.clear_padding(x) if self.per_site else self._own(c, x)))
            y = y / jnp.maximum(count, 1)
            # A single value, as in an epoch's last batch, says nothing of the variance.
            before, rate = c.weights[average.name], (1 - average.momentum) * (count > 1)
            now = lax.stop_gradient(y).reshape(before.shape)
            c.running[average.name] = before + rate * (now - before)
            y = c.batch.for_each_replica(y)  # so that its gradient is summed once
        elif self.how == "max":
            y = self._largest(c, x)
        else:
            y = c.move(self._own(c, x)) / (jnp.maximum(count, 1) if self.how == "mean" else 1)
        return y if c.place.result_parts else y[:, 0].T

    def _own(self, c: Context, x: Array, largest: bool = False) -> Array:
        """[result, 1, example]: of this device's rows."""
        fill = -np.inf if largest else 0
        if self.source.on:
            examples = c.tables["examples"]
            x = (kernels.largest if largest else kernels.aggregate)(c.backend, examples, x)
            x = jnp.where(jnp.diff(examples.starts)[:, None, None] > 0, x, fill).T
        elif c.place.work.padded:
            x = jnp.where(c.tables["work"][:, None, None] >= 0, x, fill)
        x = x.reshape(len(x), self.sites, x.shape[1] // self.sites, x.shape[2])
        return x.max(0).max(1, keepdims=True) if largest else x.sum(0).sum(1, keepdims=True)

    def _largest(self, c: Context, x: Array) -> Array:
        copy = kernels.for_comparing(c.backend, x)
        top = c.move(self._own(c, copy, largest=True))
        each = c.for_rows(top.repeat(x.shape[1] // self.sites, 0).swapaxes(0, 1))
        # The winners' distance from the top is 0 and carries the gradient. It also carries a NaN,
        # which a maximum over devices may drop.
        wins = (copy == each) | jnp.isnan(copy)
        gaps = jnp.where(wins & ~jnp.isinf(copy), x - each, 0)
        both = c.move(jnp.stack([self._own(c, y.astype(x.dtype)) for y in (gaps, wins)]))
        winners = lax.stop_gradient(both[1])  # of which an example without rows has none
        return jnp.where(winners > 0, top, 0) + both[0] / jnp.maximum(winners, 1)

    def export(self, c: OnnxContext, *operands: str) -> str:
        if self.average:
            return c.b.constant(c.weight(self.average.name))
        x = c.b.reshape(
            operands[0], self.source.sites, self.sites, self.source.features // self.sites
        )
        return c.b.reshape(
            c.b(f"Reduce{self.how.capitalize()}", x, [1, 3], keepdims=0), self.sites, 1
        )
