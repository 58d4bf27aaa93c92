"""What a run shows on stderr: a line for each epoch, and on a terminal a bar."""

import time
from contextlib import suppress
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from partition.storage.runs import OWN_METRICS

_UPDATE_SECONDS = 0.05  # updating the bar takes as long as a tenth of a small step


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would end the process. A run goes on without its reader."""
        self.quiet = True


class Display:
    def __init__(self, epochs: int, examples: int, ended: int, done: int, shown: bool) -> None:
        """A run that is resumed has `ended` some epochs, and is `done` with some examples."""
        self._epochs, self._ended = epochs, ended
        self.saved_step: int | None = None
        self._unshown, self._due = 0, 0.0
        console = _Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=not shown)
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[state]}"),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            speed_estimate_period=10,
            disable=not (shown and (console.is_terminal or console.is_jupyter)),
        )
        self._task = self._bar.add_task(
            "compiling", total=epochs * examples, completed=done, state=""
        )

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if kind is KeyboardInterrupt or self.saved_step is not None:
            text = f"interrupted after {self._ended} of {self._epochs} epochs"
            if self.saved_step is not None:
                text += f"; resume=True (--resume) goes on from step {self.saved_step:,}"
            self.say(text)

    def say(self, text: str) -> None:
        with suppress(OSError):  # the terminal is gone, or the log's disk is full
            self._bar.console.print(text, soft_wrap=True)

    def advance(self, epoch: int, examples: int, loss: float) -> None:
        self._unshown += examples
        if (now := time.monotonic()) < self._due:
            return
        if speed := self._bar.tasks[0].speed:  # which takes a few updates
            self._due = now + _UPDATE_SECONDS
        state = f"loss {loss:#.4g}" + (f"  {speed:,.0f} examples/s" if speed else "")
        examples, self._unshown = self._unshown, 0
        self._bar.update(self._task, advance=examples, description=self._name(epoch), state=state)

    def take_back(self, examples: int) -> None:
        self._unshown -= examples

    def end_epoch(self, line: dict[str, Any]) -> None:
        self._ended = line["epoch"]
        text = f"{self._name(line['epoch'])}  loss {line['loss']:#.4g}"
        if line["test_accuracy"] is not None:
            text += f"  test accuracy {line['test_accuracy']:.2%}"
        speed = line["examples_per_second"]
        text += f"  {speed:,.{0 if speed >= 10 else 2}f} examples/s"
        if line.get("staleness"):
            text += f"  staleness {line['staleness']:.1f}"
        if line.get("rejected"):
            text += f"  {line['rejected']:,} rejected as not finite"
        logged = {k: v for k, v in line.items() if k not in OWN_METRICS and v is not None}
        text += "".join(f"  {name} {value:.4g}" for name, value in logged.items())
        self.say(text)

    def _name(self, epoch: int) -> str:
        return f"epoch {epoch:>{len(str(self._epochs))}}/{self._epochs}"
