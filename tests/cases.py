"""Seeded random models, and ways to run and compare them."""

import jax
import numpy as np
import pytest
from flax import nnx

import partition as pt
from partition.kernels.cpu import backend as native
from partition.runtime.network import with_weights

KERNELS = ["xla", *(f"native-{build}" for build in native.builds())]


def tiered(values, quick, slow=None):
    """Parameters, of which the `quick` ones are in the first tier of tests, and the others in the
    second. If `slow` names those, the rest are only further seeds, for `make test-sweep`."""

    def marks(x):
        return [pytest.mark.slow, *[pytest.mark.sweep] * (slow is not None and x not in slow)]

    return [pytest.param(x, marks=marks(x) * (x not in quick)) for x in values]


def pick(rng, *options):
    return options[rng.integers(len(options))]


def random_window(rng, grid, pool=False):
    """Arguments of a window that fits `grid`: its size, strides, padding and dilation."""
    axes = []
    for n in grid:
        size, dilation = int(rng.integers(1, 5)), 1 if pool else pick(rng, 1, 1, 2, 3)
        most = size if pool else size + 2  # a Local's window may hold only padding
        low, high = (int(side) for side in rng.integers(most, size=2))
        padding = pick(rng, "SAME", "VALID", "CIRCULAR", low, (low, high))
        total = {"VALID": 0, low: 2 * low, (low, high): low + high}.get(padding, 99)
        fits = n + total > (size - 1) * dilation
        axes.append((size, pick(rng, 1, 1, 1, 2, 3), padding if fits else "SAME", dilation))
    return tuple(zip(*axes, strict=True))


def random_chain(rng):
    """An input shape and named layers: windows, then perhaps dense ones, with Rescale anywhere."""
    rank = int(rng.integers(1, 4))
    start = (*(int(n) for n in rng.integers(1, [24, 10, 6][rank - 1], rank)), pick(rng, 1, 2, 3, 5))
    kinds = ["local", *(pick(rng, "local", "max", "avg") for _ in range(rng.integers(3)))]
    kinds = [*rng.permutation(kinds), *["dense"] * pick(rng, 0, 0, 1, 2, 3)]
    kinds.insert(rng.integers(len(kinds) + 1), pick(rng, "rescale", None))
    layers, shape = [], start
    for kind in filter(None, kinds):
        name = f"{kind}{len(layers)}"
        options = {"use_bias": rng.random() < 0.8, "activation": pick(rng, None, "tanh", "sigmoid")}
        if kind == "rescale":
            layer = pt.Rescale(-0.7, 0.3, name=name)
        elif kind == "dense":
            layer = pt.Dense(pick(rng, 1, 3, 10, 41), name=name, **options)
        else:
            size, strides, padding, dilation = random_window(rng, shape[:-1], kind != "local")
            window = {"strides": strides, "padding": padding, "name": name}
            if kind == "local":
                features = pick(rng, 1, 2, 4, 7, 17)
                layer = pt.Local(features, size, kernel_dilation=dilation, **window, **options)
            else:
                layer = (pt.MaxPool if kind == "max" else pt.AvgPool)(size, **window)
        layers.append(layer)
        shape = pt.sequential(start, *layers).output_shape
    return start, layers


def random_plan(rng, shape, layers, devices, batch, pinned=0.7):
    """Most layers get random owners, and the planner places the rest."""
    owners = {}
    for count, layer in enumerate(layers, 1):
        output = pt.sequential(shape, *layers[:count]).output_shape
        if rng.random() < (pinned / 2 if isinstance(layer, pt.Dense | pt.Rescale) else pinned):
            owners[layer.name] = rng.integers(devices, size=output[:-1] or output)
    return pt.plan(pt.sequential(shape, *layers), devices, batch, owners=owners)


def random_weights(rng, model):
    def draw(node, name, shape):
        if name == "var":
            return rng.uniform(0.5, 2, shape).astype(np.float32)
        outputs = (
            node.features
            if isinstance(node.layer, pt.Conv | pt.ConvTranspose)
            else np.prod(node.shape)
        )
        fan_in = max(np.prod(shape) / outputs, 1) if name == "kernel" else 4
        return (rng.standard_normal(shape) / np.sqrt(fan_in)).astype(np.float32)

    return {
        node.name: {name: draw(node, name, shape) for name, shape in node.weights.items()}
        for node in model.dataflow.layers
        if node.weights
    }


def network(plan, weights=None, seed=0, **options):
    return with_weights(plan, weights or {}, seed, **options)


def output_and_gradients(net, x, dy):
    """y, dx, and the weights' gradients in their public shapes."""
    structure, weights, tables = nnx.split(net, nnx.Param, ...)

    @jax.jit
    def run(weights, tables, x, dy):
        y, backward = jax.vjp(
            lambda w, x: nnx.merge(structure, w, tables, copy=True)(x), weights, x
        )
        return y, *backward(dy)

    y, dw, dx = run(weights, tables, x, dy)
    if not dw:
        return y, dx, {}
    dw = jax.tree.map(lambda g, w: jax.device_put(g, w.sharding), dw, weights)  # zeros are whole
    # Padding that had a gradient would enter norms, and train.
    for layer, own in net.program.real_rows(dw["layers"]).items():
        for name, counts in own.items():
            parts = np.split(np.asarray(dw["layers"][layer][name][...]), len(counts))
            assert not any(part[n:].any() for part, n in zip(parts, counts, strict=True)), layer
    running = net.plan.dataflow.running
    gradients = nnx.merge(structure, dw, tables).get_weights()
    for layer, names in running.items():
        gradients[layer] = {k: v for k, v in gradients[layer].items() if k not in names}
    return y, dx, gradients


def assert_close(actual, expected, tolerance=1e-4):
    """Each leaf, to `tolerance` of its largest expected value."""

    def check(path, actual, expected):
        assert np.shape(actual) == np.shape(expected), path
        expected = np.asarray(expected)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, 0, tolerance * scale, err_msg=str(path))

    jax.tree.map_with_path(check, actual, expected)
