"""A Keras model's saved description as one list of layers, with nested models written out."""

import json
import re
from collections import Counter
from typing import Any, NamedTuple

from partition.errors import UsageError

Config = dict[str, Any]


class KerasLayer(NamedTuple):
    kind: str
    config: Config  # with the name "outer/inner" for a layer of a nested model
    sources: list[str]
    # The models that it lies in, and itself: each one's name, and its group in Keras 3's files.
    path: tuple[tuple[str, str], ...] = ()


def flattened(description: Config) -> tuple[list[KerasLayer], list[str], list[str]]:
    """The layers, each after those that it reads; and the names of the inputs and outputs."""
    _check_calls(description)
    layers: list[KerasLayer] = []
    inputs, outputs = _expand(description, (), None, layers)
    return layers, inputs, outputs


def described_layers(description: Config | None) -> dict[str, KerasLayer]:
    """By name, also of a model that cannot be imported whole. A subclassed one describes none."""
    layers: list[KerasLayer] = []
    if description and _is_model(description):
        _expand(description, (), None, layers)
    return {layer.config["name"]: layer for layer in layers}


def _is_model(entry: Config) -> bool:
    return entry["class_name"] == "Sequential" or "input_layers" in entry["config"]


def _is_frozen(model: Config) -> bool:
    return isinstance(config := model["config"], dict) and config.get("trainable") is False


def _entries(model: Config) -> list[Config]:
    return config if isinstance(config := model["config"], list) else config["layers"]


def _expand(
    description: Config, path: Any, given: list[str] | None, layers: list[KerasLayer]
) -> tuple[list[str], list[str]]:
    """Adds a model's layers. A nested one is `given` its inputs."""
    entries, inputs, outputs = _wired(description)
    results = {name: [value] for name, value in zip(inputs, given or [], strict=False)}
    seen = Counter[str]()

    def named(reference: tuple[str, int]) -> str:
        """Only a nested model's tensors are told apart. A shared layer may read a later one."""
        tensors = results.get(reference[0], [reference[0]])
        return tensors[min(reference[1], len(tensors) - 1)]

    for entry, reads in entries:
        name, word = entry["config"]["name"], snake_case(entry["class_name"])
        own = (*path, (name, f"{word}_{seen[word]}" if seen[word] else word))
        seen[word] += 1
        if name in results:
            continue
        sources = [*map(named, reads)]
        if _is_frozen(description) and isinstance(entry["config"], dict):
            entry = entry | {"config": entry["config"] | {"trainable": False}}
        if _is_model(entry):
            results[name] = _expand(entry, own, sources, layers)[1]
        else:
            results[name] = [full := "/".join(name for name, _ in own)]
            layers.append(
                KerasLayer(entry["class_name"], entry["config"] | {"name": full}, sources, own)
            )
    return inputs, [*map(named, outputs)]


def snake_case(kind: str) -> str:
    """As Keras spells a class: "conv2d", "batch_normalization"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", kind).lower()


def _wired(description: Config) -> tuple[list[Any], list[str], list[Any]]:
    """Each entry with the tensors that it reads; and the model's inputs and output tensors."""
    config, entries = description["config"], _entries(description)
    if description["class_name"] != "Sequential":
        inputs = [name for name, _ in _tensors(config["input_layers"])]
        wired = [(entry, _tensors(entry["inbound_nodes"])) for entry in entries]
        return wired, inputs, _tensors(config["output_layers"])
    if entries[0]["class_name"] == "InputLayer":
        shape, entries = entries[0]["config"], entries[1:]
    else:  # older files, and models that were built by their first call
        built = None if isinstance(config, list) else config.get("build_input_shape")
        shape = {"batch_input_shape": entries[0]["config"].get("batch_input_shape") or built}
    names = [entry["config"]["name"] for entry in entries]
    start = "x" if "x" not in names else "x_input"
    first = {"class_name": "InputLayer", "config": shape | {"name": start}}
    reads = [[], *([(name, 0)] for name in [start, *names])]
    return [*zip([first, *entries], reads, strict=False)], [start], [(names[-1], 0)]


def _check_calls(model: Config) -> None:
    if not _is_model(model):
        raise UsageError(
            f"it holds a {model['class_name']}, a class of its author's own; write the model with "
            "partition's layers and pass it as model="
        )
    for entry in _entries(model):
        if '"training": true' in json.dumps(calls := entry.get("inbound_nodes", [])):
            raise UsageError(
                f"layer {entry['name']!r} is called with training=True, but here all layers "
                "follow the network's mode; leave that argument out in Keras"
            )
        if len(calls) > 1:
            raise UsageError(
                f"layer {entry['name']!r} is used {len(calls)} times, and layers cannot share "
                "weights here; give each use its own layer"
            )
        if _is_model(entry):
            _check_calls(entry)


def _tensors(references: Any) -> list[tuple[str, int]]:
    """The layer and tensor of entries `[name, node, tensor]`, however deeply those are nested."""
    if isinstance(references, dict):
        return _tensors(list(references.values()))
    if not isinstance(references, list):
        return []
    if list(map(type, references[:3])) == [str, int, int]:
        return [(references[0], references[2])]
    return [tensor for entry in references for tensor in _tensors(entry)]
