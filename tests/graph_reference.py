"""Whole models in float64, each layer from its formula on unsplit, batch-first arrays. It shares no
code with the product. Its gradients are JAX's, of these formulas."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from reference import windows

import partition as pt


class Step(NamedTuple):
    layer: Any
    inputs: tuple[str, ...]
    mask: Any = None  # a graph's connections, as a dense matrix of outputs by inputs


def _table(layer, grid):
    """The output's grid, and [sites, taps]."""
    size = next(filter(None, (getattr(layer, k, 0) for k in _SIZES)))
    strides, padding = getattr(layer, "strides", 1), getattr(layer, "padding", "SAME")
    taps = windows(grid, size, strides, padding, getattr(layer, "kernel_dilation", 1))
    return taps.shape[: len(grid)], taps.reshape(np.prod(taps.shape[: len(grid)]), -1)


_SIZES = "kernel_size", "window_shape", "connectivity"


def _sites(x):
    return x.reshape(len(x), -1, x.shape[-1] if x.ndim > 2 else 1)


def _patches(x, table, fill=0):
    return jnp.where(table[None, :, :, None] >= 0, _sites(x)[:, table], fill)


def _window(layer, w, x):
    grid, table = _table(layer, x.shape[1:-1])
    patches = _patches(x, table, -np.inf if isinstance(layer, pt.MaxPool) else 0)
    match layer:
        case pt.Local():
            y = jnp.einsum("bstc,stcf->bsf", patches, w["kernel"].reshape(*patches.shape[1:], -1))
        case pt.Conv():
            y = jnp.einsum("bstc,tcf->bsf", patches, w["kernel"].reshape(*patches.shape[2:], -1))
        case pt.MaxPool():
            y = jnp.take_along_axis(patches, patches.argmax(2, keepdims=True), 2)
        case pt.AvgPool():
            y = patches.mean(2)
        case pt.L2Pool():
            y = jnp.sqrt(layer.epsilon + (patches**2).sum(2))
    return y.reshape(len(x), *grid, -1) + w.get("bias", 0)


def _transposed(local, kernel, shape, x):
    """By definition: the transpose of the Local layer from `shape`."""
    start = jax.ShapeDtypeStruct((len(x), *shape), x.dtype)
    return jax.linear_transpose(lambda y: _window(local, {"kernel": kernel}, y), start)(x)[0]


def _sparse(mask, w, x):
    rows, columns = np.nonzero(mask)
    dense = jnp.zeros((*mask.shape, *w["kernel"].shape[1:])).at[rows, columns].set(w["kernel"])
    return jnp.einsum("bic,sicf->bsf", _sites(x), dense) + w.get("bias", 0)


def _contrast(layer, x):
    _, table = _table(layer, x.shape[1:-1])
    sizes = np.broadcast_to(layer.window_shape, x.ndim - 2)
    offsets = np.indices(sizes).reshape(len(sizes), -1).T - (sizes - 1) / 2
    bell = np.exp(-0.5 * ((offsets / (sizes / 4)) ** 2).sum(1)) * (table >= 0)
    bell /= bell.sum(1, keepdims=True) * x.shape[-1]

    def local_mean(values):
        return jnp.einsum("bstc,st->bs", _patches(values, table), bell).reshape(*x.shape[:-1], 1)

    v = x - local_mean(x)
    return v / jnp.sqrt(jnp.maximum(local_mean(v**2), layer.threshold**2))


def _norm(layer, w, x, training):
    if isinstance(layer, pt.LayerNorm):
        axes = tuple(range(1, x.ndim)) if layer.over == "all" else -1
    else:
        axes = 0 if layer.per_site else tuple(range(x.ndim - 1))
    mean, var = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    if "mean" in w and not training:
        mean, var = w["mean"], w["var"]
    return (x - mean) / jnp.sqrt(var + layer.epsilon) * w["scale"] + w["bias"]


def attend(weights, x, mask):
    """A site's function with a weight of each kind."""
    scores = jnp.tanh(jnp.einsum("tc,tc->t", x, weights["edge"]))
    shares = jnp.where(mask, jnp.exp(scores), 0)
    mixed = shares @ x / (1 + shares.sum()) @ weights["mix"]
    return mixed + weights["own"] / jnp.sqrt(1 + weights["own"] @ weights["own"])


def _attend(step, w, x):
    """The same on a dense matrix of all outputs by all inputs, or by all taps."""
    if step.mask is None:
        grid, table = _table(step.layer, x.shape[1:-1])
        mask, patches = table >= 0, _patches(x, table)
        edge = w["edge"].reshape(patches.shape[1:])
    else:
        grid, mask = step.mask.shape[:1], step.mask
        patches = jnp.broadcast_to(_sites(x)[:, None], (len(x), len(mask), *_sites(x).shape[1:]))
        edge = jnp.zeros(patches.shape[1:]).at[np.nonzero(mask)].set(w["edge"])
    shares = jnp.exp(jnp.tanh((patches * edge).sum(-1))) * mask
    mixed = (shares[..., None] * patches).sum(2) / (1 + shares.sum(2, keepdims=True)) @ w["mix"]
    own = w["own"] / jnp.sqrt(1 + (w["own"] ** 2).sum(-1, keepdims=True))
    return mixed.reshape(len(x), *grid, -1) + own


def _on_graph(layer, matrix, x, w=None):
    """With dense matrices that say which connections have which ends."""
    rows, columns = np.nonzero(matrix)
    into, out_of = np.eye(len(matrix))[rows], np.eye(matrix.shape[1])[columns]
    x, degrees = _sites(x), into.sum(0)[:, None]
    own = jnp.where(into.T[None, :, :, None] > 0, x[:, None], -np.inf) if _reduces(layer) else None
    match layer:
        case pt.Propagate() if w is None:
            return matrix @ x
        case pt.Propagate():
            return into.T @ (out_of @ x * _sites(w).repeat(x.shape[2] // _sites(w).shape[2], 2))
        case pt.Gather():
            return (out_of if layer.end == "source" else into) @ x
        case pt.Aggregate(reduce="max"):
            # Under jit, max's own derivative compares values that may be rounded differently.
            wins = jax.nn.softmax(1e9 * jnp.maximum(jax.lax.stop_gradient(own), -1e9), 2)
            return jnp.where(degrees > 0, (wins * x[:, None]).sum(2), 0)
        case pt.Aggregate():
            return into.T @ x / (np.maximum(degrees, 1) if layer.reduce == "mean" else 1)
    return jax.nn.softmax(own[:, rows], 2)[:, np.arange(len(rows)), np.arange(len(rows))]


def _reduces(layer):
    return isinstance(layer, pt.Aggregate | pt.EdgeSoftmax)


class Cell(NamedTuple):
    """In the place of a Scan's mask."""

    steps: list[Step]
    given: list[str]  # the cell's input for each of the Scan's values
    inputs: list[str]
    outputs: dict[str, str]


def _scan(layer, cell, shapes, weights, sources, training, batch):
    given, found = dict(zip(cell.given, sources, strict=True)), []
    state = {k: jnp.zeros((batch, *shapes[k])) for k in cell.outputs.keys() & cell.inputs}
    for t in range(layer.steps):
        now = {k: x if x.shape[1:] == shapes[k] else x[:, t] for k, x in given.items()}
        now = state | now | (state if t else {})
        values = forward(cell.steps, shapes, weights, now, training)
        found.append({key: values[name] for key, name in cell.outputs.items()})
        state = {key: found[-1][key] for key in state}
    stacked = {key: jnp.stack([each[key] for each in found], 1) for key in cell.outputs}
    return stacked if layer.return_sequences else found[-1]


def _repeated(sources):
    """Vectors beside values on sites, for each site."""
    grid = max((x.shape[1:-1] for x in sources), key=len)
    return [
        x if x.ndim > 2 else jnp.tile(x.reshape(len(x), *[1] * len(grid), -1), (1, *grid, 1))
        for x in sources
    ]


def _as_in_flax(layer, w, x):
    match layer:
        case pt.Upsample():
            factors = 1, *np.broadcast_to(layer.factor, x.ndim - 2), 1
            return jax.image.resize(x, np.multiply(x.shape, factors), layer.method)
        case pt.GroupNorm():
            module = linen.GroupNorm(layer.num_groups, epsilon=layer.epsilon)
        case pt.ConvTranspose():
            sizes = np.broadcast_to(layer.kernel_size, x.ndim - 2).tolist()
            options = {k: getattr(layer, k) for k in ("strides", "padding", "use_bias")}
            module = linen.ConvTranspose(layer.features, sizes, **options)
    return module.apply({"params": w}, x)


def forward(steps, shapes, weights, inputs, training):
    """Every value, by name."""
    values, by_name = dict(inputs), {step.layer.name: step for step in steps}
    for name, step in by_name.items():
        layer, w, sources = step.layer, weights.get(name, {}), [values[n] for n in step.inputs]
        x, batch = next(iter(sources), None), len(next(iter(inputs.values())))
        if isinstance(layer, pt.Add | pt.Multiply | pt.Concat | pt.Map):
            x, *_ = sources = _repeated(sources)
        if getattr(layer, "tied_to", None) and not isinstance(layer, pt.LocalTranspose):
            w = weights[layer.tied_to]
        match layer:
            case pt.Scan():
                results = _scan(layer, step.mask, shapes, weights, sources, training, batch)
                values |= {f"{name}.{key}": y for key, y in results.items()}
                continue
            case pt.Constant():
                y = jnp.asarray(step.mask, float)[None].repeat(batch, 0)
            case pt.Parameter():
                y = (w["value"] if step.mask is None else w["value"][step.mask])[None].repeat(
                    batch, 0
                )
            case pt.Propagate() | pt.Gather() | pt.Aggregate() | pt.EdgeSoftmax():
                y = _on_graph(layer, step.mask, *sources).reshape(batch, *shapes[name])
            case pt.Linear():
                y = x @ w["kernel"] + w.get("bias", 0)
            case pt.Multiply():
                y = x * sources[1]
            case pt.Map():
                y = jax.vmap(jax.vmap(layer.function))(*map(_sites, sources))
                y = y.reshape(batch, *shapes[name])
            case pt.Local() | pt.Conv() | pt.MaxPool() | pt.AvgPool() | pt.L2Pool():
                y = _window(layer, w, x)
            case pt.LocalTranspose(tied_to=None):
                options = {k: getattr(layer, k) for k in ("strides", "padding", "kernel_dilation")}
                local = pt.Local(x.shape[-1], layer.kernel_size, **options)
                y = _transposed(local, w["kernel"], shapes[name], x) + w.get("bias", 0)
            case pt.LocalTranspose(tied_to=tied):
                local, (source,), _ = by_name[tied]
                y = _transposed(local, weights[tied]["kernel"], shapes[source], x)
                y += w.get("bias", 0)
            case pt.Sparse():
                y = _sparse(step.mask, w, x)
            case pt.Dense():
                y = x.reshape(len(x), -1) @ w["kernel"] + w.get("bias", 0)
            case pt.LocalContrastNorm():
                y = _contrast(layer, x)
            case pt.LayerNorm() | pt.BatchNorm():
                y = _norm(layer, w, x, training)
            case pt.Custom():
                y = _attend(step, w, x)
            case pt.Rescale():
                y = x * layer.scale + layer.offset
            case pt.Add():
                y = sum(sources)
            case pt.Concat():
                y = jnp.concatenate(sources, -1)
            case pt.Upsample() | pt.GroupNorm() | pt.ConvTranspose():
                y = _as_in_flax(layer, w, x)
            case pt.GlobalPool():
                y = getattr(jnp, layer.reduce)(_sites(x), 1)
            case pt.Reshape():
                y = x.reshape(len(x), *layer.shape)
            case pt.Flatten():
                y = x.reshape(len(x), -1)
            case pt.Activation():
                y = x
            case pt.Dropout() if not training or not layer.rate:
                y = x
            case _:
                raise NotImplementedError(layer)
        activation = getattr(layer, "activation", None)
        values[name] = getattr(jax.nn, activation)(y) if activation else y
    return values


def output_and_gradients(steps, shapes, weights, inputs, dy, training):
    """The values that `dy` names, and the gradients of the inputs and of the trained weights."""

    def outputs(weights, inputs):
        values = forward(steps, shapes, weights, inputs, training)
        return {name: values[name] for name in dy}

    @jax.jit
    def run(weights, inputs, dy):
        y, backward = jax.vjp(outputs, weights, inputs)
        dw, dx = backward(dy)
        trained = {n: {k: o[k] for k in o.keys() - {"mean", "var"}} for n, o in dw.items()}
        return y, dx, trained

    with jax.enable_x64(), jax.numpy_rank_promotion("allow"):
        arguments = jax.tree.map(lambda a: np.asarray(a, np.float64), (weights, inputs, dy))
        return jax.tree.map(np.asarray, run(*arguments))


def assert_agrees(found, expected):
    def check(path, found, expected):
        # A bias before a normalisation has no gradient, so no scale is taken to be below 1.
        tolerance = 1e-4 * np.abs(expected).max(initial=1)
        np.testing.assert_allclose(found, expected, 0, tolerance, err_msg=str(path))
        assert found.shape == expected.shape

    jax.tree.map_with_path(check, found, expected)
