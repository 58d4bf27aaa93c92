"""The largest build of a zoo model that a machine trains in a benchmark's time."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from partition.benchmark.limits import Limits, step_work
from partition.dsl import Model
from partition.planning.making import plan
from partition.runtime.mesh.devices import device_memory

_MOST_SECONDS = 3.0  # of a step at the machine's limit
_MOST_MEMORY = 0.5  # of one device's, on which the scaling starts

# Arguments of each model's `build`, from the largest down.
_SMALLER: dict[str, list[dict[str, Any]]] = {
    "all_tnn": [{"size": 76, "maps": (64, 81, 81, 256)}, {"size": 40, "maps": (16, 25)}],
    "deepface": [{"size": 112, "width": 2048}, {"size": 80, "width": 512, "classes": 512}],
    "distbelief_image": [
        {"size": 70, "maps": 16, "classes": 4000},
        {"size": 56, "maps": 8, "classes": 1000},
    ],
    "distbelief_speech": [{"width": 1024, "classes": 2048}],
    "genome": [{"snps": 500_000}, {"snps": 100_000}],
    "le_autoencoder": [{"size": 100}, {"size": 70}],
}


def fitting_build(name: str, batch_size: int, limits: Limits) -> tuple[Model, dict[str, Any]]:
    """The model, and the arguments that built it. If none fits, it is the smallest."""
    for model, arguments in _builds(name):
        alone = plan(model, 1, batch_size)
        fits = sum(alone.costs.memory) <= _MOST_MEMORY * device_memory()
        if fits and limits.seconds(step_work(alone)) <= _MOST_SECONDS:
            return model, arguments
    return model, arguments


def _builds(name: str) -> Iterator[tuple[Model, dict[str, Any]]]:
    module = import_module(f"partition.models.{name}")
    yield module.model, {}
    for arguments in _SMALLER.get(name, ()):
        yield module.build(**arguments), arguments
