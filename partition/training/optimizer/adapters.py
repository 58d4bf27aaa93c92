"""Makes an optimiser give on a network's leaves what it would on `get_weights()`.

Most run on the leaves as they are. One that looks at their number of axes is shown the public
number, which costs nothing. Any other is shown the public weights, gathered on every device.
"""

import logging
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from optax import GradientTransformation

from partition.planning.plans import Plan
from partition.runtime.weights import Rows, WeightLayout, by_layer, layouts
from partition.training.optimizer.dependence import Dependence, dependence, trace
from partition.training.optimizer.states import Public, weight_of

Layouts = dict[str, dict[str, WeightLayout]]


class Adapted(NamedTuple):
    optimizer: GradientTransformation
    gathers: bool = False
    fault: str | None = None  # why its results depend on the plan, if they do


class Adapters:
    """`sharded` says that each part's weights are updated by themselves, as under Downpour."""

    def __init__(
        self, optimizer: GradientTransformation, plan: Plan, frozen: Collection[str], sharded: bool
    ) -> None:
        flow = plan.dataflow
        every = by_layer(plan, layouts)
        learned = {
            layer: {k: v for k, v in own.items() if k not in flow.running.get(layer, ())}
            for layer, own in every.items()
        }
        self._layouts = {layer: own for layer, own in learned.items() if layer not in frozen}
        self._public = _abstract(lambda layout: layout.shape, self._layouts)
        self._apart = sharded and plan.devices > 1
        self._leaves = _abstract(self._held, self._layouts)
        self._as_given = self.best = Adapted(optimizer)
        # Labels and masks may name only the trained layers, or all, or all of `get_weights()`.
        for named in (self._layouts, learned, every):
            completed = optimizer if named == self._layouts else _completed(optimizer, named)
            if _works(completed, self._public):
                self._as_given = self._judged(completed, completed)
                self.best = self._best(completed)
                break

    def choose(self, saved: Collection[str]) -> GradientTransformation:
        """For a run that goes on from a state with the names in `saved`, if there are any."""
        chosen = self.best
        if saved and chosen is not self._as_given and not self._has_state(chosen, saved):
            why = "the run's checkpoint holds its state for the weights as the devices store them"
            if self._has_state(self._as_given, saved):
                chosen = self._as_given._replace(fault=why)
        if chosen.fault and not any(name.startswith(".public") for name in saved):  # it is refused
            logging.getLogger("partition").warning(
                "The optimiser's steps depend on the plan, and differ from those that it would "
                "take on get_weights(), because %s. A new run with pt.Sync has no such fault.",
                chosen.fault,
            )
        return chosen.optimizer

    def _held(self, layout: WeightLayout) -> tuple[int, ...]:
        return layout.leaf_shape if self._apart and isinstance(layout, Rows) else layout.whole_shape

    def _best(self, optimizer: GradientTransformation) -> Adapted:
        if not self._as_given.gathers:
            return self._as_given
        ranked = self._judged(optimizer, _ranked(optimizer, self._layouts))
        if not ranked.gathers:
            return ranked
        if self._apart:
            why = "it uses the weights' shapes, and each of Downpour's shards has only a part"
            self._as_given = Adapted(optimizer, fault=why)
            return self._as_given
        return Adapted(_on_public(optimizer, self._layouts), gathers=True)

    def _judged(self, optimizer: GradientTransformation, adapted: Any) -> Adapted:
        """With `gathers` if the `adapted` optimiser will not do."""
        shown = self._leaves
        if adapted is not optimizer:
            shown = _abstract(lambda x: _ranked_shape(x, self._held(x)), self._layouts)
        found = dependence(optimizer, self._public, shown)
        why = "it takes norms, and each of Downpour's shards takes them of its own part alone"
        fault = why if self._apart and found is Dependence.NORMS else None
        return Adapted(adapted, found is Dependence.LAYOUT, fault)

    def _has_state(self, adapted: Adapted, names: Collection[str]) -> bool:
        if not _works(adapted.optimizer, self._leaves):
            return False
        state = jax.eval_shape(adapted.optimizer.init, self._leaves)
        paths = [path for path, _ in jax.tree.leaves_with_path(state)]
        return {*map(jax.tree_util.keystr, paths)} == {*names}


def _abstract(shape: Callable[[WeightLayout], tuple[int, ...]], tree: Layouts) -> Any:
    return jax.tree.map(lambda layout: jax.ShapeDtypeStruct(shape(layout), jnp.float32), tree)


def _works(optimizer: GradientTransformation, weights: Any) -> bool:
    try:
        trace(optimizer, weights)
    except Exception:  # if nothing works, training meets the error again and reports it
        return False
    return True


def _completed(optimizer: GradientTransformation, named: Layouts) -> GradientTransformation:
    """It is shown a single zero for each weight that does not train."""
    shapes = {k: {n: (1,) * len(x.shape) for n, x in own.items()} for k, own in named.items()}

    def complete(tree: Any) -> Any:
        return {
            layer: {k: jnp.zeros(shape) for k, shape in own.items()} | tree.get(layer, {})
            for layer, own in shapes.items()
        }

    def update(gradient: Any, state: Any, weights: Any) -> Any:
        updates, state = optimizer.update(complete(gradient), state, complete(weights))
        return {layer: {k: updates[layer][k] for k in own} for layer, own in weights.items()}, state

    return GradientTransformation(lambda weights: optimizer.init(complete(weights)), update)


def _ranked_shape(layout: WeightLayout, shape: tuple[int, ...]) -> tuple[int, ...]:
    rank = len(layout.shape)
    if not isinstance(layout, Rows):
        return shape
    return (math.prod(shape),) if rank == 1 else (*shape, *[1] * (rank - len(shape)))


def _ranked(optimizer: GradientTransformation, tree: Layouts) -> GradientTransformation:
    """Outside of it, the state that mirrors a weight has the shape of that weight's leaf."""

    def reshaped(values: Any, old: Any, new: Any) -> Any:
        def reshape(path: Any, x: jax.Array) -> jax.Array:
            was, wanted = weight_of(old, path), weight_of(new, path)
            return x.reshape(wanted.shape) if was is not None and x.shape == was.shape else x

        return jax.tree.map_with_path(reshape, values)

    def shown(weights: Any) -> Any:
        return jax.tree.map(lambda x, w: w.reshape(_ranked_shape(x, w.shape)), tree, weights)

    def init(weights: Any) -> Any:
        return reshaped(optimizer.init(shown(weights)), shown(weights), weights)

    def update(gradient: Any, state: Any, weights: Any) -> Any:
        given = reshaped((gradient, state, weights), weights, shown(weights))
        return reshaped(optimizer.update(*given), shown(weights), weights)

    return GradientTransformation(init, update)


def _on_public(optimizer: GradientTransformation, tree: Layouts) -> GradientTransformation:
    def public(leaves: Any) -> Any:
        return jax.tree.map(lambda layout, leaf: layout.to_public(leaf), tree, leaves)

    def update(gradient: Any, state: Public, weights: Any) -> Any:
        updates, inner = optimizer.update(public(gradient), state.public, public(weights))
        return jax.tree.map(lambda layout, x: layout.to_leaf(x), tree, updates), Public(inner)

    return GradientTransformation(lambda weights: Public(optimizer.init(public(weights))), update)
