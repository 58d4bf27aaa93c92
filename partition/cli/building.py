"""Builds a zoo model at other sizes, or on the graph in a file."""

import ast
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from partition.cli.options import Building, pairs
from partition.dsl import Model
from partition.errors import UsageError, check_name
from partition.formats import local_path, reading

_FLAGS = {  # for the arguments that read_graph's messages name
    "source=, target= and value=": "--columns SOURCE,TARGET,VALUE",
    "source=0, target=1": "--columns 0,1",
    r"""rows=["'](\w+)["']""": r"--rows \1",
    "leave out rows": "leave out --rows",
    "drop_unlisted=True": "--drop-unlisted",
}


def build(name: str, module: ModuleType, given: Building) -> Model:
    function: Callable[..., Model] | None = getattr(module, "build", None)
    known = [*inspect.signature(function).parameters] if function else []
    if function is None:
        raise UsageError(f"{name} has one size only; leave out {given.flag}")
    if "graph" not in known and (flag := given._replace(settings=None).flag):
        raise UsageError(
            f"{name} is on no graph; use {flag} with gcn, gat, meshgraphnet or connectome"
        )
    arguments = {k: _value(v) for k, v in pairs("--set", given.settings, "width=32").items()}
    for key in arguments:
        check_name(f"--set for {name}", key, (each for each in known if each != "graph"))
    names = None
    if "graph" in known:
        arguments["graph"], names = _graph(name, given)
        sizes = {} if given.data is None else _sizes(given, known, len(names))
        arguments = sizes | arguments
    try:
        model = function(**arguments)
    except (TypeError, ValueError, AttributeError) as error:
        flags = " ".join(f"--set {text}" for text in given.settings or ())
        raise UsageError(f"{name} cannot be built with {flags or 'that graph'}: {error}") from error
    named = "current" if "steps" in known else "x"  # an input over time has a row for each step
    return model.with_site_names({named: names}) if names else model


def _value(text: str) -> Any:
    if text.lower().endswith(".npy"):
        with reading(Path(text), "an .npy file without pickled objects"):
            return np.load(local_path(text))
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    raise UsageError(
        f"--set has the value {text!r}; give a number, a list such as [32,32], or an .npy file"
    )


def _graph(name: str, given: Building) -> tuple[Any, list[Any]]:
    """A square matrix, and the names of its sites."""
    if (path := given.graph) is None:
        raise UsageError(f"{given.flag} for {name} needs the graph too; add --graph FILE")
    texts = [text.strip() for text in given.columns.split(",")] if given.columns else []
    if given.columns and len(texts) not in (2, 3):
        raise UsageError(f"--columns is {given.columns!r}; give two or three, as in pre,post,count")
    chosen = (int(text) if text.isdecimal() else text for text in texts)
    options: dict[str, Any] = dict(zip(("source", "target", "value"), chosen, strict=False))
    if given.rows is not None:
        check_name("--rows", given.rows, ["sources", "targets"])
    if given.drop_unlisted and not given.sites:
        raise UsageError("--drop-unlisted needs the list of the sites to keep; add --sites FILE")
    options |= {"rows": given.rows, "drop_unlisted": given.drop_unlisted}
    if given.sites:
        with reading(given.sites, "a list of names in UTF-8"):
            lines = local_path(given.sites).read_text("utf-8-sig").splitlines()
        names: list[Any] = [line.strip() for line in lines if line.strip()]
    else:
        _, sources, targets = _read(path, **options)
        found = {*sources, *targets}
        names = sorted(found if len({*map(type, found)}) == 1 else {*map(str, found)})
        if isinstance(names[0], str):
            order = f"sorted as text, from {names[0]!r} to {names[-1]!r}"
            print(
                f"the data's sites are taken to be {order}; --sites gives another order",
                file=sys.stderr,
            )
    matrix = _read(path, **options, sources=names, targets=names)[0]
    if name == "connectome" and (matrix.data == 1).all():
        note = "--columns SOURCE,TARGET,VALUE reads signed counts"
        print(f"every edge of {path} counts as one excitatory synapse; {note}", file=sys.stderr)
    if given.undirected:  # an edge that is listed both ways stays as it is
        matrix = matrix + matrix.T - matrix.T.multiply(matrix != 0)
    return matrix, names


def _read(path: Path, **options: Any) -> tuple[Any, list[Any], list[Any]]:
    """With messages that name the flags."""
    from partition.interop import read_graph

    try:
        return read_graph(path, **options)
    except UsageError as error:
        text = str(error)
        for argument, flag in _FLAGS.items():
            text = re.sub(argument, flag, text)
        raise UsageError(text) from None


def _sizes(given: Building, known: list[str], sites: int) -> dict[str, int]:
    """The sizes that the data's shapes and labels show."""
    from partition.data import open_data
    from partition.data.arrays import Arrays

    sources = open_data(given.data, "--data")
    if not isinstance(train := sources.get("train"), Arrays) or not len(train):
        return {}
    every = [{k.lower(): x for k, x in own.arrays.items()} for own in sources.values()]  # type: ignore[attr-defined]
    x, y = (every[[*sources].index("train")].get(key) for key in "xy")
    labelled = [own["y"] for own in every if "y" in own]
    if x is None or y is None:
        return {}
    if wrong := [each.dtype for each in labelled if each.dtype.kind not in "biuf"]:
        raise UsageError(f"{given.data}: y has the type {wrong[0]}; number the classes from 0")
    axes = ("examples", *["steps"] * ("steps" in known), "sites")
    if x.shape[len(axes) - 1 : len(axes)] != (sites,):
        raise UsageError(
            f"{given.data}: x has shape {x.shape}, but {given.sites or given.graph} has "
            f"{sites:,} sites; give ({', '.join(axes)}, features), and list all sites in --sites "
            "if some have no edge"
        )
    sizes = {"steps": x.shape[1], "features": x.shape[-1] if x.ndim > len(axes) else 1}
    sizes["outputs"] = y.shape[-1] if y.ndim > 2 else 1
    if "classes" in known:
        labels = np.concatenate([np.unique(each) for each in labelled])
        labels = labels[np.isfinite(labels) & (labels != given.ignore_label)]
        one_hot = y.ndim == (2 if "steps" in known else 3) and y.shape[-1] > 1
        sizes["classes"] = y.shape[-1] if one_hot else max(int(labels.max(initial=0)) + 1, 2)
    return {name: size for name, size in sizes.items() if name in known}
