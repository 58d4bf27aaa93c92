"""Which files are LIBSVM's, and which of them are for training, validation and testing."""

import re
from collections import defaultdict
from pathlib import Path

from partition.errors import UsageError
from partition.formats import open_unpacked, reading, unpacked_name

_SUFFIXES = ".svm", ".libsvm"
_EXAMPLE = re.compile(rb"^(?:\xef\xbb\xbf)?[-+\d.,eE \t]*(?:qid:\d+[ \t]+)?\b\d+:[-+.\d]", re.M)
_WORDS = {
    "train": {"tr", "train", "training"},
    "val": {"val", "valid", "validation"},
    "test": {"t", "test", "testing"},
}


def is_libsvm(path: Path) -> bool:
    """By its suffix or its first lines, since sets are published under any name."""
    if not path.is_file() or _has_suffix(path):
        return path.is_file()
    with reading(path, "data"), open_unpacked(path, "rb") as file:
        return b"\0" not in (start := file.read(1 << 16)) and bool(_EXAMPLE.search(start))


def find_parts(folder: Path) -> dict[str, list[Path]]:
    """Files such as train-1.svm and train-2.svm, of which each half may have several."""
    files = [*filter(_has_suffix, _files(folder))]
    found = {half: [f for f in files if f.name.lower().startswith(half)] for half in _WORDS}
    return {half: own for half, own in found.items() if own}


def find_published(folder: Path) -> dict[str, list[Path]]:
    """One file for each half, such as a9a and a9a.t, or rcv1_train.binary and rcv1_test.binary."""
    found = defaultdict(list)
    for file in filter(is_libsvm, _files(folder)):
        words = {*re.split(r"[\W_]", file.name.lower())}
        found[next((half for half, own in _WORDS.items() if own & words), "")].append(file)
    if unmarked := found.pop("", None):  # beside a file for training, it is the undivided set
        found.setdefault("train", unmarked)
    for half, own in found.items():
        if len(own) > 1:
            raise UsageError(
                f"{folder} has both {own[0].name} and {own[1].name}; keep one data set in a "
                f"folder, or if they are parts of one, name them {half}-1.svm and {half}-2.svm"
            )
    return {**found}


def _has_suffix(path: Path) -> bool:
    return unpacked_name(path).suffix.lower() in _SUFFIXES


def _files(folder: Path) -> list[Path]:
    """A file that was unpacked stands for its archive."""
    files = sorted(folder.glob("[!.]*"))
    return [file for file in files if (plain := unpacked_name(file)) == file or not plain.exists()]
