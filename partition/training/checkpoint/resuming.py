"""Finds a run's newest checkpoint, and puts it back into a trainer.

Of several processes only the first reads it, so the others need not see the folder.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from partition.dsl.description import restore
from partition.errors import UsageError
from partition.runtime.processes import on_first
from partition.storage import Checkpoint, RunFolder
from partition.training.evaluation import Best
from partition.training.job import Job, Trainer


def identity(job: Job) -> dict[str, Any]:
    """What must stay the same when a run goes on, by what its caller knows it as."""
    return {
        "seed": job.seed,
        "the number of training examples": len(job.examples),
        "trainable": [*job.trainable],
        "the method": "L-BFGS" if job.optimizer is None else "gradient descent",
    }


class Resumption:
    """`progress` is empty if there is nothing to go on from."""

    def __init__(self, folder: RunFolder | None, job: Job) -> None:
        self._checkpoint: Checkpoint | None = None
        self.progress = on_first(lambda _: self._find(folder, job))
        self.best: Best | None = None  # once it is loaded

    def state_names(self) -> list[str]:
        return [*_Group(self._checkpoint, "state")] if self.progress else []

    def load_into(self, trainer: Trainer) -> None:
        if self.progress:
            for layer in trainer.network.layers:
                weights = _Group(self._checkpoint, f"weights of {layer}")
                trainer.network.set_weights({layer: dict(weights)})
            trainer.adopt(changed=True)
            trainer.restore(_Group(self._checkpoint, "state"))
        if best := self.progress.get("best"):
            layers = trainer.network.layers
            own = {k: dict(_Group(self._checkpoint, f"best weights of {k}")) for k in layers}
            self.best = Best(best["epoch"], best["loss"], own)
        self._checkpoint = None  # with the arrays that it has read

    def _find(self, folder: RunFolder | None, job: Job) -> dict[str, Any]:
        self._checkpoint = folder.last_checkpoint() if folder else None
        if not (folder and self._checkpoint):
            return {}
        record = self._checkpoint.record
        try:
            restore(record["model"], job.plan.model, f"resume: the run in {folder.path}")
        except UsageError as error:
            raise UsageError(f"{error} (for a zoo name, the same --graph and --set)") from None
        for (name, now), was in zip(identity(job).items(), record["same"], strict=True):
            if now != was:
                raise UsageError(
                    f"resume: {name} is {now!r}, but it was {was!r} for the run in {folder.path}; "
                    "keep that, or start a new run with weights=pt.load(folder).get_weights()"
                )
        return record


class _Group(Mapping[str, np.ndarray]):
    """Each array is read and sent when it is asked for."""

    def __init__(self, checkpoint: Checkpoint | None, name: str) -> None:
        self._own = checkpoint.group(name) if checkpoint else {}
        self._names = on_first(lambda _: [*self._own])

    def __getitem__(self, name: str) -> np.ndarray:
        return on_first(lambda _: self._own[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
