"""Training on only those rows of a kernel that a batch of a sparse input touches.

The touched rows stand in for the kernel: in the network, in its gradient and for the optimiser,
whose state is cut down alike. Afterwards they are written back. That is done only where it gives
the result of a dense input, or where `pt.lazy` asks for it.
"""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import AbstractMesh, AxisType, Mesh

from partition.data import Position
from partition.dsl.inputs import is_sparse
from partition.errors import UsageError
from partition.runtime import Network
from partition.runtime.execution.program import Mode
from partition.runtime.mesh.devices import PART, along
from partition.runtime.network import Feeds, start_step
from partition.training.job import Job
from partition.training.optimizer.dependence import equations, trace, traces_alike
from partition.training.optimizer.idle import idle_rows
from partition.training.optimizer.lazy import mark_of
from partition.training.optimizer.states import Public, place_of
from partition.training.stepping.objective import call_loss

_WIDE = 10_000  # rows of a kernel, from which it may be worth pointing to `pt.lazy`
_MOVES = "the optimiser moves rows that have no gradient"


def map_kernels(function: Callable[..., Any], layers: Collection[str], *trees: Any) -> Any:
    """The first tree, with `function(layer, *leaves)` for each leaf that is the kernel of one of
    the `layers`, or an optimiser's state for it."""

    def visit(path: Any, leaf: Any, *others: Any) -> Any:
        layer, name = place_of(path)
        chosen = name == "kernel" and layer in layers and leaf.ndim == 2
        return function(layer, leaf, *others) if chosen else leaf

    return jax.tree.map_with_path(visit, *trees) if layers else trees[0]


class Touched:
    """Within a step, for kernels that lie on the devices. `ids` are by layer."""

    def __init__(self, mesh: Mesh | AbstractMesh, ids: dict[str, Array]) -> None:
        spec, self._ids = along(mesh, PART).spec, ids
        self._on_each = jax.shard_map(mesh=mesh, in_specs=spec, out_specs=spec)

    def take(self, tree: Any) -> Any:
        own = self._on_each(lambda x, ids: x.at[ids].get(mode="fill", fill_value=0))
        return map_kernels(lambda layer, x: own(x, self._ids[layer]), self._ids, tree)

    def put(self, taken: Any, tree: Any) -> Any:
        own = self._on_each(lambda x, ids, rows: x.at[ids].set(rows, mode="drop"))
        return map_kernels(lambda k, rows, x: own(x, self._ids[k], rows), self._ids, taken, tree)


def with_pulled(job: Job) -> Job:
    """Pulls the rows of every layer on a sparse input, unless that would change the result."""
    if not (lookups := job.plan.dataflow.lookups):
        return job
    mesh = AbstractMesh((job.plan.devices,), (PART,), (AxisType.Auto,))
    network = nnx.eval_shape(lambda: Network(job.plan, rngs=nnx.Rngs(0), mesh=mesh, kernel="xla"))
    arrays = job.batches(job.plan.batch_size)[Position()].arrays
    reasons = _needed_by_loss(job, network, lookups, arrays)
    if job.optimizer is not None:
        trained = job.leaves(network).trained  # whose shardings would not suit other shapes
        whole = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), trained)
        for layer, name in lookups.items():
            undecided = layer in whole and layer not in reasons
            if undecided and (reason := _needed_by_optimizer(job.optimizer, whole, layer)):
                reasons[layer] = reason
            wide = arrays[name].shape[1] >= max(_WIDE, 4 * arrays[name].nnz)
            if layer in reasons and (wide or reasons[layer] != _MOVES):
                _warn_of_whole_kernel(layer, reasons[layer])
    return replace(job, pulled=tuple(layer for layer in lookups if layer not in reasons))


def _warn_of_whole_kernel(layer: str, reason: str) -> None:
    fix = "pt.lazy(optimizer) (--lazy) updates only those, with another result"
    logging.getLogger("partition").warning(
        "Every step works through the whole kernel of %r, since %s. SGD, Adagrad and pt.ftrl, "
        "which has L1 and L2 penalties, need only the rows that a batch touches%s.",
        *(layer, reason, f"; {fix}" * (reason == _MOVES)),
    )


def _needed_by_optimizer(
    optimizer: optax.GradientTransformation, weights: Any, layer: str
) -> str | None:
    """Why the batch's own rows will not do, if they will not."""

    def with_rows(rows: int) -> Any:
        return map_kernels(lambda _, x: x.update(shape=(rows, x.shape[1])), [layer], weights)

    traced = trace(optimizer, weights)
    apart = with_rows(1 + max(n for x in jax.tree.leaves(weights) for n in x.shape))
    gathers = isinstance(jax.eval_shape(optimizer.init, weights), Public)
    if gathers or not all(traces_alike(optimizer, traced, x) for x in (with_rows(7), apart)):
        reason = "the optimiser uses the weights' shapes"
    elif any(idle := idle_rows(optimizer, apart, layer)):
        reason = "the optimiser takes its norm" if idle.measures else _MOVES
    else:
        return None
    if any(each.params.get("name") == mark_of(layer) for each in equations(traced)):
        raise UsageError(
            f"pt.lazy cannot keep to the touched rows of {layer!r}, since {reason}; leave out "
            "pt.lazy, or else the part that does so, such as LAMB, Adafactor, or an "
            "optax.MultiSteps or a weight decay outside of pt.lazy"
        )
    return reason


class _Watch(Feeds):
    """Notes the inputs for which the network gets anything but the batch's own array."""

    def __init__(self, arrays: dict[str, Any]) -> None:
        super().__init__({})
        self._arrays, self.replaced = arrays, set[str]()

    def instead_of(self, name: str, x: Any) -> None:
        if x is not self._arrays[name]:
            self.replaced.add(name)


def _needed_by_loss(
    job: Job, network: Network, layers: dict[str, str], arrays: dict[str, Any]
) -> dict[str, str]:
    """Why the batch's own rows will not do, for those of the layers where they will not."""
    structure, state = nnx.split(network)
    watch = _Watch(arrays)

    def loss(kernels: list[Array], state: Any) -> Array:
        own = nnx.merge(structure, state, copy=True)
        for layer, kernel in zip(layers, kernels, strict=True):
            own.layers[layer]["kernel"].set_value(kernel)
        start_step(own, job.frozen, watch, Mode())
        return call_loss(
            job, own, {k: x if is_sparse(x) else jnp.asarray(x) for k, x in arrays.items()}
        )

    traced = jax.make_jaxpr(loss)([network.layers[k]["kernel"].get_value() for k in layers], state)
    others = (each for each in traced.eqns if each.params.get("name") != "run")
    read = {id(x) for equation in others for x in equation.invars}
    kernels = zip(layers, traced.jaxpr.invars, strict=False)
    swapped = (layer for layer, name in layers.items() if name in watch.replaced)
    reasons = dict.fromkeys(swapped, "the loss gives it another matrix than its own")
    return reasons | {layer: "the loss reads all of it" for layer, x in kernels if id(x) in read}
