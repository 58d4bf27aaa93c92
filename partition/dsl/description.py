"""A model as JSON, and back. No code is saved: a user's function is recorded by name and behaviour.

A matrix or an array is given in full where it first appears, and later by its digest.
"""

import base64
import json
from dataclasses import MISSING, fields
from functools import partial
from itertools import zip_longest
from typing import Any, NoReturn

import numpy as np

from partition.dsl import edges, layers
from partition.dsl.arguments import ACTIVATIONS, JaxFunction
from partition.dsl.behaviour import behaviour, difference, trials
from partition.dsl.building import WINDOW_SIZES, Replay
from partition.dsl.calls import AmbiguousError, Input, kind
from partition.dsl.models import Model, with_outputs
from partition.dsl.weights import Weight
from partition.errors import UsageError, check_name
from partition.ir.arrays import Data
from partition.ir.connectivity import Changing, Edges, On

_LAYERS = {kind(layer): layer for layer in vars(layers).values() if isinstance(layer, type)}


def describe(model: Model) -> dict[str, Any]:
    description = _structure(model)
    for node, entry in zip(model.dataflow.layers, description["layers"], strict=True):
        for argument, trial in trials(node).items():
            entry["arguments"][argument]["behaviour"] = behaviour(trial)
    return description


def _structure(model: Model) -> dict[str, Any]:
    flow = model.dataflow
    description = {
        "inputs": [
            {"name": node.name, "shape": node.shape}
            | ({"sparse": True} if node.sparse else {})
            | (node.on._asdict() if node.on else {})
            for node in flow.inputs
        ],
        "layers": [
            {
                "type": kind(type(node.layer)),
                "inputs": node.inputs,
                "arguments": {f.name: getattr(node.layer, f.name) for f in fields(node.layer)},
            }
            for node in flow.layers
        ],
        "outputs": flow.outputs,
    }
    description |= {} if model.numbering is None else {"numbering": model.numbering}
    description |= {"site_names": model._site_names} if model._site_names else {}
    description |= {"frozen": model.frozen} if model.frozen else {}
    return json.loads(json.dumps(description, default=partial(_describe_argument, set())))


def _text(array: np.ndarray) -> str:
    return base64.b64encode(array.data).decode()


def _describe_argument(given: set[Any], value: Any) -> dict[str, Any]:
    if isinstance(value, Weight):  # without its initialiser, which changes no result
        return {"shape": value.shape, "per": value.per}
    if isinstance(value, edges.Weighted):
        return {"edges": value.edges, "values": value.values}
    if isinstance(value, Edges | Data):
        brief = {"matrix" if isinstance(value, Edges) else "array": repr(value)}
        if value in given:
            return brief
        given.add(value)
        if isinstance(value, Data):
            whole = value.array.dtype.kind == "i"
            return brief | {"shape": value.shape, "whole": whole, "bytes": _text(value.array)}
        arrays = {"degrees": _text(value.degrees.astype("<i4")), "columns": _text(value.columns)}
        named = {"name": value.name} if isinstance(value, Changing) else {}
        return brief | {"inputs": value.inputs, **arrays, **named}
    if isinstance(value, JaxFunction):
        return {"function": _name(value), "jax": value.name, "options": dict(value.options)}
    return {"function": _name(value)}


def _restore_arrays(place: str, known: dict[str, Any], saved: dict[str, Any]) -> Any:
    if "edges" in saved:
        return edges.Weighted(
            *(_restore_arrays(place, known, saved[k]) for k in ("edges", "values"))
        )
    if (brief := saved.get("matrix") or saved["array"]) not in known:
        if "matrix" in saved:
            known[brief] = _restore_edges(place, saved)
        else:
            array = np.frombuffer(
                base64.b64decode(saved["bytes"]), "<i4" if saved["whole"] else "<f4"
            )
            known[brief] = Data(array.reshape(saved["shape"]))
        if repr(known[brief]) != brief:
            raise ValueError(
                f"a layer's {'connections' if 'matrix' in saved else 'values'} are not those that "
                "were saved"
            )
    return known[brief]


def _restore_edges(place: str, saved: dict[str, Any]) -> Edges:
    from scipy import sparse

    degrees, columns = (
        np.frombuffer(base64.b64decode(saved[name]), "<i4") for name in ("degrees", "columns")
    )
    starts = np.concatenate([[0], np.cumsum(degrees)])
    shape = len(degrees), saved["inputs"]
    matrix = sparse.csr_array((np.ones(len(columns), bool), columns, starts), shape)
    matrix.check_format()
    found = edges.from_matrix(place, matrix)
    if "name" in saved:
        return Changing(found.starts, found.columns, found.inputs, saved["name"])
    return found


def _name(value: Any) -> str:
    if isinstance(value, JaxFunction):
        return f"{value.name}({', '.join(f'{k}={v!r}' for k, v in value.options)})"
    if isinstance(value, partial):
        given = [*map(_name, value.args), *(f"{k}={_name(v)}" for k, v in value.keywords.items())]
        return f"{_name(value.func)}({', '.join(given)})"
    if isinstance(value, int | float | str):
        return repr(value)
    return getattr(value, "__name__", type(value).__name__)


def restore(
    description: dict[str, Any], model: Model | None, place: str, *, trained: bool = False
) -> Model:
    """The described model: `model` if that is given and matches, and otherwise built anew.

    A `trained` model has its weights already, and so can do without its initialisers.
    """
    if model is None:
        model = _build(description, place, trained)
    else:
        model = _as_cut(model, description["outputs"]) if trained else model
        _check_same(description, model, place)
    if frozen := description.get("frozen"):
        model = model.with_frozen([*model.frozen, *frozen])
    model = model.with_numbering(description.get("numbering"))
    names = description.get("site_names", {})
    return model.with_site_names(names | model._site_names) if names else model


def _build(description: dict[str, Any], place: str, trained: bool) -> Model:
    known, inputs = dict[str, Any](), []
    for x in description["inputs"]:
        on = (
            On(_restore_arrays(place, known, x["graph"]), x["connections"])
            if "graph" in x
            else None
        )
        inputs.append(Input(x["shape"], x["name"], sparse="sparse" in x, _on=on))
    replay = Replay(inputs)
    for entry in description["layers"]:
        check_name(f"{place}: layer type", entry["type"], _LAYERS)
        arguments = dict(entry["arguments"])
        if trained:
            arguments.pop("kernel_init", None)
        for argument, value in arguments.items():
            if isinstance(value, dict) and value.keys() & {"matrix", "array", "edges"}:
                arguments[argument] = _restore_arrays(place, known, value)
            elif isinstance(value, dict) and "jax" in value:
                check_name(f"{place}: activation", value["jax"], ACTIVATIONS)
                arguments[argument] = JaxFunction(value["jax"], tuple(value["options"].items()))
            elif isinstance(value, dict):
                raise UsageError(
                    f"{place}: the {argument} of layer {arguments['name']!r} is your own function "
                    f"{value['function']!r}, and code is never saved; pass the model as model= "
                    "(--model on the command line)"
                )
        replay.call(_LAYERS[entry["type"]](**arguments), entry["inputs"])
    outputs, values = description["outputs"], replay.values
    ends = (
        values[outputs] if isinstance(outputs, str) else {k: values[x] for k, x in outputs.items()}
    )
    try:
        return Model(inputs, ends)
    except AmbiguousError as error:  # in a file of version 1 or 2, it has one meaning
        for arguments in (entry["arguments"] for entry in description["layers"]):
            if arguments["name"] == error.layer:
                arguments |= error.saved
        return _build(description, place, trained)


def _as_cut(model: Model, outputs: str | dict[str, str]) -> Model:
    """For a network that was loaded with `outputs=`, and then saved."""
    if not isinstance(model, Model) or model.dataflow.outputs == outputs:
        return model
    lone = isinstance(outputs, str)
    names: list[Any] = [outputs] if lone else [*outputs]
    known = set(names) <= set(model.layer_names)
    return with_outputs(model, names[0] if lone else names) if known else model


def _check_same(saved: dict[str, Any], model: Model, place: str) -> None:
    if not isinstance(model, Model):
        raise UsageError(f"model is {model!r}; give the pt.Model that {place} was saved from")
    given, functions = _structure(model), []
    for node, old, new in zip(
        model.dataflow.layers, saved["layers"], given["layers"], strict=False
    ):
        if "vector" not in old["arguments"] and new["arguments"].get("vector") == "sites":
            del new["arguments"]["vector"]  # which is what versions 1 and 2 meant
        for argument, trial in trials(node).items():
            if isinstance(was := old["arguments"].get(argument), dict) and was.get("behaviour"):
                new["arguments"][argument] = was  # so its name does not matter
                functions.append((node.name, argument, was, trial))

    def refuse(what: str) -> NoReturn:
        raise UsageError(
            f"{place} was saved for another model: {what}; pass the model that was saved"
        )

    for was, now in zip_longest(_facts(saved), _facts(given), fillvalue="nothing more"):
        if was != now:
            refuse(f"it has {was} where the given model has {now}")
    for name, argument, was, trial in functions:
        if how := difference(trial, was["behaviour"]):
            refuse(
                f"the {argument} of layer {name!r} is not the saved {was['function']!r}, as {how}"
            )


def _facts(description: dict[str, Any]) -> list[str]:
    facts = [
        f"{'sparse ' * ('sparse' in x)}input {x['name']!r} of shape {tuple(x['shape'])}"
        if "graph" not in x
        else f"input {x['name']!r} of {x['shape'][-1]} features on {_brief(x['graph'])}"
        for x in description["inputs"]
    ]
    typical = any("graph" in x for x in description["inputs"])  # whose sizes do not matter
    for layer in description["layers"]:
        name = layer["arguments"]["name"]
        facts.append(f"{layer['type']} layer {name!r} on {layer['inputs']}")
        # A file lacks the arguments that were added since. An initialiser does not change what a
        # model computes, and may have been left behind.
        known = fields(_LAYERS[layer["type"]]) if layer["type"] in _LAYERS else ()
        arguments = {f.name: f.default for f in known if f.default is not MISSING}
        for argument, value in sorted((arguments | layer["arguments"]).items()):
            if argument in WINDOW_SIZES and isinstance(value, list) and len(value) == 1:
                (value,) = value
            if argument == "shape" and typical and "scan" in arguments | layer["arguments"]:
                value = value[-1:]
            if argument == "array" and "edges" in value and not _changes(value["edges"]):
                # The same as its values in a column.
                value = _brief(value["values"]).replace(" array", "×1 array")
            if argument == "init":
                facts.append(
                    f"an init of the shape {_brief(value).split()[0][1:]} in layer {name!r}"
                )
            elif argument != "kernel_init":
                facts.append(f"{argument}={_brief(value)!r} in layer {name!r}")
    return [*facts, f"outputs {description['outputs']!r}"]


def _changes(saved: dict[str, Any]) -> bool:
    return saved.get("matrix", "").startswith("<graph")


def _brief(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if _changes(graph := value.get("edges", value)):
        return graph["matrix"].rpartition(", typically")[0][1:]
    if "edges" in value:
        return f"{_brief(value['edges'])} with {_brief(value['values'])}"
    if "function" in value:  # some files have only its name
        return {"function": value["function"]}
    return value.get("matrix", value.get("array", value))
