"""Turns an optimiser's state from a checkpoint of format 1 or 2 into Optax's on `get_weights()`.

Those formats could hold a state of the weights as the devices store them, or one for each of
Downpour's shards, end to end.
"""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from partition.errors import UsageError
from partition.runtime.weights.layouts import Replicated
from partition.storage import LazyArrays
from partition.training.optimizer.adapters import Adapters

_FACTORED = "v_row", "v_col", "v"  # Adafactor's means of squared gradients


def migrated(
    saved: LazyArrays, fresh: LazyArrays, adapters: Adapters, settings: Mapping[str, Any]
) -> LazyArrays:
    """`fresh` is the state of a new run, and `settings` are those of the saved one."""
    if any(name.startswith(".public") for name in saved):
        return {name.removeprefix(".public"): read for name, read in saved.items()}
    if saved.keys() != fresh.keys() and saved.keys() != adapters.stored_names():
        return saved  # of another optimiser, which is refused
    state = saved | {name: x.copy for name, x in _refactored(saved, fresh, adapters, settings)}
    lost = [*fresh.keys() - state.keys()]
    for name in sorted(fresh.keys() & state.keys()):
        old, shape = state[name](), fresh[name]().shape
        if not shape and old.shape == (settings.get("devices"),):
            # A number for one weight is a squared norm, as NovoGrad's, of which each had a share.
            state[name] = np.asarray(old.sum() if name.endswith("']") else old.max()).copy
        elif old.shape != shape:
            lost.append(name)
    if lost:
        logging.getLogger("partition").warning(
            "The checkpoint's optimiser worked on the weights as the devices store them, and kept "
            "nothing that stands for %s. That starts anew, and the rest of its state is kept.",
            ", ".join(sorted(lost)),
        )
    return {name: fresh[name] if name in lost else state[name] for name in fresh}


def _refactored(
    saved: LazyArrays, fresh: LazyArrays, adapters: Adapters, settings: Mapping[str, Any]
) -> Iterator[tuple[str, np.ndarray]]:
    """Adafactor's estimate for each value is put in the public order, and factored again."""
    for layer, own in adapters.layouts.items():
        for weight, layout in own.items():
            key = f"[{layer!r}][{weight!r}]"
            for row in (x for x in saved.keys() & fresh.keys() if x.endswith(f".v_row{key}")):
                names = [f"{row.removesuffix(f'v_row{key}')}{field}{key}" for field in _FACTORED]
                (*factors, squares), new = ([x[name]() for name in names] for x in (saved, fresh))
                if squares.shape != layout.shape and isinstance(layout, Replicated):
                    # The shards that did not have the weight added zeros.
                    pairs = zip(factors, new, strict=False)
                    new[:2] = (np.resize(old[old > 0], x.shape) for old, x in pairs)
                else:
                    if squares.shape != layout.shape:
                        squares = _unfactored(layout, *factors, settings=settings)
                    if new[2].shape == layout.shape:
                        new[2] = squares
                    else:
                        second, largest = np.argsort(layout.shape)[-2:]
                        new[:2] = squares.mean(largest), squares.mean(second)
                yield from zip(names, new, strict=True)


def _unfactored(layout: Any, *factors: np.ndarray, settings: Mapping[str, Any]) -> np.ndarray:
    now = layout.whole_shape[0] // layout.leaf_shape[0]
    if (devices := settings.get("devices", now)) != now:
        raise UsageError(
            f"resume: the checkpoint holds the optimiser's state as {devices} devices stored it; "
            f"resume it once with devices={devices}, and after that on any"
        )
    shards = devices if settings.get("strategy") == "downpour" else 1
    shape = layout.whole_shape[0] // shards, *layout.whole_shape[1:]
    second, largest = np.argsort(shape)[-2:]
    rows, columns = (
        np.resize(x, (shards, shape[axis])).astype(float)
        for x, axis in zip(factors, (second, largest), strict=True)
    )
    rows /= np.maximum(rows.mean(1, keepdims=True), np.finfo(float).tiny)
    squares = np.expand_dims(rows, 1 + largest) * np.expand_dims(columns, 1 + second)
    return np.asarray(layout.to_public(squares.reshape(layout.whole_shape).astype(np.float32)))
