"""A network's loss as a pure function of its weights, and an optimiser's step on them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from partition.data import Batch
from partition.dsl.inputs import Weights
from partition.errors import UsageError
from partition.runtime import Network
from partition.runtime.execution.packed import by_example, count_examples
from partition.runtime.execution.program import ByLayer, Mode, Summing
from partition.runtime.mesh.devices import along
from partition.runtime.network import Table, start_step
from partition.training.examples.feeding import unpack
from partition.training.job import Job, Leaves

Bounds = dict[str, tuple[float, float]]  # by layer


class Objective:
    def __init__(self, job: Job, network: Network, all_reduce: str | None = None) -> None:
        self._job, self._drops = job, network.dropout is not None
        self._structure = nnx.graphdef(network)
        self.tables = nnx.to_pure_dict(nnx.state(network, Table))  # which `jit` takes apart sooner
        self._summing = Summing(all_reduce, job.trainable) if all_reduce else None
        self._mesh, step = network.program.mesh, job.plan.step
        slabs = any(x.slabs for x in step.outputs.values())
        self._in_slabs_on_cpus = slabs and jax.default_backend() == "cpu"

    def gradient(
        self, leaves: Leaves, tables: Any, batch: Batch, examples: int | None = None
    ) -> tuple[Array, ByLayer, ByLayer]:
        """The mean loss of the batch's real examples, its gradient, and the new statistics.

        With `examples`, it is the batch's share of the mean over that many.
        """
        mean_loss = self._mean_loss(leaves, tables, batch, examples, training=True)
        (loss, running), gradient = jax.value_and_grad(mean_loss, has_aux=True)(leaves.trained)
        return loss, gradient, running

    def loss(self, leaves: Leaves, tables: Any, batch: Batch, examples: int | None = None) -> Array:
        """The same loss, in inference mode."""
        return self._mean_loss(leaves, tables, batch, examples, training=False)(leaves.trained)[0]

    def _mean_loss(
        self, leaves: Leaves, tables: Any, batch: Batch, examples: int | None, training: bool
    ) -> Callable[[ByLayer], tuple[Array, ByLayer]]:
        def mean_loss(trained: ByLayer, whole: bool = False) -> tuple[Array, ByLayer]:
            arrays, feeds = unpack(batch.arrays)
            if whole:
                arrays = jax.lax.with_sharding_constraint(arrays, along(self._mesh, None))
            network = self._network(leaves._replace(trained=trained), tables, batch.step)
            mode = Mode((), self._summing, "whole" if whole else "sharded", self._job.pulled)
            start_step(network, self._job.frozen, feeds, mode)
            if not training:
                network.eval()
            losses = by_example(arrays, call_loss(self._job, network, dict(arrays)))
            size = count_examples(arrays)
            if jnp.shape(losses) != (size,):
                raise UsageError(
                    f"the loss gave the shape {jnp.shape(losses)}; it must give one value for each "
                    f"example, {(size,)}"
                    + ", or one for each row of a graph"
                    * bool(network.plan.dataflow.graphs)
                )
            total = jnp.where(jnp.arange(size) < batch.real, losses, 0).sum()
            count = jnp.asarray(examples or batch.real, total.dtype)
            return total / count, self._job.leaves(network).running

        whole = self._in_slabs_on_cpus and _has_fft(jax.make_jaxpr(mean_loss)(leaves.trained))
        return partial(mean_loss, whole=whole)

    def _network(self, leaves: Leaves, tables: Any, step: int) -> Network:
        """Its dropout masks depend on the seed and the step alone."""
        states: list[Any] = [{"layers": group} for group in leaves]
        if self._drops:
            key = jax.random.fold_in(jax.random.key(self._job.seed), step)
            # Another stream than the one that drew the weights.
            stream = nnx.RngStream(jax.random.fold_in(key, 2**31), tag="dropout")
            states.append({"dropout": nnx.to_pure_dict(nnx.state(stream))})
        return nnx.merge(self._structure, tables, *states, copy=True)


def call_loss(job: Job, network: Network, arrays: dict[str, Any]) -> Array:
    names = list(arrays)
    try:
        return job.loss(network, arrays)
    except (TypeError, KeyError, AttributeError) as error:
        error.add_note(
            "The loss is called as loss(net, batch), with a Network and a dict with the "
            f"keys {names}. It must call the network itself."
            + " A sparse input can only be passed to the network, as it is."
            * bool(job.plan.dataflow.lookups)
            + " A value on a GraphInput is one array (rows, features) for the whole batch."
            * bool(job.plan.dataflow.graphs)
        )
        raise


def _has_fft(jaxpr: Any) -> bool:
    """XLA for CPUs fails on the FFT of an array that is sharded along a transformed axis."""
    return any(
        equation.primitive.name == "fft" or any(map(_has_fft, equation.params.values()))
        for equation in getattr(jaxpr, "eqns", ())
    )


def within(bounds: Bounds, weights: ByLayer) -> ByLayer:
    return weights | {
        layer: {name: jnp.clip(w, *bounds[layer]) for name, w in weights[layer].items()}
        for layer in bounds.keys() & weights.keys()
    }


def apply_gradient(
    optimizer: optax.GradientTransformation,
    bounds: Bounds,
    weights: ByLayer,
    state: Any,
    gradient: ByLayer,
    real: Weights,
    loss: Array,
) -> tuple[ByLayer, Any]:
    """Rows past each part's `real` ones stay zero, whatever an optimiser does without gradient."""
    gradient = jax.tree.map(lambda g: g.astype(jnp.float32), gradient)  # a push may be bfloat16
    updates, state = optimizer.update(gradient, state, weights, value=loss)
    weights = within(bounds, optax.apply_updates(weights, updates))
    for layer, own in real.items():
        for name, counts in own.items():
            weight = weights[layer][name]
            rows = jnp.arange(len(weight) // len(counts))[None] < counts[:, None]
            weights[layer][name] = jnp.where(rows.reshape(-1, *[1] * (weight.ndim - 1)), weight, 0)
    return weights, state
