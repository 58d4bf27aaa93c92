"""Operations that are read as other ones, which can be split. Each rule gives a function of the
operands, or None to leave the operation as it is."""

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from partition.tracing.reading.code import Equation
from partition.tracing.reading.folding import Folder

Rewrite = Callable[..., Any] | None

COMBINE: dict[str, Callable[..., Any]] = {
    "scatter": lambda _, new: new,
    "scatter-add": jnp.add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
    "scatter-max": jnp.maximum,
    "scatter-min": jnp.minimum,
}
_IDENTITIES = {"sharding_constraint", "device_put", "name", "stop_gradient", "copy"}
# JAX's own definition of each of these is ordinary JAX code.
_DEFINED = {"custom_linear_solve", "bcoo_dot_general_sampled", "bcoo_extract", "bcoo_transpose"}


def rewritten(e: Equation, fold: Folder) -> Rewrite:
    p = e.params
    if e.name in _IDENTITIES:
        return lambda *xs: xs
    if e.name in _DEFINED:
        return partial(e.primitive.impl, **p)
    if e.name == "call_hi_primitive":  # which newer versions of JAX expand only when they compile
        return partial(e.primitive.to_lojax, **p)
    match e.name.replace("_", "-"):
        case "concatenate" if not all(x.size for x in e.inputs):
            return lambda *xs: lax.concatenate([x for x in xs if x.size], p["dimension"])
        case "reduce-sum" if not e.inputs[0].size:
            return lambda x: jnp.zeros(e.outputs[0].shape, x.dtype)
        case "split":
            bounds = [*pairwise(accumulate(p["sizes"], initial=0))]
            return lambda x: [lax.slice_in_dim(x, *each, axis=p["axis"]) for each in bounds]
        case "stack":
            axis = p["axis"]
            return lambda *xs: lax.concatenate([lax.expand_dims(x, [axis]) for x in xs], axis)
        case "unstack":
            count = len(e.outputs)
            return lambda x: [lax.index_in_dim(x, i, p["axis"], False) for i in range(count)]
        case "tile":
            return partial(_tile, p["reps"])
        case "reshape" if p["dimensions"] is not None:
            return lambda x: x.transpose(p["dimensions"]).reshape(p["new_sizes"])
        case "dynamic-slice" if e.inputs[0].shape:
            return partial(_dynamic_slice, p["slice_sizes"])
        case "dynamic-update-slice" if e.inputs[0].shape:
            return _dynamic_update
        case "bcoo-dot-general" if len(e.inputs[0].shape) == 1:
            return partial(_sparse_product, e)
        case "bcsr-dot-general" if len(e.inputs[0].shape) == 1:
            return partial(_compressed_product, e)
        case "random-bits":
            return _random_bits(e)
        case name if name == "gather" or (name in COMBINE and not applies_function(e)):
            return _one_window(e, fold)
    return None


def applies_function(e: Equation) -> bool:
    """Whether a scatter is that of `x.at[i].apply`."""
    return e.name == "scatter" and e.params["update_jaxpr"] is not None


def _tile(counts: tuple[int, ...], x: Any) -> Any:
    apart = [n for pair in zip(counts, x.shape, strict=True) for n in pair]
    repeated = lax.broadcast_in_dim(x, apart, range(1, len(apart), 2))
    return repeated.reshape(np.multiply(counts, x.shape))


def _dynamic_slice(sizes: tuple[int, ...], x: Any, *starts: Any) -> Any:
    axes = tuple(range(x.ndim))
    numbers = lax.GatherDimensionNumbers(axes, (), axes)
    return lax.gather(x, jnp.stack(starts), numbers, sizes, mode="clip")


def _dynamic_update(x: Any, update: Any, *starts: Any) -> Any:
    axes = tuple(range(x.ndim))
    numbers = lax.ScatterDimensionNumbers(axes, (), axes)
    return lax.scatter(x, jnp.stack(starts), update, numbers, mode="clip", unique_indices=True)


def _sparse_product(e: Equation, values: Any, indices: Any, x: Any) -> Any:
    (summed, read), (batch, paired) = e.params["dimension_numbers"]
    (y,), shape = e.outputs, e.params["lhs_spinfo"].shape
    kept = [*batch, *(a for a in range(len(shape)) if a not in (*summed, *batch))]
    x = jnp.moveaxis(x.astype(y.dtype), [*read, *paired], range(len(read) + len(paired)))
    rows = x.at[*(indices[:, a] for a in (*summed, *batch))].get(mode="fill", fill_value=0)
    rows = rows if summed or batch else lax.broadcast(x, values.shape)
    terms = lax.broadcast_in_dim(values.astype(y.dtype), rows.shape, [0]) * rows
    if not kept:
        return terms.sum(0, y.dtype)
    return jnp.zeros(y.shape, y.dtype).at[*(indices[:, a] for a in kept)].add(terms, mode="drop")


def _compressed_product(e: Equation, values: Any, columns: Any, starts: Any, x: Any) -> Any:
    rows = jnp.zeros_like(columns).at[starts].add(1, mode="drop").cumsum() - 1
    return _sparse_product(e, values, jnp.stack([rows, columns], 1), x)


def _one_window(e: Equation, fold: Folder) -> Rewrite:
    """A gather or a scatter at one constant place, as in `u.at[1:-1].add(v)`."""
    x, indices, *update = e.inputs
    if len(indices.shape) > 1 or indices.origin != 0 or not all(y.size for y in e.values):
        return None
    numbers, mode = e.params["dimension_numbers"], e.params["mode"].name
    if update:
        lengths = iter(update[0].shape)
        sizes = [1 if a in numbers[1] else next(lengths) for a in range(len(x.shape))]
    else:
        sizes = e.params["slice_sizes"]
    starts = np.zeros(len(x.shape), np.int64)
    starts[[*numbers[2]]] = fold(indices)
    inside = np.clip(starts, 0, np.subtract(x.shape, sizes))
    if (inside != starts).any() and mode != "CLIP":
        return None
    low, high = inside.tolist(), (inside + sizes).tolist()
    if not update:
        return lambda x, _: lax.squeeze(lax.slice(x, low, high), numbers[1])

    def scatter(x: Any, _: Any, update: Any) -> Any:
        spans = [*zip(low, high, x.shape, strict=True)]
        places = (lax.broadcasted_iota(jnp.int32, x.shape, a) for a in range(x.ndim))
        within = [(i >= a) & (i < b) for i, (a, b, _) in zip(places, spans, strict=True)]
        widths = [(a, n - b, 0) for a, b, n in spans]
        padded = lax.pad(lax.expand_dims(update, numbers[1]), np.zeros((), x.dtype), widths)
        combined = COMBINE[e.name.replace("_", "-")](x, padded)
        return lax.select(reduce(jnp.logical_and, within), combined, x)

    return scatter


def _random_bits(e: Equation) -> Rewrite:
    """Threefry's numbers are a function of the key and of each one's place in the array."""
    shape, width, whole = e.params["shape"], e.params["bit_width"], e.outputs[0].shape
    usual = str(e.inputs[0].dtype) == "key<fry>" and jax.config.values["jax_threefry_partitionable"]
    if not (usual and shape and 0 < math.prod(shape) < 2**32):
        return None

    def bits(key: Any) -> Any:
        data, place = jax.random.key_data(key), jnp.zeros(whole, jnp.uint32)
        for axis, length in enumerate(shape, key.ndim):
            place = place * np.uint32(length) + lax.broadcasted_iota(jnp.uint32, whole, axis)
        halves = (lax.broadcast_in_dim(data[..., i], whole, range(key.ndim)) for i in range(2))
        high, low = threefry2x32_p.bind(*halves, jnp.zeros_like(place), place)
        dtype = e.outputs[0].dtype
        if width == 64:
            return (high.astype(dtype) << 32) | low.astype(dtype)
        return (high ^ low).astype(dtype)

    return bits
