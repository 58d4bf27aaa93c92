"""Takes a run's checkpoints, writes them in the background, and puts one back into a trainer."""

import errno
import os
import re
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import jax

from partition.dsl.description import describe, restore
from partition.errors import TrainingError, UsageError
from partition.storage import Checkpoint, LazyArrays, RunFolder
from partition.training.capacity import has_room_for_a_copy
from partition.training.job import Job, Trainer
from partition.training.server.actors import answers
from partition.training.server.threads import Threaded

PERIOD_SECONDS = 600.0  # within an epoch, unless the caller asks for every so many steps


def _identity(job: Job) -> dict[str, Any]:
    """What must stay the same when a run goes on, by what its caller knows it as."""
    return {
        "seed": job.seed,
        "the number of training examples": len(job.examples),
        "trainable": [*job.trainable],
        "the method": "L-BFGS" if job.optimizer is None else "gradient descent",
    }


def check_same_run(checkpoint: Checkpoint, job: Job) -> None:
    folder = checkpoint.path.parents[1]
    restore(checkpoint.record["model"], job.plan.model, f"resume: the run in {folder}")
    for (name, now), was in zip(_identity(job).items(), checkpoint.record["same"], strict=True):
        if now != was:
            raise UsageError(
                f"resume: {name} is {now!r}, but it was {was!r} for the run in {folder}; keep "
                "that, or start a new run with weights=pt.load(folder).get_weights()"
            )


def load_into(trainer: Trainer, checkpoint: Checkpoint) -> None:
    for layer in trainer.network.layers:
        trainer.network.set_weights({layer: dict(checkpoint.group(f"weights of {layer}"))})
    trainer.adopt(changed=True)
    trainer.restore(checkpoint.group("state"))


class Saver:
    """One checkpoint is written at a time. A failure to write ends the run at its next step."""

    def __init__(
        self, folder: RunFolder, job: Job, trainer: Trainer, step: int, epoch: int
    ) -> None:
        self._folder, self._trainer = folder, trainer
        self._about = {"model": describe(job.plan.model), "same": [*_identity(job).values()]}
        self._taken, self._when = (step, epoch), time.monotonic()
        self._writing: Future[Any] | None = None

    def __enter__(self) -> Self:
        self._writer = Threaded("the checkpoint writer", self._folder.checkpoints)
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.stop()

    @property
    def overdue(self) -> bool:
        return time.monotonic() - self._when > PERIOD_SECONDS

    def save(self, step: int, epoch: int, progress: dict[str, Any]) -> None:
        """Training may go on at once, unless there is no room for a copy of the arrays."""
        if (step, epoch) == self._taken:
            return
        self.wait()
        network = self._trainer.network
        groups = {"state": self._trainer.state()}
        for layer, layouts in network._program.layouts.items():
            leaves = {name: network.layers[layer][name].get_value() for name in layouts}
            groups[f"weights of {layer}"] = {
                name: partial(layout.gather, leaves[name]) for name, layout in layouts.items()
            }
        arrays = len(jax.tree.leaves(groups)) / len(jax.tree.leaves(groups | {"state": {}}))
        background = has_room_for_a_copy(int(4 * network.plan.model.num_parameters * arrays))
        if background:
            groups = {name: _copied(group) for name, group in groups.items()}
        self._writing = self._writer.call("write", step, epoch, self._about | progress, groups)
        if not background:
            self.wait()
        self._taken, self._when = (step, epoch), time.monotonic()

    def check(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        with explaining(self._folder, "a checkpoint", Exception):
            answers([writing] if writing else [], "the disk")


def _copied(arrays: LazyArrays) -> LazyArrays:
    return {name: partial(lambda copy: copy, make()) for name, make in arrays.items()}


@contextmanager
def explaining(folder: RunFolder, what: str, kind: type[Exception] = OSError) -> Iterator[None]:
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
