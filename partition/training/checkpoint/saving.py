"""Keeps a run in its folder, with checkpoints that are written in the background.

Of several processes, all make each call and get its result or error, but only the first has the
folder.
"""

import errno
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from partition.dsl.description import describe
from partition.errors import TrainingError, UsageError
from partition.runtime.mesh.processes import on_first
from partition.storage import LazyArrays, RunFolder
from partition.storage.runs import BEST, Line
from partition.training.capacity import has_room_for_a_copy
from partition.training.checkpoint.resuming import identity
from partition.training.job import Job, Trainer
from partition.training.scoring.evaluation import Best
from partition.workers.actors import answers
from partition.workers.threads import Threaded

PERIOD_SECONDS = 600.0  # within an epoch, unless the caller asks for every so many steps


class Saver:
    """One checkpoint is written at a time. A failure to write ends the run at its next step.

    `progress` is that of the checkpoint that the trainer has loaded, if it has.
    """

    def __init__(
        self,
        path: Path,
        folder: RunFolder | None,
        job: Job,
        trainer: Trainer,
        progress: Mapping[str, Any],
    ) -> None:
        self.path, self._own, self._trainer = path, folder, trainer
        self._about = {"model": describe(job.plan.model), "same": [*identity(job).values()]}
        self._taken = _moment(progress) if progress else None
        self._when, self._begun = time.monotonic(), False
        self._writing: Future[Any] | None = None

    def __enter__(self) -> Self:
        self._writer = Threaded("the checkpoint writer", self._own and self._own.checkpoints)
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.stop()

    @property
    def overdue(self) -> bool:
        """By this process's clock."""
        return time.monotonic() - self._when > PERIOD_SECONDS

    @property
    def failing(self) -> bool:
        """Whether `wait` would raise at once. Only the first process knows."""
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def history(self, saved: list[Line]) -> list[Line]:
        return on_first(lambda _: self._folder.with_later_logs(saved))

    def summary(self) -> dict[str, Any] | None:
        return on_first(lambda _: self._folder.summary())

    def begin(self, history: list[Line]) -> None:
        if not self._begun:
            self._write("the plan", lambda _: self._folder.begin(history))
        self._begun = True

    def log(self, line: Line) -> None:
        on_first(lambda _: log(self._folder, line))

    def save_network(self) -> None:
        gather = self._trainer.network._get_layer
        self._write("the network", lambda ask: self._folder.save(ask), gather)

    def save_best(self, best: Best) -> Path:
        self._write("the best network", lambda _: self._folder.save(best.weights.__getitem__, BEST))
        return self.path / BEST

    def finish(self, summary: dict[str, Any]) -> None:
        self._write("the summary", lambda _: self._folder.finish(summary))

    def save(self, progress: dict[str, Any], best: Best | None) -> None:
        """Training may go on at once, unless there is no room for a copy of the arrays."""
        if (moment := _moment(progress)) == self._taken or not self._begun:
            return self.wait()
        self.wait()
        network = self._trainer.network
        groups = {"state": self._trainer.state()}
        for layer, layouts in network.program.layouts.items():
            leaves = {name: network.layers[layer][name].get_value() for name in layouts}
            groups[f"weights of {layer}"] = {
                name: partial(layout.gather, leaves[name]) for name, layout in layouts.items()
            }
        weights = len(jax.tree.leaves(groups | {"state": {}}))
        if best:
            progress = progress | {"best": {"epoch": best.epoch, "loss": best.loss}}
            for layer, own in best.weights.items():
                groups[f"best weights of {layer}"] = {name: x.view for name, x in own.items()}
        arrays = len(jax.tree.leaves(groups)) / weights
        background = has_room_for_a_copy(int(4 * network.plan.model.num_parameters * arrays))

        def write(ask: Callable[[tuple[str, str]], np.ndarray]) -> None:
            asked: dict[str, LazyArrays] = {
                group: {name: partial(ask, (group, name)) for name in names}
                for group, names in groups.items()
            }
            if background:
                asked = {name: _copied(group) for name, group in asked.items()}
            self._writing = self._writer.call("write", *moment, self._about | progress, asked)
            if not background:
                self._wait()

        on_first(write, lambda key: groups[key[0]][key[1]]())
        self._taken, self._when = moment, time.monotonic()

    def wait(self, alone: bool = False) -> None:
        """`alone` is for the way out, on which other processes may be gone."""
        if not alone:
            on_first(lambda _: self._wait())
        elif self._own:
            self._wait()

    @property
    def _folder(self) -> RunFolder:
        assert self._own is not None
        return self._own

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        with _explaining(self._folder, "a checkpoint", Exception):
            answers([writing] if writing else [], "the disk")

    def _write(self, what: str, action: Callable[[Any], None], *together: Any) -> None:
        def explained(ask: Any) -> None:
            with _explaining(self._folder, what):
                action(ask)

        on_first(explained, *together)


def log(folder: RunFolder | None, line: Line, instead_of: Line | None = None) -> None:
    """It waits for no other process, since the user may log in one alone."""
    if folder:
        with _explaining(folder, "the metrics"):
            folder.log(line, instead_of)


def _moment(progress: Mapping[str, Any]) -> tuple[int, int]:
    return progress["step"], len(progress["history"])


def _copied(arrays: LazyArrays) -> LazyArrays:
    return {name: partial(lambda copy: copy, make()) for name, make in arrays.items()}


@contextmanager
def _explaining(folder: RunFolder, what: str, kind: type[Exception] = OSError) -> Iterator[None]:
    """Turns a failure to write into one message that says what is safe."""
    try:
        yield
    except UsageError:
        raise
    except kind as error:
        # Orbax passes on its store's long message, which has the system's error number in it.
        found = re.search(r"os_error_code='(\d+)'", str(error))
        number = int(found[1]) if found else getattr(error, "errno", None)
        reason = os.strerror(number) if number else str(error).partition("\n")[0]
        fix = "make room" if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "mend that"
        kept = folder.checkpoints.paths()
        safe = f"{kept[0]} is whole" if kept else "there is no checkpoint yet"
        raise TrainingError(
            f"{what} could not be written in {folder.path} ({reason}); {safe}, so {fix}, and then "
            "run again with resume=True (--resume)"
        ) from error
