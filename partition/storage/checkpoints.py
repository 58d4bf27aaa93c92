"""A run's checkpoints. Each is a folder with a JSON record and named arrays, which Orbax writes.

A checkpoint gets its name only once it is whole, and has its files' checksums: Orbax keeps none.
"""

import errno
import json
import logging
import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from partition.errors import UsageError
from partition.formats import Format, parse_json, reading

LazyArrays = dict[str, Callable[[], np.ndarray]]  # each call makes a copy, which nothing changes

_FORMAT = Format("checkpoint", 3)  # an optimiser's state is always that for `get_weights()`
_RECORD = "checkpoint.json"
_NAME = re.compile(r"step-(\d+)-epoch-(\d+)")
_KEPT = 2
_SLACK_BYTES = 1 << 18  # for Orbax's own files
_BUNDLE_BYTES = 256 << 20  # arrays are written and read in bundles, so that few are in memory


class _DamagedError(Exception):
    pass


class Checkpoint:
    """One whose files have been read through and found whole."""

    def __init__(self, path: Path) -> None:
        self.path, self._bundle = path, lru_cache(maxsize=1)(partial(_read_bundle, path))
        try:
            text = (path / _RECORD).read_bytes()
            _check_record(text)  # first, so that damage is not taken for a newer format
            document = _FORMAT.parse(text, path)
            for name, checksum in document["files"].items():
                if _checksum(path / name) != checksum:
                    raise _DamagedError(f"{name} is not the file that was written")
        except OSError as error:
            raise _DamagedError(f"{Path(error.filename or path).name}: {error.strerror}") from error
        self.record: dict[str, Any] = document["record"]
        self._entries = {tuple(entry["name"]): entry for entry in document["arrays"]}

    def group(self, name: str) -> Mapping[str, np.ndarray]:
        """Its arrays are read when they are asked for."""
        own = {key: entry for (group, key), entry in self._entries.items() if group == name}
        return OnDemand({key: partial(self._array, entry) for key, entry in own.items()})

    def _array(self, entry: dict[str, Any]) -> np.ndarray:
        if entry["bundle"] is None:
            return np.empty(entry["shape"], np.float32)
        return np.asarray(self._bundle(int(entry["bundle"]))[entry["key"]]).reshape(entry["shape"])


def _read_bundle(checkpoint: Path, number: int) -> dict[str, np.ndarray]:
    with reading(checkpoint, "a checkpoint"), _orbax(checkpoint) as (orbax, folder):
        return orbax.restore(folder / f"arrays-{number}")


class OnDemand(Mapping[str, np.ndarray]):
    """Makes each of the `arrays` when it is asked for, and keeps none."""

    def __init__(self, arrays: LazyArrays) -> None:
        self.arrays = arrays

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)


class Checkpoints:
    """The folder of them. `check_held` raises an error once the run has lost its lock, so that a
    write that is still under way comes to nothing."""

    def __init__(self, path: Path, check_held: Callable[[], None] = lambda: None) -> None:
        self.path, self._check_held = path, check_held

    def paths(self) -> list[Path]:
        """The newest first."""
        names = {path: _NAME.fullmatch(path.name) for path in self.path.glob("step-*")}
        order = {path: [*map(int, name.groups())] for path, name in names.items() if name}
        return sorted(order, key=order.__getitem__, reverse=True)

    def newest(self) -> Checkpoint | None:
        """The newest that is whole. Damaged ones are set aside, if there is one to go back to."""
        faults: dict[Path, _DamagedError] = {}
        for path in self.paths():
            try:
                checkpoint = Checkpoint(path)
            except _DamagedError as fault:
                faults[path] = fault
                continue
            for damaged, reason in faults.items():
                aside = damaged.rename(f"{damaged}.damaged-{uuid.uuid4().hex[:4]}")
                logging.getLogger("partition").warning(
                    "The checkpoint %s is damaged (%s), so the run goes on from %s. The damaged "
                    "one is now %s, and can be removed.",
                    *(damaged, reason, path.name, aside.name),
                )
            return checkpoint
        if faults:
            found = "; ".join(f"{path.name}: {fault}" for path, fault in faults.items())
            raise UsageError(
                f"every checkpoint in {self.path} is damaged ({found}); restore one from a copy, "
                "or start a new run with weights=pt.load(folder).get_weights()"
            )
        return None

    def write(
        self, step: int, epoch: int, record: dict[str, Any], groups: Mapping[str, LazyArrays]
    ) -> None:
        """Older checkpoints are removed only after this one is safe."""
        self._check_held()
        for stale in self.path.glob(".draft-*"):  # of a run that was killed
            shutil.rmtree(stale, ignore_errors=True)
        draft = self.path / f".draft-{uuid.uuid4().hex[:8]}"
        try:
            draft.mkdir(parents=True)
            arrays = _write_arrays(draft, groups)
            files = {
                str(p.relative_to(draft)): _checksum(p) for p in draft.rglob("*") if p.is_file()
            }
            document = _FORMAT.stamp({"record": record, "arrays": arrays, "files": files})
            document["crc32"] = _checksum_of_record(document)
            (draft / _RECORD).write_text(json.dumps(document))
            for path in [*draft.rglob("*"), draft]:
                _sync(path)
            self._check_held()
            draft.rename(self.path / f"step-{step}-epoch-{epoch}")
            _sync(self.path)
            for old in self.paths()[_KEPT:]:
                shutil.rmtree(old.rename(draft))  # so that none is ever half there
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def check_renaming(folder: Path) -> None:
    """So that a mount that cannot rename folders is found before the first step."""
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as trial:
        (draft := Path(trial, "a")).mkdir()
        (draft / _RECORD).touch()
        try:
            draft.rename(draft.with_name("b"))
        except OSError as error:
            raise UsageError(
                f"{folder} is on a file system that cannot rename folders ({error.strerror}), "
                "which checkpoints need; use another disk, or for gcsfuse a bucket with a "
                "hierarchical namespace or --rename-dir-limit=1000"
            ) from None


def _write_arrays(folder: Path, groups: Mapping[str, LazyArrays]) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    bundle: dict[str, np.ndarray] = {}
    names, number = [(group, name) for group in groups for name in groups[group]], 0
    for i, (group, name) in enumerate(names):
        array = groups[group][name]()
        place = {"bundle": number if array.size else None, "key": str(i)}
        entries.append({"name": [group, name], "shape": array.shape, **place})
        if array.size:  # Orbax refuses empty ones
            bundle[str(i)] = array
        size = sum(x.nbytes for x in bundle.values())
        if bundle and (i + 1 == len(names) or size > _BUNDLE_BYTES):
            if shutil.disk_usage(folder).free < size + _SLACK_BYTES:  # Orbax fails noisily
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            with _orbax(folder) as (orbax, plain):
                orbax.save(plain / f"arrays-{number}", bundle)
            bundle, number = {}, number + 1
    return entries


@contextmanager
def _orbax(folder: Path) -> Iterator[tuple[Any, Path]]:
    """A checkpointer, and a path to the folder that it can use."""
    import orbax.checkpoint as ocp  # which imports JAX

    def of_other_work(record: logging.LogRecord) -> bool:
        return folder.name not in record.getMessage()

    with ExitStack() as stack:
        # Orbax logs a traceback from each of its threads for an error that it also raises.
        logging.getLogger("absl").addFilter(of_other_work)
        stack.callback(logging.getLogger("absl").removeFilter, of_other_work)
        path = folder.resolve()
        if re.search(r"[\[\\]", str(path)):  # which it would take for a pattern, or a separator
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), folder.name)
            path.symlink_to(folder.resolve())
        # Of several processes, only the first comes here, and it must not wait for the others.
        alone = {"multiprocessing_options": ocp.options.MultiprocessingOptions(0, {0})}
        handler = ocp.PyTreeCheckpointHandler(use_compression=False, **alone)  # it gains little
        yield stack.enter_context(ocp.Checkpointer(handler, **alone)), path


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _checksum_of_record(document: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({k: v for k, v in document.items() if k != "crc32"}).encode())


def _check_record(text: bytes) -> None:
    with suppress(ValueError, LookupError, AttributeError):
        if _checksum_of_record(document := parse_json(text)) == document["crc32"]:
            return
    raise _DamagedError(f"{_RECORD} is not the file that was written")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
