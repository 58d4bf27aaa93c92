"""What all saved files share: a kind and a version, atomic writing, and errors on reading."""

import bz2
import gzip
import json
import lzma
import os
import re
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from partition.errors import MissingError, OccupiedError, UsageError

PathLike = str | os.PathLike[str]

PLAN_FILE, NETWORK_FILE = "plan.json", "network.npz"
METRICS_FILE, SUMMARY_FILE = "metrics.jsonl", "summary.json"

_DEEPEST = 100  # of JSON, so that no code that walks it runs out of stack
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


@dataclass(frozen=True)
class Format:
    """One kind of JSON document, and the version of it that this release writes."""

    kind: str
    version: int

    def stamp(self, content: dict[str, Any]) -> dict[str, Any]:
        return {"format": f"partition {self.kind}", "version": self.version, **content}

    def parse(self, text: bytes, path: Path) -> dict[str, Any]:
        document = parse_json(text)
        if not isinstance(document, dict) or document.get("format") != f"partition {self.kind}":
            raise UsageError(f"{path} is not a saved {self.kind}; check the path")
        if document["version"] > self.version:
            raise UsageError(
                f"{path} has format version {document['version']}, and this release reads up to "
                f"{self.version}; upgrade jax-partition"
            )
        return document


def parse_json(text: str | bytes | bytearray) -> Any:
    with suppress(RecursionError):
        level = [document := json.loads(text)]
        for _ in range(_DEEPEST + 1):
            if not (nested := [x for x in level if isinstance(x, dict | list)]):
                return document
            level = [y for x in nested for y in (x.values() if isinstance(x, dict) else x)]
    raise ValueError(f"its JSON is nested more than {_DEEPEST} deep")


def local_path(given: PathLike) -> Path:
    """Refuses a URL, which would name a local folder such as "gs:"."""
    path = Path(given)  # which keeps only one of a URL's two slashes
    if url := re.match(r"([A-Za-z][\w+.-]+):(?:/|$)", str(path)):
        raise UsageError(
            f"{url[1]}://{str(path)[url.end() :]} is a URL, and only local paths can be used; "
            "download a file first, or mount its bucket and give the path there (as with "
            "`gcsfuse BUCKET FOLDER`, or `rclone mount REMOTE:BUCKET FOLDER --vfs-cache-mode full`)"
        )
    return path


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Turns whatever a missing, cut or garbled file raises into one message that names it."""
    if not local_path(path).exists():
        raise MissingError(f"{path} does not exist; give the path of {what}")
    try:
        yield
    except UsageError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        EOFError,
        RecursionError,
        OSError,
        lzma.LZMAError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise UsageError(
            f"{path} cannot be read as {what} ({type(error).__name__}: {error}); "
            "check the path, and replace the file if it is damaged"
        ) from error


def unpacked_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _OPENERS else path


def open_unpacked(path: Path, mode: str, **options: Any) -> Any:
    """For reading a file that its suffix may show to be compressed."""
    return _OPENERS.get(path.suffix.lower(), open)(path, mode, **options)


def open_hdf5(path: Path) -> Any:
    """For reading. It is locked if the file system can, since HDF5 refuses to have one file open
    both with and without a lock, and the user's own code may open it too."""
    import h5py

    try:
        return h5py.File(path, "r")
    except BlockingIOError:
        raise OccupiedError(
            f"{path} is open for writing in another program; close it there"
        ) from None
    except OSError as error:
        if "unable to lock" not in str(error):
            raise
        return h5py.File(path, "r", locking=False)


def check_not_finished(folder: Path) -> None:
    if (folder / SUMMARY_FILE).exists():
        raise OccupiedError(
            f"{folder} holds a finished run, which is never overwritten; name another folder"
        )


def check_exportable(size: int) -> None:
    """Both formats address their content with 31 bits."""
    if size > 2e9:
        raise UsageError(
            f"export: the model's weights and tables take {size / 1e9:.1f} GB or more, and the "
            "limit is 2 GB; serve it with pt.load, or export part of it by pt.load(..., outputs=)"
        )


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole. A link is followed."""
    if local_path(path).is_dir():
        raise UsageError(f"{path} is a folder; give the name of a file to write")
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is a pipe or a device; give the name of a file to write")
    for each in (path, path.resolve()):
        if each.name in (PLAN_FILE, NETWORK_FILE, METRICS_FILE, SUMMARY_FILE) and each.exists():
            check_not_finished(each.parent)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Those that `writing` left when its process was killed."""
    for draft in path.parent.glob(f".{path.name}.{'[0-9a-f]' * 8}"):
        draft.unlink()
