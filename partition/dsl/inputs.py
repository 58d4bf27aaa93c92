"""Checks that arrays fit a model, as its inputs or its weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from partition.dsl.listed import read_graphs, read_rows
from partition.errors import UsageError, check_name
from partition.ir.dataflow import Dataflow
from partition.ir.nodes import Node

Weights = dict[str, dict[str, np.ndarray]]


def name_inputs(flow: Dataflow, x: Any) -> dict[str, Any]:
    """One array, or a dict of them, as a dict by input name. Each is checked, and not yet read.

    Other keys are ignored, so that a loss can pass on its whole batch.
    """
    names = [*flow.graphs, *(node.name for node in flow.inputs)]
    if not isinstance(x, Mapping) or is_sparse(x):
        if len(names) > 1:
            raise UsageError(f"the model has the inputs {names}; give a dict with those keys")
        x = {names[0]: x}
    if missing := [name for name in names if name not in x]:
        raise UsageError(
            f"input {missing[0]!r} is missing from {list(x)}; give a dict with the keys {names}"
        )
    # In a training step, the graphs and the values on them are packed already.
    packed = {name: x[name] for name in flow.graphs if hasattr(x[name], "on_device")}
    arrays = packed or {k: read_graphs(y, x[k], f"input {k!r}") for k, y in flow.graphs.items()}
    for node in flow.inputs:
        place, given = f"input {node.name!r}", x[node.name]
        if node.on and packed:
            given = conform(node, given, place)
            if len(given) != (rows := packed[node.on.graph.name].rows(node.on.connections)):
                raise UsageError(
                    f"{place} has shape {given.shape}, but a value on {node.on} has {rows} rows in "
                    "this batch; keep the rows of the batch's own array"
                )
        elif node.on:
            given = read_rows(node.on, arrays[node.on.graph.name], given, place)
            given = replace(given, values=conform(node, given.values, place))
        arrays = arrays | {node.name: given if node.on else _checked(node, given, place)}
    on_graphs = {node.name for node in flow.inputs if node.on}
    lengths = {name: length(array) for name, array in arrays.items() if name not in on_graphs}
    if len(set(lengths.values())) > 1:
        raise UsageError(f"the inputs have the lengths {lengths}; give equally many examples")
    return arrays


def length(array: Any) -> int:
    return array.shape[0] if is_sparse(array) else len(array)


def for_device(x: np.ndarray) -> np.ndarray:
    """Small types stay small until they reach the device. JAX would wrap 64-bit integers."""
    return x if x.dtype.itemsize <= 4 and x.dtype.isnative else x.astype(np.float32)


def conform(node: Node, array: Any, place: str) -> Any:
    """`array` as `(batch, *node.shape)`. A missing last axis of size 1 is added."""
    if node.on:
        return _conform_rows(node, array, place)
    array = _checked(node, array, place)
    return array if array.shape[1:] == node.shape else array[..., None]


def _conform_rows(node: Node, array: Any, place: str) -> Any:
    """The rows of several examples, as `(rows, features)`."""
    if not np.can_cast(array.dtype, np.longdouble):
        raise UsageError(f"{place} has the type {array.dtype}; give real numbers")
    if len(array) and (node.features,) not in (array.shape[1:], (*array.shape[1:], 1)):
        raise UsageError(
            f"{place} has rows of shape {array.shape[1:]}, but the model takes {node.features} "
            "features; give each example as (rows, features)"
        )
    return array.reshape(len(array), node.features)


def _checked(node: Node, array: Any, place: str) -> Any:
    if not hasattr(array, "dtype"):
        array = np.asarray(array)
    if is_sparse(array) and not node.sparse:
        raise UsageError(
            f"{place} is a sparse matrix; give its toarray(), or make the model's input "
            "pt.Input((n,), sparse=True)"
        )
    if not np.can_cast(array.dtype, np.longdouble):
        raise UsageError(f"{place} has the type {array.dtype}; give real numbers")
    shape = tuple(array.shape)
    if node.sparse and shape[1:] == node.shape:
        return _as_rows(array, place)
    if shape and node.shape in (shape[1:], (*shape[1:], 1)) and not node.sparse:
        return array
    if shape == node.shape or (*shape, 1) == node.shape:
        fix = "add a batch axis with x[None]"
    elif (*shape[2:], *shape[1:2]) == node.shape:
        fix = "move the features last with np.moveaxis(x, 1, -1)"
    else:
        fix = "reshape the data, or change the model's input shape"
    expected = ", ".join(map(str, node.shape))
    raise UsageError(f"{place} has shape {shape}, but the model takes (batch, {expected}); {fix}")


def is_sparse(array: Any) -> bool:
    return hasattr(array, "tocsr")


def by_rows(matrix: Any) -> Any:
    """In CSR format. Converting adds up repeated entries, which would overflow a small type."""
    if matrix.format == "coo" and matrix.dtype.kind in "biu":
        matrix = type(matrix)((matrix.data.astype(np.float32), matrix.coords), matrix.shape)
    return matrix.tocsr()


def _as_rows(array: Any, place: str) -> Any:
    """In SciPy's CSR format, unless a training step has compacted it."""
    from scipy import sparse

    if hasattr(array, "ids") or isinstance(array, sparse.csr_array):
        return array
    try:
        return sparse.csr_array(
            by_rows(array) if is_sparse(array) else np.asarray(array, np.float32)
        )
    except TypeError as error:
        raise UsageError(
            f"{place} is sparse, so it cannot be computed under jit; give a SciPy matrix as it is"
        ) from error


def check_ids(x: Any, place: str, examples: np.ndarray | None = None) -> None:
    """SciPy checks no id of a matrix that is made from its three arrays."""
    ids, count = x.indices[: x.nnz], x.shape[1]
    if len(ids) and not 0 <= ids.min() <= ids.max() < count:
        entry = ((ids < 0) | (ids >= count)).argmax()
        row = np.searchsorted(x.indptr, entry, "right") - 1
        raise UsageError(
            f"{place} has the id {ids[entry]} in example "
            f"{row if examples is None else examples[row]}; ids go from 0 to {count - 1}, so drop "
            "it, or give the model a wider input"
        )


def check_weights(place: str, flow: Dataflow, weights: Any) -> Weights:
    """Some or all of a model's weights, `{layer: {name: array}}`, as NumPy arrays."""
    if not isinstance(weights, Mapping):
        raise UsageError(
            f"{place} got a {type(weights).__name__}; give a dict by layer, as from "
            "Network.get_weights()"
        )
    known = {node.name: node.weights for node in flow.layers if node.weights}
    checked: Weights = {}
    for layer, arrays in weights.items():
        check_name(f"{place}: layers with weights", layer, known)
        shapes = known[layer]
        if not isinstance(arrays, Mapping):
            raise UsageError(f"{place}: layer {layer!r} needs a dict with {list(shapes)}")
        checked[layer] = {name: np.asarray(array) for name, array in arrays.items()}
        for name, array in checked[layer].items():
            check_name(f"{place}: layer {layer!r}", name, shapes)
            if array.shape != shapes[name] or not np.can_cast(array.dtype, np.longdouble):
                raise UsageError(
                    f"{place}: the {name} of layer {layer!r} is {array.dtype} of shape "
                    f"{array.shape}; give real numbers of shape {shapes[name]}"
                )
    return checked
