"""A shard keeps one part's weights in host memory. It knows no other shard, nor its callers."""

import operator
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import make_single_device_sharding

from partition.dsl.inputs import Weights
from partition.runtime.execution.compacted import room_for
from partition.training.stepping.objective import Bounds, apply_gradient
from partition.training.stepping.touched import map_kernels

# By layer: distinct slots, and a row for each.
SparseRows = Mapping[str, tuple[np.ndarray, np.ndarray]]


class Holding(NamedTuple):
    """A shard's share of the network. What a caller is given never changes."""

    weights: Weights
    running: Weights
    frozen: Weights
    version: int = 0  # the number of updates so far


class Push(NamedTuple):
    """What one task, of one generation, gives one shard."""

    generation: int
    task: int
    gradient: Weights | None  # None if all of its batches were rejected
    version: int  # of the oldest weights that it was computed on
    before: Weights  # the running statistics, and what its batches made of them
    after: Weights
    batches: int
    # The gradients of the pulled kernels.
    rows: SparseRows = {}  # noqa: RUF012 (nothing changes it)
    loss: float = 0.0  # the mean of its batches'


def without_kernels(weights: Any, layers: Collection[str]) -> Any:
    if not layers:
        return weights
    return weights | {
        layer: {k: w for k, w in weights[layer].items() if k != "kernel"}
        for layer in weights.keys() & layers
    }


def with_kernels(weights: Any, kernels: Mapping[str, Any]) -> Any:
    return weights | {k: weights[k] | {"kernel": kernels[k]} for k in weights.keys() & kernels}


def with_room(rows: np.ndarray, room: int) -> np.ndarray:
    padded = np.zeros((room, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows
    return padded


class Shard:
    """Takes the first push of each task of the open generation, so any task may be done again.

    The kernels of the `pulled` layers go to replicas only by rows.
    """

    def __init__(self, start: Holding, pulled: Collection[str] = ()) -> None:
        self._holding, self._generation, self._pulled = start, -1, pulled
        self._staleness: dict[int, int] = {}  # of the tasks that are in

    def fetch(self, with_frozen: bool = False) -> Holding:
        weights, running, frozen, version = self._holding
        frozen = without_kernels(frozen, self._pulled) if with_frozen else {}
        return Holding(without_kernels(weights, self._pulled), running, frozen, version)

    def pull(self, slots: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        held = self._holding.weights | self._holding.frozen
        return {layer: held[layer]["kernel"].take(own, 0) for layer, own in slots.items()}

    def whole(self) -> Holding:
        """All that training changes."""
        return self._holding._replace(frozen={})

    def replace(self, holding: Holding) -> None:
        self._holding = holding._replace(version=self._holding.version)

    def open(self, generation: int) -> None:
        self._generation, self._staleness = generation, {}

    def push(self, push: Push) -> int:
        """Gives the staleness: how many updates came between the push's weights and it."""
        if push.generation > self._generation:
            raise RuntimeError(f"generation {push.generation} was never opened on this shard")
        if push.generation < self._generation:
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
    Pulled kernels and their state are NumPy's, and always change in place.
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
        pulled: Collection[str] = (),
    ) -> None:
        super().__init__(start, pulled)
        self.replace(start)
        self._put, self._momenta = partial(jax.device_put, device=device), momenta
        self._real = self._put(real)
        self._state = self._own(self._put(jax.jit(optimizer.init)(self._put(start.weights))))
        self._in_place, donated = in_place, (0, 1) if in_place else 1
        self._arrays: Any = None  # of which the holding's weights are views
        apply = partial(apply_gradient, optimizer, bounds)
        here = make_single_device_sharding(device)
        self._apply = jax.jit(apply, in_shardings=here, out_shardings=here, donate_argnums=donated)

    def replace(self, holding: Holding) -> None:
        super().replace(holding._replace(weights=self._own(holding.weights)))
        self._arrays = None

    def whole(self) -> Holding:
        return super().whole()._replace(weights=self._own(self._holding.weights))

    def state(self) -> Any:
        return self._state

    def restore(self, state: Any) -> None:
        self._state = self._own(jax.tree.map(jax.numpy.copy, self._put(state)))  # to be donated

    def _own(self, tree: Any) -> Any:
        return map_kernels(lambda _, x: np.array(x), self._pulled, tree)

    def _take(self, push: Push) -> None:
        held, rows = self._holding, push.rows
        room = room_for(max((len(slots) for slots, _ in rows.values()), default=0))

        def take(layer: str, x: np.ndarray) -> np.ndarray:
            return with_room(x.take(rows[layer][0], 0), room)

        def put(layer: str, some: Any, x: np.ndarray) -> np.ndarray:
            x[rows[layer][0]] = np.asarray(some)[: len(rows[layer][0])]
            return x

        kernels = {layer: held.weights[layer]["kernel"] for layer in rows}
        weights = with_kernels(self._arrays or held.weights, kernels)
        weights, state = map_kernels(take, rows, (weights, self._state))
        if self._in_place:  # JAX writes over no array that NumPy has a view of
            weights = weights if self._arrays else jax.tree.map(jax.numpy.copy, self._put(weights))
            self._holding = held = held._replace(weights={})
        gradient = with_kernels(push.gradient, {k: with_room(x[1], room) for k, x in rows.items()})
        updated = self._apply(weights, state, gradient, self._real, np.float32(push.loss))
        before = with_kernels(weights, kernels), self._state
        self._arrays, self._state = map_kernels(put, rows, updated, before)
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


class AveragingShard(OptimizingShard):
    """Holds pushes, each under its ticket, until a round closes. It applies their mean."""

    def __init__(
        self, optimizer: optax.GradientTransformation, bounds: Bounds, *others: Any, **named: Any
    ) -> None:
        super().__init__(optimizer, bounds, defaultdict(float), *others, **named)
        self._held: dict[int, Push] = {}

    def open(self, generation: int) -> None:
        super().open(generation)
        self._held = {}

    def close(self, shares: Mapping[int, float], loss: float) -> list[int]:
        """`shares` are by ticket, and add up to 1. Gives the staleness of each of those pushes."""
        pushes = [self._held.pop(ticket) for ticket in shares]
        before, version = self._holding.running, self._holding.version

        def mean(*arrays: np.ndarray) -> np.ndarray:
            with np.errstate(over="ignore", invalid="ignore"):
                terms = map(operator.mul, arrays, map(np.float32, shares.values()))
                return reduce(operator.iadd, terms)

        gradient, running = jax.tree.map(mean, *((x.gradient, x.after) for x in pushes))
        super()._take(Push(0, 0, gradient, 0, before, running, 0, loss=loss))
        return [version - push.version for push in pushes]

    def _take(self, push: Push) -> None:
        self._held[push.task] = push


class VectorShard(Shard):
    """Keeps its slice of named vectors. Replicas fetch "weights"; pushes sum to "gradient"."""

    def __init__(
        self, start: Holding, real: Weights, device: jax.Device, pulled: Collection[str] = ()
    ) -> None:
        super().__init__(start, pulled)
        self._vectors: dict[str, Weights] = {}

    def open(self, generation: int) -> None:
        super().open(generation)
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
        total = self._vectors["gradient"]
        jax.tree.map(operator.iadd, without_kernels(total, push.rows), push.gradient)
        for layer, (slots, rows) in push.rows.items():
            total[layer]["kernel"][slots] += rows
