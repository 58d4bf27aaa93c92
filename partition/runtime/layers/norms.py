"""The normalisations. Padding, of sites or of examples, counts in no statistic."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from partition.dsl import BatchNorm, LayerNorm, LocalContrastNorm
from partition.dsl.layers.norms import bell
from partition.kernels.norms import row_norm
from partition.kernels.operations import local_product
from partition.runtime.layers.context import LayerContext, compute


def _spread(context: LayerContext, name: str) -> Array:
    """A weight as [site or 1, feature, 1]."""
    return context.weights[name].reshape(-1, context.place.node.features, 1)


def _moments(
    context: LayerContext, x: Array, average: Callable[[Array], Array]
) -> tuple[Array, Array, Array]:
    """x less its mean, the mean and the variance: in two passes, which a large mean survives."""
    mean = average(context.clear_padding(x))
    centred = context.clear_padding(x - mean)
    return centred, mean, average(centred * centred)


def _rescale(context: LayerContext, centred: Array, variance: Array, epsilon: float) -> Array:
    if context.place.node.wiring.moments:
        inverse = lax.rsqrt(variance + epsilon)
    else:  # each site has its own, and so has padding
        inverse = context.activate(lax.rsqrt, variance + epsilon)
    factor = inverse * _spread(context, "scale")
    return context.clear_padding(centred * factor + _spread(context, "bias"))


def _row_norm(layer: LayerNorm, context: LayerContext, x: Array) -> Array:
    sites, features, batch = x.shape
    if context.place.parts.padded:  # a row of zeros has no variance to divide by
        real = context.tables["sites"][:, None, None] >= 0
        x = jnp.where(real, x, lax.iota(x.dtype, features)[None, :, None])
    weights = (context.weights["scale"], context.weights["bias"])
    weights = (jnp.ones(features), jnp.zeros(features)) if layer.per_site else weights
    y = row_norm(context.backend, layer.epsilon, x.mT.reshape(sites * batch, features), *weights)
    y = y.reshape(sites, batch, features).mT
    y = y * _spread(context, "scale") + _spread(context, "bias") if layer.per_site else y
    return context.clear_padding(y)


@compute.register
def _layer_norm(layer: LayerNorm, context: LayerContext, x: Array) -> Array:
    node = context.place.node
    if not node.wiring.moments:
        return _row_norm(layer, context, x)

    def average(values: Array) -> Array:
        return context.move(values.sum((0, 1), keepdims=True)) / (node.sites * node.features)

    centred, _, variance = _moments(context, x, average)
    return _rescale(context, centred, variance, layer.epsilon)


@compute.register
def _batch_norm(layer: BatchNorm, context: LayerContext, x: Array) -> Array:
    node, batch = context.place.node, context.batch
    if not context.measuring:
        return _rescale(
            context, x - _spread(context, "mean"), _spread(context, "var"), layer.epsilon
        )

    def average(values: Array) -> Array:
        if not node.wiring.moments:
            return batch.sum(values) / batch.total
        total = context.move(batch.sum(values.sum(0, keepdims=True)))
        return total / float(batch.total * node.sites)

    centred, mean, variance = _moments(context, x, average)
    # A single value, as in an epoch's last batch, says nothing of the variance.
    single = batch.total * (node.sites if node.wiring.moments else 1) == 1
    rate = 0 if single else 1 - layer.momentum
    for name, value in {"mean": mean, "var": variance}.items():
        before, now = context.weights[name], lax.stop_gradient(value)
        context.running[name] = before + rate * (now.reshape(before.shape) - before)
    return _rescale(context, centred, variance, layer.epsilon)


@compute.register
def _local_contrast_norm(layer: LocalContrastNorm, context: LayerContext, x: Array) -> Array:
    window, taps = context.place.node.wiring.surround, context.inner["taps"]
    assert window is not None
    weights = jnp.asarray(bell(window)[:, None, None], x.dtype)
    on_grid = jnp.where(taps >= 0, weights[None, :, 0, 0], 0).sum(1)[:, None, None]
    backend = replace(
        context.backend, dtype="float32"
    )  # the mean's rounding would swamp the contrast

    def smooth(values: Array) -> Array:
        # Features are averaged first, so that a halo site is one value.
        buffer = context.move(values.mean(1, keepdims=True))
        total = local_product(backend, taps, buffer, weights, jnp.zeros((len(taps), 1), x.dtype))
        return total / jnp.where(on_grid > 0, on_grid, 1)

    centred = context.clear_padding(x - smooth(x))
    variance = jnp.maximum(smooth(centred * centred), layer.threshold**2)
    return centred * context.activate(lax.rsqrt, variance)
