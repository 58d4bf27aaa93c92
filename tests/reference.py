"""The layers in float64, site by site, with hand-written gradients. It shares no code with the
product: windows are cut from a padded array of site numbers."""

import numpy as np
from jax import lax

import partition as pt


def windows(grid, size, strides=1, padding="VALID", dilation=1):
    """[*out_grid, *size]: the flat input site under each tap, or -1."""
    size, strides, padding, dilation = (
        value if isinstance(value, tuple) else (value,) * len(grid)
        for value in (size, strides, padding, dilation)
    )
    numbers = np.arange(np.prod(grid)).reshape(grid)
    extents = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    for a, (pad, extent) in enumerate(zip(padding, extents, strict=True)):
        widths = [(0, 0)] * len(grid)
        if pad == "CIRCULAR":
            widths[a] = ((extent - 1) // 2, extent // 2)
            numbers = np.pad(numbers, widths, mode="wrap")
            continue
        if isinstance(pad, str):
            (pad,) = lax.padtype_to_pads([grid[a]], [extent], [strides[a]], pad)
        widths[a] = (pad, pad) if isinstance(pad, int) else pad
        numbers = np.pad(numbers, widths, constant_values=-1)
    view = np.lib.stride_tricks.sliding_window_view(numbers, extents)
    return view[tuple(slice(None, None, step) for step in (*strides, *dilation))]


def windows_of(layer, grid):
    if isinstance(layer, pt.Local):
        return windows(grid, layer.kernel_size, layer.strides, layer.padding, layer.kernel_dilation)
    return windows(grid, layer.window_shape, layer.strides, layer.padding)


def local(table, x, w, bias):
    """On x[batch, input, c] and w[site, tap, c, f]. Gives y, and dy -> (dx, dw, dbias)."""
    y = np.zeros((len(x), *bias.shape)) + bias
    connections = [(s, t, i) for (s, t), i in np.ndenumerate(table) if i >= 0]
    for s, t, i in connections:
        y[:, s] += x[:, i] @ w[s, t]

    def backward(dy):
        dx, dw = np.zeros(x.shape), np.zeros(w.shape)
        for s, t, i in connections:
            dx[:, i] += dy[:, s] @ w[s, t].T
            dw[s, t] = x[:, i].T @ dy[:, s]
        return dx, dw, dy.sum(0)

    return y, backward


def pool(table, x, largest):
    """The maximum or the sum, as a choice of taps. Gives y, and dy -> dx."""
    patches = np.where(table[None, :, :, None] >= 0, x[:, table], -np.inf if largest else 0)
    chosen = np.ones(patches.shape, bool)
    if largest:
        chosen = np.arange(table.shape[1])[:, None] == patches.argmax(2, keepdims=True)

    def backward(dy):
        dx = np.zeros(x.shape)
        for (s, t), i in np.ndenumerate(table):
            if i >= 0:
                dx[:, i] += dy[:, s] * chosen[:, s, t]
        return dx

    return patches.max(2) if largest else patches.sum(2), backward


def _linear(layer, weights, x):
    if isinstance(layer, pt.Rescale):
        return x * layer.scale + layer.offset, lambda dy: (dy * layer.scale,)
    if isinstance(layer, pt.Dense):
        flat, w = x.reshape(len(x), -1), weights["kernel"]
        return flat @ w + weights.get("bias", 0), lambda dy: (dy @ w.T, flat.T @ dy, dy.sum(0))
    taps = windows_of(layer, x.shape[1:-1])
    grid = taps.shape[: x.ndim - 2]
    table, sites = taps.reshape(np.prod(grid), -1), x.reshape(len(x), -1, x.shape[-1])
    if isinstance(layer, pt.Local):
        w = weights["kernel"].reshape(*table.shape, x.shape[-1], -1)
        bias = weights.get("bias", np.zeros((len(w), layer.features))).reshape(len(w), -1)
        y, back = local(table, sites, w, bias)
        return y.reshape(len(x), *grid, -1), lambda dy: back(dy.reshape(y.shape))
    largest = isinstance(layer, pt.MaxPool)
    y, back = pool(table, sites, largest)
    count = 1 if largest else table.shape[1]
    return y.reshape(len(x), *grid, -1) / count, lambda dy: (back(dy.reshape(y.shape)) / count,)


_ACTIVATIONS = {
    None: (lambda z: z, lambda y: 1),
    "tanh": (np.tanh, lambda y: 1 - y**2),
    "sigmoid": (lambda z: 1 / (1 + np.exp(-z)), lambda y: y * (1 - y)),
}


def chain(layers, weights, x):
    """Named layers in sequence. Gives y, and dy -> (dx, the weights' gradients)."""
    x, tape = np.asarray(x, float), []
    for layer in layers:
        own = {k: np.asarray(v, float) for k, v in weights.get(layer.name, {}).items()}
        activate, slope = _ACTIVATIONS[getattr(layer, "activation", None)]
        z, back = _linear(layer, own, x)
        tape.append((layer.name, own, x.shape, back, slope(activate(z))))
        x = activate(z)

    def backward(dy):
        gradients = {}
        for name, own, shape, back, slope in reversed(tape):
            dy, *rest = back(dy * slope)
            dy, found = dy.reshape(shape), dict(zip(["kernel", "bias"], rest, strict=False))
            if own:
                gradients[name] = {k: found[k].reshape(v.shape) for k, v in own.items()}
        return dy, gradients

    return x, backward


def descend(layers, weights, batches, rate):
    """Plain SGD on the mean cross entropy of each (x, y). Gives the weights and the mean loss."""
    losses = []
    for x, y in batches:
        logits, backward = chain(layers, weights, x)
        p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        losses.extend(-np.log(p[np.arange(len(y)), y]))
        _, gradients = backward((p - np.eye(p.shape[1])[y]) / len(y))
        weights = {
            n: {k: w - rate * gradients[n][k] for k, w in o.items()} for n, o in weights.items()
        }
    return weights, np.mean(losses)
