"""The layers that pass values along a graph's connections."""

import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from partition.dsl import Aggregate, EdgeSoftmax, Gather, Propagate
from partition.kernels import graphs
from partition.kernels.buffers import Buffer, take
from partition.kernels.ragged import End, Ragged
from partition.runtime.exchange import KEPT
from partition.runtime.layers.context import LayerContext, compute


def _targets(context: LayerContext) -> End:
    return End(context.tables["graph"]["targets"], context.tables["graph"]["starts"])


@compute.register
def _propagate(layer: Propagate, context: LayerContext, x: Buffer, w: Array | None = None) -> Array:
    graph, copy = Ragged(**context.reads["graph"]), None
    if w is None:
        w = context.tables["data"][:, None, None]
    elif context.place.node.loop and not context.operation.inputs[1].node.loop:
        # JAX makes what is kept, and the same at all steps, once before the loop.
        copy = checkpoint_name(take(lax.stop_gradient(w), graph.by_source), KEPT)
    return graphs.propagate(context.backend, graph, x, w, copy)


@compute.register
def _gather(layer: Gather, context: LayerContext, x: Buffer) -> Array:
    if layer.end == "target":
        return graphs.gather(context.backend, _targets(context), x)
    graph = Ragged(**context.reads["graph"])
    sources = End(graph.sources, graph.source_starts, graph.by_source)
    return graphs.gather(context.backend, sources, x)


@compute.register
def _aggregate(layer: Aggregate, context: LayerContext, e: Array) -> Array:
    targets = _targets(context)
    if layer.reduce == "max":
        return graphs.largest(context.backend, targets, e)
    sums = graphs.aggregate(context.backend, targets, e)
    if layer.reduce == "sum":
        return sums
    return sums / jnp.maximum(jnp.diff(targets.starts), 1).astype(sums.dtype)[:, None, None]


@compute.register
def _edge_softmax(layer: EdgeSoftmax, context: LayerContext, e: Array) -> Array:
    return graphs.softmax(context.backend, _targets(context), e)
