"""Finds a layer's arrays in either of the two ways in which Keras lays out an HDF5 file."""

import re
from typing import Any

import numpy as np

from partition.dsl import BatchNorm, Conv, ConvTranspose, Dense, GroupNorm, LayerNorm, Local, Model
from partition.errors import UsageError, check_name
from partition.interop.keras_graphs import KerasLayer
from partition.ir.dataflow import LayerNode

Arrays = dict[str, np.ndarray]
Layers = dict[str, KerasLayer]  # none for a file of weights alone

_NO_LAYERS = re.compile(r"vars|optimizer|_?(compiled?_)?(metrics\w*|loss(_tracker)?)")
_GROUPS = {
    BatchNorm: "batch_normalization",
    Conv: r"conv\dd",
    ConvTranspose: r"conv\dd_transpose",
    Dense: "dense",
    GroupNorm: "group_normalization",
    LayerNorm: "layer_normalization",
    Local: r"locally_connected\dd",
}


def by_name(root: Any, layers: Layers, node: LayerNode) -> Arrays:
    """In an `.h5` file, each outermost layer lists the paths of its arrays, as "fc/kernel:0"."""
    outermost, (outer, _, inner) = _listed(root, "layer_names"), node.name.partition("/")
    names = [outer, inner] if node.name not in outermost and outer in outermost else [node.name]
    names = [name for name, _ in layers[node.name].path] if layers else names
    check_name("the file's layers", names[0], outermost)
    paths = _listed(group := root[names[0]], "weight_names")
    if len(names) > 1:  # those of a whole nested model
        inside = [x.path[-1][0] for x in layers.values() if x.path[1:] and x.path[0][0] == names[0]]
        inside.append(names[-1])

        def owner(path: str) -> str | None:
            folder = f"/{path}".rpartition("/")[0]
            return max((x for x in inside if folder.endswith(f"/{x}")), key=len, default=None)

        paths = [path for path in paths if owner(path) == names[-1]]
    arrays = {re.sub(r"^.*/|:\d+$", "", path): group[path] for path in paths}
    if len(arrays) < len(paths):
        raise UsageError(f"the file has the weights {paths} for it; give each layer its own name")
    return {name: np.asarray(array, np.float32) for name, array in arrays.items()}


def _listed(group: Any, attribute: str) -> list[str]:
    """Keras divides a long list among numbered attributes."""
    keys = [attribute, *(f"{attribute}{number}" for number in range(len(group.attrs)))]
    names = [name for key in keys for name in group.attrs.get(key, ())]
    return [name.decode() if isinstance(name, bytes) else str(name) for name in names]


def by_position(root: Any, layers: Layers, model: Model, node: LayerNode) -> Arrays:
    """In `.keras` and `.weights.h5` files, layers go by class and number, and arrays by number."""
    names = sorted(node.weights, key=node.running.__contains__)  # Keras has statistics last
    if layers:
        group, layer = root, layers[node.name]
        for _, word in layer.path:
            group = _members(group)[word]
        if isinstance(node.layer, BatchNorm | GroupNorm):
            wanted = {"scale": layer.config.get("scale"), "bias": layer.config.get("center")}
            names = [name for name in names if wanted.get(name) is not False]
    else:
        group = _undescribed(_leaves(root), model, node)
    if len(arrays := group["vars"]) != len(names):
        raise UsageError(
            f"the file has {len(arrays)} arrays for it, but the layer needs {names}; give it the "
            "options that it had in Keras, or save a whole .keras file, which records them"
        )
    return {name: np.asarray(arrays[str(i)], np.float32) for i, name in enumerate(names)}


def _members(group: Any) -> Any:
    return group.get("layers", group.get("_layer_checkpoint_dependencies", {}))


def _leaves(group: Any, prefix: str = "") -> list[tuple[str, Any]]:
    """The group of each layer with weights, after the name that Keras recorded, or else "?"."""
    leaves: list[tuple[str, Any]] = []
    for key, member in group.items():
        if "vars" in member and not _NO_LAYERS.fullmatch(key):
            name = prefix + member["vars"].attrs.get("name", "?")
            leaves += [(name, member)] * bool(len(member["vars"])) + _leaves(member, f"{name}/")
        elif not _NO_LAYERS.fullmatch(key):
            leaves += _leaves(member, prefix)
    return leaves


def _undescribed(leaves: list[tuple[str, Any]], model: Model, node: LayerNode) -> Any:
    """By name if the file has names. Otherwise by its place among the layers of its class."""
    if not any(name.endswith("?") for name, _ in leaves):
        check_name("the file's layers", node.name, dict(leaves))
        return dict(leaves)[node.name]
    pattern = re.compile(rf".*/{_GROUPS.get(type(node.layer))}(?:_(\d+))?")
    theirs = {group.name: x for _, group in leaves if (x := pattern.fullmatch(group.name))}
    ours = [x.name for x in model.dataflow.layers if type(x.layer) is type(node.layer)]
    reads = [name for x in model.dataflow.layers for name in x.inputs]
    chain = len(reads) == len(set(reads)) == len(model.dataflow.layers)
    # A nested model counts its layers anew, and a subclass keeps some under its attributes' names.
    flat = all(re.fullmatch(r"/(layers|_layer_\w+)/\w+", group.name) for _, group in leaves)
    if len(ours) != len(theirs) or not flat or not (chain or len(ours) == 1):
        raise UsageError(
            f"the file has no names, so layers go by their order. That needs a chain with as many "
            f"of a class on both sides ({len(theirs)} there, and {ours} here), and no nested or "
            "subclassed model; save it in Keras with model.save_weights('weights.h5'), or whole"
        )
    path = sorted(theirs, key=lambda path: int(theirs[path][1] or 0))[ours.index(node.name)]
    return next(group for _, group in leaves if group.name == path)
