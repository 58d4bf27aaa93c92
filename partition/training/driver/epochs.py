"""Takes a trainer through its epochs: counts its steps, tests, calls back, and saves."""

import copy
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from partition.data import Position
from partition.errors import ClusterError, LostError, TrainingError
from partition.runtime.mesh.devices import to_parts
from partition.runtime.mesh.processes import everywhere, highest, is_first, several
from partition.storage import RUN_FORMAT, RunFolder
from partition.storage.runs import Line
from partition.training.checkpoint.resuming import Resumption
from partition.training.checkpoint.saving import Saver, log
from partition.training.driver.interrupts import Interrupts
from partition.training.driver.progress import Display
from partition.training.driver.run import Run, Tally
from partition.training.job import Job, Leaves, Outcome, Trainer
from partition.training.scoring.evaluation import Best, Evaluation

_WATCHED = 40  # a run has diverged once more than half of this many steps on end are rejected


@dataclass(frozen=True)
class RunOptions:
    """What the caller wants of a run, whatever its strategy."""

    epochs: int
    patience: int | None
    evaluate: Evaluation
    on_epoch: Callable[[Run], object] | None
    out: Path | None
    checkpoint_every: int | None
    facts: dict[str, Any]  # for the summary
    verbose: bool
    kernel: str | None = None  # the replicas', if it is not that of the run's network


class Epochs:
    """`resumption` has been loaded into the trainer.

    Several processes go through this together, so whatever only one may know is put to all. Only
    the first has the `folder`.
    """

    def __init__(
        self,
        job: Job,
        trainer: Trainer,
        options: RunOptions,
        folder: RunFolder | None,
        resumption: Resumption,
    ) -> None:
        self._job, self._trainer, self._options = job, trainer, options
        progress, self._best, resumption.best = resumption.progress, resumption.best, None
        self._saver = saver = options.out and Saver(options.out, folder, job, trainer, progress)
        history = saver.history(progress["history"]) if saver and progress else []
        self.run = Run(trainer.network, len(history), progress.get("step", 0), history)
        self.run._amend = partial(log, folder)  # a method would keep the trainer alive
        self._tally = Tally(**progress.get("tally", {}))
        # Why the trainer can do no more. Formats 1 and 2 know only one reason.
        self._done = "converged" if progress.get("converged") else progress.get("ended")
        self._waited = progress.get("waited", 0)  # epochs in which patience has found no best yet
        # Without patience a run ends with its last weights, so from then on the best get a folder.
        self._best_aside = bool(progress.get("best_aside") or (self._best and not options.patience))
        self._best_saved: int | None = None  # the epoch of those
        self._failed_before = progress.get("failed_replicas", 0)
        self._lost_updates = progress.get("lost_updates", 0)
        self._settings_before = progress.get("settings", {})
        self._optimizer, self._changes = resumption.settings, resumption.changes
        self._due = False  # whether the last advance has reached the step for a checkpoint
        self._rejections = deque[bool](maxlen=_WATCHED)
        # JAX's own handler would take a SIGTERM as notice of preemption, and carry on.
        wanted = bool(saver) or jax.distributed.is_initialized()
        self._interrupts = Interrupts(wanted, bool(saver), options.facts.get("inner_steps", 1))
        self._interrupts.deferring = several()  # one that left alone would keep the others waiting
        done = self.run.epoch * len(job.examples) + self._tally.start
        shown = bool(options.verbose) and is_first()
        self._display = Display(options.epochs, len(job.examples), self.run.epoch, done, shown)

    def go(self) -> Run:
        run, saver = self.run, self._saver
        summary = saver.summary() if saver and self._ended() else None
        unchosen = self._options.patience and self._best and "best_epoch" not in (summary or ())
        if saver and summary and not unchosen:
            more = ", unless you raise its patience" * (self._ended() == "patience")
            self._display.say(f"{saver.path} has ended with epoch {run.epoch}; nothing to do{more}")
            run.summary = summary
            if self._best and "best_epoch" in summary:
                run.network.set_weights(self._best.weights)
            return run
        if run.step:
            self._display.say(f"resuming after {run.epoch} of {self._options.epochs} epochs")
        for name, was in self._settings_before.items():
            if (now := self._options.facts.get(name, was)) != was:
                self._display.say(f"  {name} is now {now}, and was {was}")
        for change in self._changes:
            self._display.say(f"  {change}")
        with ExitStack() as stack:
            stack.enter_context(self._display)
            stack.enter_context(self._interrupts)
            if saver:
                stack.enter_context(saver)
                stack.callback(self._wait_for_saver, alone=True)
            try:
                while not self._ended():
                    while self._tally.start < len(self._job.examples):
                        self._advance()
                    self._end_epoch()
            except ClusterError as error:
                raise ClusterError(f"the run cannot go on: {error}; {self._safe()}") from error
            self._finish()
        return run

    def _ended(self) -> str | None:
        """Why the run is over, if it is."""
        patience = self._options.patience
        waited = self.run.epoch - self._best.epoch if self._best else self._waited
        reasons = {
            self._done: self._done and not self._tally.start,
            "stopped": self.run._stopped and not self._tally.start,
            "patience": patience and waited >= patience and not self._tally.start,
            "epochs": self.run.epoch >= self._options.epochs,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _advance(self) -> None:
        """To the end of the epoch, or to where a checkpoint is due."""
        run, tally, saver = self.run, self._tally, self._saver
        every = self._options.checkpoint_every
        first, started = Position(run.step, run.epoch, tally.start), time.perf_counter()

        def halted() -> bool:
            overdue = saver and not every and saver.overdue and run.step > first.step
            failing = saver and saver.failing
            return bool(highest(bool(self._interrupts.pending or overdue or failing)))

        most, before = every - run.step % every if every else None, replace(tally)
        try:
            self._trainer.advance(first, most, self._on_step, halted)
        except (LostError, ClusterError) as error:
            before.seconds += time.perf_counter() - started
            return self._set_back(first.step, before, error)
        tally.seconds += time.perf_counter() - started
        self._done = self._trainer.ended
        self._due = bool(most and run.step - first.step >= most)
        # No loss has seen the last update, and bad weights must not replace the saved ones.
        with everywhere():
            for layer, variables in run.network.layers.items():
                parts = (part for v in variables.values() for part in to_parts(v.get_value()))
                if not all(np.isfinite([x.min(initial=0), x.max(initial=0)]).all() for x in parts):
                    raise self._diverged(f"the weights of layer {layer!r} are not finite")
        if tally.start == len(self._job.examples) and not tally.counted:
            raise self._diverged(f"no gradient of epoch {run.epoch + 1} was finite")
        self._obey_signal()
        if tally.start < len(self._job.examples):
            self._checkpoint(self._progress())

    def _set_back(self, step: int, tally: Tally, error: TrainingError) -> None:
        """The trainer is back where its last `advance` began."""
        lost = self.run.step - step
        self._display.take_back(self._tally.start - tally.start)
        self.run.step, self._tally, self._lost_updates = step, tally, self._lost_updates + lost
        self._rejections.clear()
        if isinstance(error, LostError):
            logging.getLogger("partition").warning(
                "The run goes back to step %d, which costs %d updates: %s.", step, lost, error
            )
            return self._obey_signal()
        self._checkpoint(self._progress())
        raise error

    def _safe(self) -> str:
        """What is left of a run that cannot go on."""
        if not self._saver:
            return "give out= to have checkpoints to resume from"
        if not (self.run.step or self._lost_updates):
            return "no step was taken"
        self._wait_for_saver()
        return (
            f"resume=True (--resume) goes on from step {self.run.step:,} in {self._saver.path}, "
            f"and faults have cost {self._lost_updates:,} updates"
        )

    def _on_step(self, outcome: Outcome) -> None:
        self.run.step += 1
        self._interrupts.deferring |= bool(self._saver)  # there is now something to lose
        self._begin()
        if outcome.loss is not None and not math.isfinite(outcome.loss):
            raise self._diverged(f"the loss is {outcome.loss}")
        self._rejections.append(outcome.loss is None)
        if (count := sum(self._rejections)) > _WATCHED // 2:
            steps = len(self._rejections)
            raise self._diverged(f"{count} of the last {steps} gradients were not finite")
        self._tally.add(outcome)
        loss = self._tally.loss / max(self._tally.counted, 1)
        self._display.advance(self.run.epoch + 1, outcome.examples, loss)

    def _diverged(self, what: str) -> TrainingError:
        outer = " or the outer optimiser's" * ("inner_steps" in self._options.facts)
        fix = f"lower the learning rate{outer}, or scale the input with pt.Rescale"
        fix += ", and start anew in another folder" * bool(self._saver and self.run.epoch)
        return TrainingError(f"{what} at step {self.run.step}; {fix}")

    def _end_epoch(self) -> None:
        run, every, before = self.run, self._options.checkpoint_every, self._progress()
        self._save_network()
        leaves = self._job.leaves(run.network)
        try:
            measured = self._options.evaluate()
            line = self._tally.line(run) | measured
            run.epoch, self._tally = run.epoch + 1, Tally()
            run.history.append(line)
            if self._saver:
                self._saver.log(line)
            self._summarise(measured)
            self._call_back(leaves)
        except BaseException:
            # A fault in the test data or in the caller's code loses no step, and changes no weight.
            nnx.update(run.network, *({"layers": group} for group in leaves))
            if not self._interrupts.impatient:
                self._checkpoint(before)
            raise
        del leaves  # of which the trainer may have made a copy
        self._keep_if_best()
        self._display.end_epoch(line)
        if not every or run.step % every == 0 or self._due or self._ended():
            self._checkpoint(self._progress())
        if not self._ended():
            self._obey_signal()

    def _call_back(self, before: Leaves) -> None:
        if self._options.on_epoch is None:
            return
        with everywhere():
            self._options.on_epoch(self.run)
        self.run._stopped = bool(highest(self.run._stopped))
        same = jax.tree.map(lambda a, b: a is b, before, self._job.leaves(self.run.network))
        self._trainer.adopt(changed := bool(highest(not jax.tree.all(same))))
        if changed:
            self._done = None
            self._save_network()
            self._summarise(self._options.evaluate())

    def _keep_if_best(self) -> None:
        """The summary is of the weights as `on_epoch` left them. A run that once had patience goes
        on keeping its best."""
        run, best = self.run, self._best
        loss: Any = run.summary.get("validation_loss")
        lower = loss is not None and (best is None or loss < best.loss)
        if (self._options.patience or best) and highest(lower):
            self._best = Best(run.epoch, loss, run.network.get_weights())
            self._save_best()
        self._waited += bool(self._options.patience and not self._best)

    def _summarise(self, measured: Line) -> None:
        run, last = self.run, self.run.history[-1]
        results = {
            "kernel": self._options.kernel or run.network.program.backend.name,
            "epochs": run.epoch,
            "steps": run.step,
            "loss": last["loss"],
            **measured,
            "seconds": last["seconds"],
            "examples_per_second": last["examples"] / last["seconds"],
            "rejected": sum(line.get("rejected", 0) for line in run.history),
            "failed_replicas": self._failed_before + self._trainer.failed_replicas,
            "lost_updates": self._lost_updates,
        }
        run.summary = RUN_FORMAT.stamp(self._options.facts | results)

    def _finish(self) -> None:
        best = self._best if self._options.patience else None
        if self._options.patience and not best and is_first():
            logging.getLogger("partition").warning(
                "No epoch had a finite validation loss, so the run ends with its last weights. "
                "Check the validation data and the loss function."
            )
        if best:  # the checkpoint keeps the last weights, from which a run goes on
            self.run.network.set_weights(best.weights)
            self._display.say(f"keeping epoch {best.epoch}, which had the lowest validation loss")
        if best or not self.run.summary:  # or it was killed after its last checkpoint
            self._summarise(self._options.evaluate())
            self._save_network()
        self.run.summary |= {"ended": self._ended()} | ({"best_epoch": best.epoch} if best else {})
        if self._saver:
            self._wait_for_saver()
            self._saver.finish(self.run.summary)
        if number := highest(self._interrupts.pending or 0):
            self._interrupts.deliver(number)

    def _progress(self) -> dict[str, Any]:
        return {
            "step": self.run.step,
            "history": [*map(copy.copy, self.run.history)] if self._saver else [],
            "tally": asdict(self._tally),
            "settings": self._options.facts,
            "optimizer": self._optimizer,
            "ended": self._done,
            "waited": self._waited,
            "best_aside": self._best_aside,
            "failed_replicas": self._failed_before + self._trainer.failed_replicas,
            "lost_updates": self._lost_updates,
        }

    def _checkpoint(self, progress: dict[str, Any]) -> None:
        if self._saver:
            with self._interrupts.saving():
                self._saver.save(progress, self._best)

    def _wait_for_saver(self, alone: bool = False) -> None:
        if self._saver and not self._interrupts.impatient:
            with self._interrupts.saving():
                self._saver.wait(alone)

    def _obey_signal(self) -> None:
        if number := highest(self._interrupts.pending or 0):
            self._checkpoint(self._progress())
            self._wait_for_saver()
            self._display.saved_step = self.run.step if self._saver else None
            self._save_network()
            self._interrupts.deliver(number)

    def _begin(self) -> None:
        """Not before a step has worked, so that a mistake leaves a finished run as it is."""
        if self._saver:
            self._saver.begin(self.run.history)
            self._save_best()

    def _save_best(self) -> None:
        if self._saver and self._best_aside and self._best and self._best.epoch != self._best_saved:
            path = self._saver.save_best(self._best)
            if self._best_saved is None:
                self._display.say(f"  the weights with the lowest validation loss are in {path}")
            self._best_saved = self._best.epoch

    def _save_network(self) -> None:
        self._begin()
        if self._saver:
            with self._interrupts.saving():
                self._saver.save_network()
