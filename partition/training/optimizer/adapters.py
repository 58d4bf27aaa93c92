"""Makes an optimiser give on a network's leaves what it would on `get_weights()`.

Most run on the leaves as they are. One that looks at their number of axes is shown the public
number, which costs nothing. Any other is shown the public weights, gathered on every device.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from optax import GradientTransformation

from partition.planning.plans import Plan
from partition.runtime.weights.layouts import Divided, WeightLayout, by_layer, layouts
from partition.training.optimizer.calling import refusal, taking_loss
from partition.training.optimizer.dependence import Dependence, dependence, trace
from partition.training.optimizer.idle import ignores_padding
from partition.training.optimizer.settings import Hyperparameters, settings_of
from partition.training.optimizer.states import Public, mirrored, name_of, weight_of

Layouts = dict[str, dict[str, WeightLayout]]


class Adapters:
    """`optimizer` is the one to run. If it is `elementwise`, it treats each value by itself."""

    def __init__(
        self,
        given: GradientTransformation,
        plan: Plan,
        frozen: Collection[str],
        place: str = "optimizer",
    ) -> None:
        self._place, self.layouts = place, trained_layouts(plan, frozen)
        self._public = _abstract(lambda layout: layout.shape, self.layouts)
        self._leaves = _abstract(lambda layout: layout.whole_shape, self.layouts)
        # Labels and masks may name only the trained layers, or all, or all of `get_weights()`.
        self._given = self._fitted(
            taking_loss(given), trained_layouts(plan), by_layer(plan, layouts)
        )
        self.optimizer, found = self._given, self._dependence(self._leaves)
        if found is Dependence.LAYOUT:
            shown = _abstract(lambda x: _ranked_shape(x, x.whole_shape), self.layouts)
            self.optimizer, found = _ranked(self._given, self.layouts), self._dependence(shown)
        if found is Dependence.LAYOUT:
            self.optimizer = _on_public(self._given, self.layouts)
        self.elementwise = found is Dependence.NONE

    def settings(self) -> Hyperparameters:
        return settings_of(self._given, self._public)

    def keeps(self, kind: type) -> bool:
        """Whether a part of its state is of that kind."""
        state = jax.eval_shape(self._given.init, self._public)
        parts = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, kind))
        return any(isinstance(part, kind) for part in parts)

    def stored_names(self) -> set[str]:
        """Those of the state that it would have for the weights as the devices store them."""
        try:
            state = jax.eval_shape(self._given.init, self._leaves)
        except Exception:  # it works on the public shapes alone
            return set()
        return {name_of(path) for path, _ in jax.tree.leaves_with_path(state)}

    def _fitted(self, given: GradientTransformation, *named: Layouts) -> GradientTransformation:
        errors = []
        for optimizer in (given, *(_completed(given, each) for each in named)):
            try:
                trace(optimizer, self._public)
                return optimizer
            except Exception as error:  # the user's own code may raise any
                errors.append(error)
        raise refusal(self._place, errors[-1]) from errors[-1]

    def _dependence(self, shown: Any) -> Dependence:
        found, public = dependence(self._given, self._public, shown), self._public
        sizes = {x.size for x in jax.tree.leaves(public)} - {1}
        state = jax.tree.leaves_with_path(jax.eval_shape(self._given.init, public))
        # A state that is not kept under its weight's name could not be saved in the public order.
        if any(x.size in sizes and not mirrored(public, path, [x]) for path, x in state):
            return Dependence.LAYOUT
        padded = _size(shown) > _size(public)
        if found is Dependence.NORMS and padded and not ignores_padding(self._given, shown):
            return Dependence.LAYOUT
        return found


def trained_layouts(plan: Plan, frozen: Collection[str] = ()) -> Layouts:
    """Of the weights that an optimiser sees, which running statistics are not."""
    return {
        layer: {k: x for k, x in own.items() if k not in plan.dataflow.running.get(layer, ())}
        for layer, own in by_layer(plan, layouts).items()
        if layer not in frozen
    }


def _abstract(shape: Callable[[WeightLayout], tuple[int, ...]], tree: Layouts) -> Any:
    return jax.tree.map(lambda layout: jax.ShapeDtypeStruct(shape(layout), jnp.float32), tree)


def _size(weights: Any) -> int:
    return sum(x.size for x in jax.tree.leaves(weights))


def _completed(optimizer: GradientTransformation, named: Layouts) -> GradientTransformation:
    """It is shown a single zero for each weight that does not train."""
    shapes = {k: {n: (1,) * len(x.shape) for n, x in own.items()} for k, own in named.items()}

    def complete(tree: Any) -> Any:
        return {
            layer: {k: jnp.zeros(shape) for k, shape in own.items()} | tree.get(layer, {})
            for layer, own in shapes.items()
        }

    def update(gradient: Any, state: Any, weights: Any, **extra: Any) -> Any:
        updates, state = optimizer.update(complete(gradient), state, complete(weights), **extra)
        return {layer: {k: updates[layer][k] for k in own} for layer, own in weights.items()}, state

    return GradientTransformation(lambda weights: optimizer.init(complete(weights)), update)


def _ranked_shape(layout: WeightLayout, shape: tuple[int, ...]) -> tuple[int, ...]:
    rank = len(layout.shape)
    if not isinstance(layout, Divided):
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

    def update(gradient: Any, state: Any, weights: Any, **extra: Any) -> Any:
        given = reshaped((gradient, state, weights), weights, shown(weights))
        return reshaped(optimizer.update(*given, **extra), shown(weights), weights)

    return GradientTransformation(init, update)


def _on_public(optimizer: GradientTransformation, tree: Layouts) -> GradientTransformation:
    def public(leaves: Any) -> Any:
        return jax.tree.map(lambda layout, leaf: layout.to_public(leaf), tree, leaves)

    def update(gradient: Any, state: Public, weights: Any, **extra: Any) -> Any:
        updates, inner = optimizer.update(public(gradient), state.public, public(weights), **extra)
        return jax.tree.map(lambda layout, x: layout.to_leaf(x), tree, updates), Public(inner)

    return GradientTransformation(lambda weights: Public(optimizer.init(public(weights))), update)
