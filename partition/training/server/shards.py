"""A shard keeps one part's weights in host memory. It knows no other shard, nor its callers."""

import operator
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import make_single_device_sharding

from partition.dsl.inputs import Weights
from partition.training.objective import Bounds, apply_gradient


class Holding(NamedTuple):
    """A shard's share of the network. What a caller is given never changes."""

    weights: Weights
    running: Weights
    frozen: Weights
    version: int = 0  # the number of updates so far


class Push(NamedTuple):
    """What one task, of one round, gives one shard."""

    round: int
    task: int
    gradient: Weights | None  # None if all of its batches were rejected
    version: int  # of the oldest weights that it was computed on
    before: Weights  # the running statistics, and what its batches made of them
    after: Weights
    batches: int


class Shard:
    """Takes the first push of each task of the open round, so any task may be done again."""

    def __init__(self, start: Holding) -> None:
        self._holding, self._round = start, -1
        self._staleness: dict[int, int] = {}  # of the tasks that are in

    def fetch(self, with_frozen: bool = False) -> Holding:
        return self._holding if with_frozen else self._holding._replace(frozen={})

    def replace(self, holding: Holding) -> None:
        self._holding = holding._replace(version=self._holding.version)

    def open(self, round: int) -> None:
        self._round, self._staleness = round, {}

    def push(self, push: Push) -> int:
        """Gives the staleness: how many updates came between the push's weights and it."""
        if push.round > self._round:
            raise RuntimeError(f"round {push.round} was never opened on this shard")
        if push.round < self._round:
            return 0
        if push.task not in self._staleness:
            staleness = self._holding.version - push.version
            if push.gradient is not None:
                self._take(push)
            self._staleness[push.task] = staleness
        return self._staleness[push.task]

    def exchange(self, push: Push) -> tuple[int, Holding]:
        """A push and the next fetch, where each call costs much."""
        return self.push(push), self.fetch()

    def _take(self, push: Push) -> None:
        raise NotImplementedError


class OptimizingShard(Shard):
    """Applies an optimiser to each push.

    `real` marks the rows that are not padding, and `momenta` are those of the running statistics.
    Updates are `in_place` if every fetch is copied before the next call, which saves the time that
    new memory costs. Otherwise a replica may still be computing on the arrays that it fetched.
    """

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        bounds: Bounds,
        momenta: Mapping[str, float],
        in_place: bool,
        start: Holding,
        real: Weights,
        device: jax.Device,
    ) -> None:
        super().__init__(start)
        self._put, self._momenta = partial(jax.device_put, device=device), momenta
        self._real = self._put(real)
        self._state = self._put(jax.jit(optimizer.init)(self._put(start.weights)))
        self._in_place, donated = in_place, (0, 1) if in_place else 1
        self._arrays: Any = None  # of which the holding's weights are views
        apply, here = (
            partial(apply_gradient, optimizer, bounds),
            make_single_device_sharding(device),
        )
        self._apply = jax.jit(apply, in_shardings=here, out_shardings=here, donate_argnums=donated)

    def replace(self, holding: Holding) -> None:
        super().replace(holding)
        self._arrays = None

    def state(self) -> Any:
        return self._state

    def restore(self, state: Any) -> None:
        self._state = jax.tree.map(jax.numpy.copy, self._put(state))  # its own, to be donated

    def _take(self, push: Push) -> None:
        held, weights = self._holding, self._arrays or self._holding.weights
        if self._in_place:  # JAX writes over no array that NumPy has a view of
            weights = self._arrays or jax.tree.map(jax.numpy.copy, self._put(weights))
            self._holding = held = held._replace(weights={})
        self._arrays, self._state = self._apply(weights, self._state, push.gradient, self._real)
        average = partial(self._average, push.batches)
        running = jax.tree.map_with_path(average, held.running, push.before, push.after)
        weights = jax.tree.map(np.asarray, self._arrays)
        self._holding = Holding(weights, running, held.frozen, held.version + 1)

    def _average(
        self, batches: int, path: Any, now: np.ndarray, before: np.ndarray, after: np.ndarray
    ) -> np.ndarray:
        """What the replica would have made of the newest statistics, so that no batch is lost."""
        layer, name = (entry.key for entry in path)
        average = after + self._momenta[layer] ** batches * (now - before)
        # That is exact for a loss that calls the network once. With more calls it may overshoot.
        return np.maximum(average, 0) if name == "var" else average


class VectorShard(Shard):
    """Keeps its slice of named vectors. Replicas fetch "weights"; a round sums to "gradient"."""

    def __init__(self, start: Holding, real: Weights, device: jax.Device) -> None:
        super().__init__(start)
        self._vectors: dict[str, Weights] = {}

    def open(self, round: int) -> None:
        super().open(round)
        self._vectors["gradient"] = jax.tree.map(np.zeros_like, self._holding.weights)

    def dot(self, a: str, b: str) -> float:
        pairs = zip(*(jax.tree.leaves(self._vector(name)) for name in (a, b)), strict=True)
        return float(sum(np.einsum("i,i", x.ravel(), y.ravel(), dtype=float) for x, y in pairs))

    def combine(self, target: str, terms: Mapping[str, float]) -> None:
        """The target becomes the sum of the named vectors, each times its factor."""

        def total(*arrays: np.ndarray) -> np.ndarray:
            with np.errstate(over="ignore", invalid="ignore"):  # a trial step may be far too long
                return reduce(operator.iadd, map(operator.mul, arrays, map(float, terms.values())))

        result = jax.tree.map(total, *map(self._vector, terms))
        if target == "weights":
            self._holding = self._holding._replace(weights=result)
        else:
            self._vectors[target] = result

    def drop(self, *names: str) -> None:
        for name in names:
            del self._vectors[name]

    def state(self, names: Sequence[str]) -> list[Weights]:
        return [self._vectors[name] for name in names]

    def restore(self, vectors: dict[str, Weights]) -> None:
        self._vectors = jax.tree.map(np.asarray, vectors)

    def _vector(self, name: str) -> Weights:
        return self._holding.weights if name == "weights" else self._vectors[name]

    def _take(self, push: Push) -> None:
        jax.tree.map(operator.iadd, self._vectors["gradient"], push.gradient)
