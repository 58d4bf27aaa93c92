"""Finds a run's newest checkpoint, and puts it back into a trainer.

Of several processes only the first reads it, so the others need not see the folder.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from partition.dsl.description import restore
from partition.errors import UsageError
from partition.runtime.mesh.processes import on_first
from partition.storage import Checkpoint, OnDemand, RunFolder
from partition.training.checkpoint.migration import migrated
from partition.training.job import Job, Trainer
from partition.training.optimizer.adapters import Adapters
from partition.training.optimizer.settings import changes
from partition.training.optimizer.states import OUTER, owner_of
from partition.training.scoring.evaluation import Best


def identity(job: Job) -> dict[str, Any]:
    """What must stay the same when a run goes on, by what its caller knows it as."""
    return {
        "seed": job.seed,
        "the number of training examples": len(job.examples),
        "trainable": [*job.trainable],
        "the method": "L-BFGS" if job.optimizer is None else "gradient descent",
    }


class Resumption:
    """`progress` is empty if there is nothing to go on from. `settings` are the optimiser's now,
    and `changes` says how they differ from the checkpoint's."""

    def __init__(
        self, folder: RunFolder | None, job: Job, adapters: Adapters | None, outer: Adapters | None
    ) -> None:
        self._checkpoint: Checkpoint | None = None
        self._adapters, self.progress = adapters, on_first(lambda _: self._find(folder, job))
        self.best: Best | None = None  # once it is loaded
        self.settings = adapters.settings() if adapters else {}
        self.settings |= {OUTER: outer.settings()} if adapters and outer else {}
        before = self.progress.get("optimizer") or {}
        found = [before and changes(before, self.settings)]
        if OUTER in before and OUTER in self.settings:
            found.append(changes(before[OUTER], self.settings[OUTER], "outer optimiser"))
        self.changes: list[str] = [x for x in found if isinstance(x, str)]

    def load_into(self, trainer: Trainer) -> None:
        if self.progress:
            for layer in trainer.network.layers:
                weights = _group(self._checkpoint, f"weights of {layer}")
                trainer.network.set_weights({layer: dict(weights)})
            trainer.adopt(changed=True)
            trainer.restore(self._state(trainer))
        if best := self.progress.get("best"):
            layers = trainer.network.layers
            own = {k: dict(_group(self._checkpoint, f"best weights of {k}")) for k in layers}
            self.best = Best(best["epoch"], best["loss"], own)
        self._checkpoint = None  # with the arrays that it has read

    def _state(self, trainer: Trainer) -> Mapping[str, np.ndarray]:
        state, before = _group(self._checkpoint, "state").arrays, self.progress.get("optimizer")
        if self._adapters and not before:  # formats 1 and 2
            settings = self.progress.get("settings", {})
            fresh = {name: x for name, x in trainer.state().items() if not owner_of(name)}
            state = migrated(state, fresh, self._adapters, settings)
        # Settings that are kept in the state come from the new call too.
        for name in [*state]:
            owner = owner_of(name)
            key, old, new = name.removeprefix(owner), before or {}, self.settings
            if owner == OUTER:
                old, new = old.get(OUTER, {}), new.get(OUTER, {})
            value = new.get("injected", {}).get(key)
            if value is not None and old.get("injected", {}).get(key) != value:
                if not before and not np.array_equal(was := state[name](), value):
                    setting, now = name.split("'")[-2], np.array(value, was.dtype)
                    self.changes.append(f"{setting} is now {now!s}, and was {was!s}")
                state[name] = partial(np.array, value)
        return OnDemand(state)

    def _find(self, folder: RunFolder | None, job: Job) -> dict[str, Any]:
        self._checkpoint = folder.last_checkpoint() if folder else None
        if not (folder and self._checkpoint):
            return {}
        record = self._checkpoint.record
        try:
            restore(record["model"], job.plan.model, f"resume: the run in {folder.path}")
        except UsageError as error:
            raise UsageError(f"{error} (for a zoo name, the same --graph and --set)") from None
        first, numbering = record.get("settings", {}).get("first_id"), job.examples.numbering
        if first is not None and numbering is not None and first != np.ravel(numbering)[0]:
            raise UsageError(
                f"resume: the run in {folder.path} was trained on ids that start at {first}, and "
                "those of this data do not; give the data that it began with"
            )
        for (name, now), was in zip(identity(job).items(), record["same"], strict=True):
            if now != was:
                raise UsageError(
                    f"resume: {name} is {now!r}, but it was {was!r} for the run in {folder.path}; "
                    "keep that, or start a new run with weights=pt.load(folder).get_weights()"
                )
        return record


def _group(checkpoint: Checkpoint | None, name: str) -> OnDemand:
    """Each array is read and sent when it is asked for."""
    own = checkpoint.group(name) if checkpoint else {}

    def read(key: str) -> np.ndarray:
        return on_first(lambda _: own[key])

    return OnDemand({key: partial(read, key) for key in on_first(lambda _: [*own])})
