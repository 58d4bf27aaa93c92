"""A run's folder: its plan, metrics, checkpoints, newest network and, at the end, its summary."""

import errno
import fcntl
import json
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from partition.errors import MissingError, OccupiedError, UsageError
from partition.formats import (
    METRICS_FILE,
    NETWORK_FILE,
    PLAN_FILE,
    SUMMARY_FILE,
    Format,
    local_path,
    parse_json,
    reading,
    remove_drafts,
    writing,
)
from partition.planning.plans import Plan
from partition.storage.checkpoints import Checkpoint, Checkpoints, check_renaming
from partition.storage.networks import write_network
from partition.storage.plans import read_plan, write_plan

RUN_FORMAT = Format("run", 1)
BEST = "best_network"  # a folder within that of a run

Line = dict[str, Any]  # of the metrics

_NEEDED = "epoch", "step", "loss", "seconds"
# The keys that training writes. Any other was logged by the user.
OWN_METRICS = (
    *_NEEDED,
    *("examples", "examples_per_second", "test_accuracy"),
    *("staleness", "worst_staleness", "rejected"),
)


class RunFolder:
    """Locks a folder on entry, and changes nothing in it before `begin`.

    The lock is on the metrics file, and ends with the process, however that ends. A run that fails
    before it has saved anything leaves the folder as it found it. A run whose file is no longer the
    one at that path writes nothing more.
    """

    def __init__(self, path: Path, plan: Plan, resume: bool) -> None:
        self.path, self._plan, self._resume = path, plan, resume
        self.checkpoints = Checkpoints(path / "checkpoints", self._check_held)
        self._made: list[str] = []
        if path.is_file():
            raise OccupiedError(f"{path} is a file, and a run needs a folder; name another")
        if self._has(METRICS_FILE):
            self._lock(os.O_RDONLY).close()
        self._check()

    def __enter__(self) -> Self:
        self.path.mkdir(parents=True, exist_ok=True)
        self._made = [name for name in (METRICS_FILE, PLAN_FILE) if not self._has(name)]
        # Of two new runs that race here, one fails.
        self._locked = self._lock(os.O_RDWR | os.O_CREAT | (0 if self._resume else os.O_EXCL))
        try:
            check_renaming(self.path)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._held() and not (self._has(NETWORK_FILE) or self.checkpoints.paths()):
            with suppress(OSError):  # unless it is absent, or something else is in it
                self.checkpoints.path.rmdir()
            for name in self._made:
                (self.path / name).unlink(missing_ok=True)
        with suppress(OSError):  # where there are no locks
            fcntl.flock(self._locked, fcntl.LOCK_UN)  # a forked process may have the file open too
        self._locked.close()

    def last_checkpoint(self) -> Checkpoint | None:
        return self.checkpoints.newest() if self._resume else None

    def summary(self) -> dict[str, Any] | None:
        """None unless the run is finished, and its network is there."""
        return _read_summary(self.path) if self._has(NETWORK_FILE) else None

    def with_later_logs(self, history: list[Line]) -> list[Line]:
        """A checkpoint's history lacks what the user logged after the run had ended."""
        try:
            on_disk = {line["seconds"]: line for line in read_run(self.path).history}
        except UsageError:  # `begin` will mend the file
            return history
        return [line | on_disk.get(line["seconds"], {}) for line in history]

    def begin(self, history: Sequence[Line]) -> None:
        """The run goes on after `history`. Later lines are of work that was lost."""
        self._check_held()
        (self.path / SUMMARY_FILE).unlink(missing_ok=True)
        for name in (NETWORK_FILE, PLAN_FILE, SUMMARY_FILE):
            remove_drafts(self.path / name)
        write_plan(self.path / PLAN_FILE, self._plan)
        self.checkpoints.path.mkdir(exist_ok=True)
        with (self.path / METRICS_FILE).open("r+b") as file:  # in place, as it holds the lock
            file.write(b"".join(map(_encode, history)))
            file.truncate()

    def save(self, weights: Callable[[str], dict[str, np.ndarray]], within: str = "") -> None:
        self._check_held()
        write_network(self.path / within, self._plan, weights)

    def log(self, line: Line, instead_of: Line | None = None) -> None:
        """Adds a line, or replaces the last."""
        if not self._locked.closed:  # the user may log after the run has ended
            self._check_held()
        with (self.path / METRICS_FILE).open("r+b") as file:
            old = b"" if instead_of is None else _encode(instead_of)
            start = file.seek(max(file.seek(0, os.SEEK_END) - len(old), 0))
            if file.read() != old:
                raise OccupiedError(f"{self.path} has gone on since this run; log to the newer one")
            file.seek(start)
            file.write(_encode(line))
            file.truncate()

    def finish(self, summary: dict[str, Any]) -> None:
        self._check_held()
        with writing(self.path / SUMMARY_FILE) as file:
            file.write(json.dumps(summary, indent=2).encode() + b"\n")

    def _has(self, name: str) -> bool:
        return (self.path / name).exists()

    def _held(self) -> bool:
        try:
            now = (self.path / METRICS_FILE).stat()
            return os.path.samestat(now, os.fstat(self._locked.fileno()))
        except (FileNotFoundError, NotADirectoryError, ValueError):  # the last if it is closed
            return False

    def _check_held(self) -> None:
        if not self._held():
            raise OccupiedError(
                f"{self.path} or its {METRICS_FILE} was removed, moved or replaced while this run "
                "was going, so the run stops; if it was moved, resume it at its new path"
            )

    def _lock(self, flags: int) -> Any:
        file = os.fdopen(os.open(self.path / METRICS_FILE, flags, 0o666), "rb")
        try:
            kind = fcntl.LOCK_SH if flags == os.O_RDONLY else fcntl.LOCK_EX
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise OccupiedError(
                f"{self.path} is in use by a run that is still going; let that end, or name "
                "another folder"
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                file.close()
                raise
            if kind == fcntl.LOCK_EX:
                logging.getLogger("partition").warning(
                    "The file system of %s has no locks (%s), so nothing keeps a second run out of "
                    "that folder.",
                    *(self.path, error.strerror),
                )
        return file

    def _check(self) -> None:
        path, resumable = self.path, bool(self.checkpoints.paths())
        if self._resume and resumable:
            return  # the checkpoint knows its model
        other = "name another folder"
        if resumable:
            other += ", or go on with it by resume=True (--resume)"
        if self._has(SUMMARY_FILE):
            lacks = " and has no checkpoint to resume from" * self._resume
            raise OccupiedError(
                f"{path} holds a finished run, which is never overwritten{lacks}; {other}"
            )
        if resumable:
            raise OccupiedError(f"{path} holds an unfinished run; {other}")
        # What a run leaves if it is killed before its first checkpoint, or before its first step.
        empty = self._has(METRICS_FILE) and not (path / METRICS_FILE).stat().st_size
        begun = self.checkpoints.path.is_dir() and self._has(PLAN_FILE)
        restarts = self._resume and (begun or (empty and not self._has(NETWORK_FILE)))
        for name in () if restarts else (NETWORK_FILE, METRICS_FILE):
            if self._has(name):
                raise OccupiedError(
                    f"{path} holds the {name} of other work, perhaps of an unfinished run; "
                    f"{other}, or remove this one"
                )
        if self._has(PLAN_FILE):
            same = read_plan(path / PLAN_FILE, self._plan.model) == self._plan
            if not (same or restarts):
                raise OccupiedError(f"{path / PLAN_FILE} is another plan; {other}")


class SavedRun(NamedTuple):
    path: Path
    history: list[Line]
    summary: dict[str, Any] | None  # None if it is unfinished


def read_run(path: Path) -> SavedRun:
    """The run may still be going."""
    metrics, history = local_path(path) / METRICS_FILE, []
    if not metrics.exists():
        fault = f"holds no {METRICS_FILE}" if path.is_dir() else "is no folder"
        raise MissingError(f"{path} {fault}; give the folder of a run")
    with reading(metrics, "a run's metrics"):
        lines = metrics.read_text("utf-8-sig").split("\n")
    for number, text in enumerate(lines, 1):
        try:
            line = parse_json(text)
        except ValueError:
            line = None
        if isinstance(line, dict) and all(is_number(line.get(key)) for key in _NEEDED):
            history.append(line)
        elif text.strip() and number < len(lines):  # the last may be half written
            raise UsageError(
                f"{metrics}, line {number}: {text[:60]!r} is not a JSON object with the numbers "
                f"{', '.join(_NEEDED)}; mend or remove that line"
            )
    return SavedRun(path, history, _read_summary(path))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < float("inf")


def _read_summary(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / SUMMARY_FILE).exists():
        return None
    with reading(path, "a run's summary"):
        return RUN_FORMAT.parse(path.read_bytes(), path)


def _encode(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"
