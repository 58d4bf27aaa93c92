"""Finds the MODEL of a command: a zoo name, `file.py[:name]` or a saved plan."""

import importlib.util
import pkgutil
import sys
import traceback
from contextlib import redirect_stdout
from importlib import import_module
from inspect import signature
from pathlib import Path
from types import ModuleType
from typing import Any

from partition.cli.building import build
from partition.cli.options import Building, PlanFlags
from partition.dsl import Model
from partition.errors import MissingError, UsageError, check_name
from partition.formats import PLAN_FILE, local_path
from partition.hardware.presets import Hardware
from partition.planning.making import changed, choose_plan
from partition.planning.plans import Plan


def zoo_names() -> list[str]:
    return [each.name for each in pkgutil.iter_modules(import_module("partition.models").__path__)]


def zoo() -> dict[str, ModuleType]:
    return {name: import_module(f"partition.models.{name}") for name in zoo_names()}


def file_of(argument: str | None) -> Path | None:
    return None if argument is None or argument in zoo_names() else _file_and_name(argument)[0]


def find_model(
    argument: str, model: Model | None = None, building: Building | None = None
) -> tuple[Model | Plan, dict[str, Any]]:
    """The model or plan, and for a zoo model the settings that it trains well with. For a file,
    those say what it defines that a user might expect to count, as "unused".

    `model` is for a saved plan that holds the user's own functions.
    """
    names, (path, name) = zoo_names(), _file_and_name(argument)
    if model and (argument in names or path.suffix == ".py"):
        raise UsageError(f"--model is for a saved plan, and {argument} is none; leave it out")
    if argument in names:
        module = import_module(f"partition.models.{argument}")
        on_a_graph = hasattr(module, "build") and "graph" in signature(module.build).parameters
        if on_a_graph and building and building.data and not building.flag:
            print(f"{argument} is on a small lattice; --graph FILE gives your own", file=sys.stderr)
        anew = building and building.flag and build(argument, module, building)
        return anew or module.model, module.training
    if building and building.flag:
        raise UsageError(
            f"{building.flag} is for a zoo model, and {argument} is none; leave it out"
        )
    if path.suffix == ".py":
        return _from_file(path, name)
    if path.suffix in (".h5", ".hdf5"):
        raise UsageError(
            f"{path} is no plan; give a file.py with `model, weights = pt.from_keras(path)`, and "
            "to train from those weights use pt.train in Python"
        )
    if not path.exists() and argument == path.stem:
        check_name("MODEL (a file.py, a saved plan or a zoo name)", argument, names)
    return Plan.load(path / PLAN_FILE if path.is_dir() else path, model), {}


def find_plan(argument: str, own: str | None, flags: PlanFlags, building: Building) -> Plan:
    found, usual = find_model(argument, own_model(own), building)
    given = flags._asdict()
    given["hardware"] = None if flags.hardware is None else Hardware(flags.hardware)
    if isinstance(found, Plan):
        new = changed(found, **{k: getattr(found, k) if v is None else v for k, v in given.items()})
        if new.devices != found.devices:
            print(
                f"{argument} is planned anew for --devices {new.devices}, without any pins",
                file=sys.stderr,
            )
        return new
    return choose_plan(found, **{k: usual.get(k) if v is None else v for k, v in given.items()})


def own_model(argument: str | None) -> Model | None:
    """The model that `--model` names."""
    found = find_model(argument)[0] if argument else None
    return found.model if isinstance(found, Plan) else found


def _file_and_name(argument: str) -> tuple[Path, str]:
    file, _, name = (argument if ".py:" in argument else f"{argument}:model").rpartition(":")
    return local_path(file), name


def _from_file(path: Path, name: str) -> tuple[Model | Plan, dict[str, Any]]:
    if not path.is_file():
        raise MissingError(f"{path} does not exist; give a Python file that defines `{name}`")
    spec = importlib.util.spec_from_file_location("partition_user_model", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # as Python does for a script
    try:
        with redirect_stdout(sys.stderr):  # which keeps --json whole
            spec.loader.exec_module(module)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == spec.origin]
        where = f"{path}, line {lines[-1]}" if lines else str(path)
        kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
        raise UsageError(f"{where}: {kind}{error}") from error
    found: dict[str, Any] = {k: v for k, v in vars(module).items() if isinstance(v, Model | Plan)}
    if not found:
        raise UsageError(f"{path} defines no model; add `{name} = pt.sequential(...)`")
    check_name(f"the models in {path}", name, found)
    return found[name], {
        "unused": [k for k in ("loss", "weights", "training") if k in vars(module)]
    }
