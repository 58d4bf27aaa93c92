"""LIBSVM's text, which scikit-learn parses. A line is `label,label id:value id:value ...`."""

import codecs
import io
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from partition.errors import MissingError, UsageError
from partition.formats import open_unpacked, reading

_PIECE_BYTES = 8 << 20
_LONGEST_LINE = 1 << 28
_WIDEST = 2**31 - 1


class Parsed(NamedTuple):
    x: Any
    labels: np.ndarray  # of all lines, in order
    counts: np.ndarray  # of each line's labels


class Piece(NamedTuple):
    """Some of a file's lines that hold examples."""

    file: Path
    first: int  # the number of its first example
    lines: list[bytes]
    numbers: list[int]
    starts: list[int]

    def place(self, row: Any) -> str:
        return f"{self.file}: example {self.first + row} (line {self.numbers[row]})"

    def checked(self) -> Parsed:
        try:
            x, labels, counts = found = parse(self.lines)
        except MissingError:
            raise
        except (ValueError, OverflowError):
            self._blame()
            raise
        for values, lengths in (x.data, np.diff(x.indptr)), (labels, counts):
            if not (good := np.isfinite(values)).all():
                place = self.place(row_of(good.argmin(), lengths))
                raise UsageError(f"{place} has a NaN or an infinity; replace or drop it")
        return found

    def _blame(self) -> None:
        low, high = 0, len(self.lines)
        while True:
            middle = (low + high + 1) // 2
            try:
                parse(self.lines[low:middle])
                low = middle
            except (ValueError, OverflowError) as error:
                if (high := middle) == low + 1:
                    raise UsageError(
                        f"{self.place(low)} cannot be read ({str(error)[:100]}); it begins "
                        f"{self.lines[low][:60]!r}, and must be `label id:value ...`, with ids "
                        "that differ and are below 2³¹"
                    ) from error


def row_of(entry: Any, lengths: np.ndarray) -> int:
    return int(np.searchsorted(lengths.cumsum(), entry, "right"))


def pieces(path: Path, first: int) -> Iterator[Piece]:
    """`first` is the number of the file's first example."""
    with reading(path, "a LIBSVM file"), open_unpacked(path, "rb") as file:
        offset = file.seek(3 if file.read(3) == codecs.BOM_UTF8 else 0)
        piece = Piece(path, first, [], [], [])
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), b""), 1):
            if len(line) == _LONGEST_LINE:
                raise UsageError(f"{path}: line {number} is over 256 MB; give an example a line")
            if line.lstrip()[:1] not in (b"", b"#"):
                piece.lines.append(line)
                piece.numbers.append(number)
                piece.starts.append(offset)
            offset += len(line)
            if piece.lines and offset - piece.starts[0] >= _PIECE_BYTES:
                yield piece
                piece = Piece(path, piece.first + len(piece.lines), [], [], [])
        if piece.lines:
            yield piece


def parse(lines: list[bytes]) -> Parsed:
    try:
        from sklearn.datasets import load_svmlight_file
    except ImportError:
        raise MissingError("LIBSVM files need scikit-learn; pip install scikit-learn") from None
    load = partial(load_svmlight_file, n_features=_WIDEST, dtype=np.float32, zero_based=True)
    try:  # the usual lines, with one label and ids that ascend, take a fraction of the time
        x, y = load(io.BytesIO(b"\n".join(lines)))
        return Parsed(x, y, np.ones(len(y), np.int32))
    except ValueError:
        x, y = load(io.BytesIO(b"\n".join(map(_ascending, lines))), multilabel=True)
        return Parsed(x, np.fromiter(chain(*y), float), np.fromiter(map(len, y), np.int32))


def _ascending(line: bytes) -> bytes:
    words = [word for word in line.partition(b"#")[0].split() if not word.startswith(b"qid:")]
    labels = words[:1] if words and b":" not in words[0] else []
    pairs = sorted(words[len(labels) :], key=lambda word: int(word.partition(b":")[0]))
    if not words:
        raise ValueError("it has neither a label nor an id")
    return b" ".join(labels + pairs)
