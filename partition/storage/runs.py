"""A run's folder: its plan, its metrics, its newest network and, at the end, its summary."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from partition.errors import OccupiedError
from partition.formats import (
    METRICS_FILE,
    NETWORK_FILE,
    PLAN_FILE,
    SUMMARY_FILE,
    Format,
    check_not_finished,
    writing,
)
from partition.planning import Plan
from partition.storage.networks import write_network

RUN_FORMAT = Format("run", 1)


class RunFolder:
    """Claims a folder on entry. A run that fails in its first epoch frees it again."""

    def __init__(self, path: Path, plan: Plan) -> None:
        self._path, self._plan = path, plan
        check_not_finished(path)
        if path.is_file():
            raise OccupiedError(f"{path} is a file, and a run needs a folder; name another")
        for name in (NETWORK_FILE, METRICS_FILE):
            if (path / name).exists():
                raise OccupiedError(
                    f"{path} holds the {name} of other work, perhaps of an unfinished run; name "
                    "another folder, or remove this one"
                )
        self._had_plan = (path / PLAN_FILE).exists()
        if self._had_plan and Plan.load(path / PLAN_FILE, plan.model) != plan:
            raise OccupiedError(f"{path / PLAN_FILE} is another plan; name another folder")

    def __enter__(self) -> Self:
        self._path.mkdir(parents=True, exist_ok=True)
        (self._path / METRICS_FILE).touch(exist_ok=False)  # of two runs that race here, one fails
        self._plan.save(self._path / PLAN_FILE)
        return self

    def __exit__(self, *_: object) -> None:
        if not (self._path / NETWORK_FILE).exists():
            (self._path / METRICS_FILE).unlink(missing_ok=True)
            if not self._had_plan:
                (self._path / PLAN_FILE).unlink(missing_ok=True)

    def save(self, weights: Callable[[str], dict[str, np.ndarray]]) -> None:
        write_network(self._path, self._plan.model, self._plan.batch_size, weights)

    def log(self, line: dict[str, Any]) -> None:
        with (self._path / METRICS_FILE).open("a") as file:
            file.write(json.dumps(line) + "\n")

    def finish(self, summary: dict[str, Any]) -> None:
        with writing(self._path / SUMMARY_FILE) as file:
            file.write(json.dumps(summary, indent=2).encode() + b"\n")
