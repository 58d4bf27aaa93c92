"""A run's checkpoints. Each is a folder with a JSON record and named arrays, which Orbax writes.

A checkpoint gets its name only once it is whole, and has checksums, since Orbax keeps none.
"""

import json
import logging
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from partition.errors import UsageError
from partition.formats import Format

LazyArrays = dict[str, Callable[[], np.ndarray]]  # each call makes a copy, which nothing changes

_FORMAT = Format("checkpoint", 1)
_RECORD = "checkpoint.json"
_NAME = re.compile(r"step-(\d+)-epoch-(\d+)")
_KEPT = 2
_BUNDLE_BYTES = 256 << 20  # arrays are written and read in bundles, so that few are in memory


class _DamagedError(Exception):
    pass


class Checkpoint:
    """One that has been read through and found whole."""

    def __init__(self, path: Path) -> None:
        self.path, self._bundle = path, lru_cache(maxsize=1)(self._read_bundle)
        try:
            text = (path / _RECORD).read_bytes()
            _check_record(json.loads(text))  # first, so that damage is not taken for a new format
            document = _FORMAT.parse(text, path)
            self.record: dict[str, Any] = document["record"]
            self._entries = {tuple(entry["name"]): entry for entry in document["arrays"]}
            for entry in document["arrays"]:
                if _checksum(self._array(entry)) != entry["crc32"]:
                    raise _DamagedError("an array is not the one that was written")
        except (UsageError, MemoryError, _DamagedError):
            raise
        except Exception as error:  # Orbax raises plain Exception too
            raise _DamagedError(_brief(error)) from error

    def group(self, name: str) -> Mapping[str, np.ndarray]:
        """Its arrays are read when they are asked for."""
        entries = {key[1]: entry for key, entry in self._entries.items() if key[0] == name}
        return _Group(entries, self._array)

    def _array(self, entry: dict[str, Any]) -> np.ndarray:
        if entry["bundle"] is None:
            return np.empty(entry["shape"], np.float32)
        return np.asarray(self._bundle(int(entry["bundle"]))[entry["key"]]).reshape(entry["shape"])

    def _read_bundle(self, number: int) -> dict[str, np.ndarray]:
        with _orbax() as orbax:
            return orbax.restore(self.path.resolve() / f"arrays-{number}")


class _Group(Mapping[str, np.ndarray]):
    def __init__(self, entries: dict[str, Any], read: Callable[[Any], np.ndarray]) -> None:
        self._entries, self._read = entries, read

    def __getitem__(self, name: str) -> np.ndarray:
        return self._read(self._entries[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


class Checkpoints:
    """The folder of them. Only the holder of the run's lock may use it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def paths(self) -> list[Path]:
        """The newest first."""
        names = {path: _NAME.fullmatch(path.name) for path in self._path.glob("step-*")}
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
                f"every checkpoint in {self._path} is damaged ({found}); restore one from a copy, "
                "or start a new run with weights=pt.load(run).get_weights()"
            )
        return None

    def write(
        self, step: int, epoch: int, record: dict[str, Any], groups: Mapping[str, LazyArrays]
    ) -> None:
        """Older checkpoints are removed only after this one is safe."""
        final, draft = self._path / f"step-{step}-epoch-{epoch}", self._path / ".draft"
        shutil.rmtree(draft, ignore_errors=True)  # of a run that was killed
        try:
            draft.mkdir(parents=True)
            arrays = _write_arrays(draft.resolve(), groups)
            document = _FORMAT.stamp({"record": record, "arrays": arrays})
            document["crc32"] = _checksum_of_record(document)
            (draft / _RECORD).write_text(json.dumps(document))
            for path in [*draft.rglob("*"), draft]:
                _sync(path)
            draft.rename(final)
            _sync(self._path)
            for old in self.paths()[_KEPT:]:
                shutil.rmtree(old.rename(draft))  # so that none is ever half there
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _write_arrays(folder: Path, groups: Mapping[str, LazyArrays]) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    bundle: dict[str, np.ndarray] = {}
    names, number = [(group, name) for group in groups for name in groups[group]], 0
    for i, (group, name) in enumerate(names):
        array = groups[group][name]()
        place = {"bundle": number if array.size else None, "key": str(i)}
        entries.append({"name": [group, name], "shape": array.shape, **place})
        entries[-1]["crc32"] = _checksum(array)
        if array.size:  # Orbax refuses empty ones
            bundle[str(i)] = array
        if bundle and (
            i + 1 == len(names) or sum(x.nbytes for x in bundle.values()) > _BUNDLE_BYTES
        ):
            with _orbax() as orbax:
                orbax.save(folder / f"arrays-{number}", bundle)
            bundle, number = {}, number + 1
    return entries


def _orbax() -> Any:
    import orbax.checkpoint as ocp  # which imports JAX

    # Weights hardly compress.
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.ravel().view(np.uint8).data)


def _checksum_of_record(document: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({k: v for k, v in document.items() if k != "crc32"}).encode())


def _check_record(document: dict[str, Any]) -> None:
    if _checksum_of_record(document) != document["crc32"]:
        raise _DamagedError(f"{_RECORD} is not the one that was written")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _brief(error: Exception) -> str:
    return (
        f"{type(error).__name__}: {str(error).splitlines()[0][:120]}" if str(error) else repr(error)
    )
