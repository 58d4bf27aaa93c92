"""Values as bytes for other processes: a line of JSON, and then the content of its arrays.

Others may reach the ports between processes. So a message names no code, and only the types that
are listed here can come out of one.
"""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from partition import errors
from partition.formats import parse_json
from partition.hardware.presets import Hardware, in_full
from partition.ir.parts import Parts
from partition.ir.placement import Choice, Split
from partition.planning.settings import Settings


def _error(kind: type[BaseException]) -> tuple[Any, Any]:
    def make(text: str, *notes: str) -> BaseException:
        error = kind(text)
        for note in notes:
            error.add_note(note)
        return error

    return lambda error: (str(error), *getattr(error, "__notes__", ())), make


_ERRORS = [x for x in vars(errors).values() if isinstance(x, type) and issubclass(x, Exception)]

# How each type is taken apart, and put together. A subclass arrives as its nearest class here.
_TYPES: dict[type, tuple[Callable[[Any], Any], Callable[..., Any]]] = {
    list: (iter, lambda *items: [*items]),
    tuple: (iter, lambda *items: items),
    Mapping: (lambda x: x.items(), lambda *pairs: dict(pairs)),
    SystemExit: (lambda error: [error.code], SystemExit),
    **{kind: _error(kind) for kind in _ERRORS},
    # The choices of a saved plan.
    Settings: (iter, Settings),
    Hardware: (lambda x: [in_full(x)], Hardware),
    Choice: (iter, Choice),
    Split: (lambda x: [x.value], Split),
    Parts: (lambda x: (x.owners, len(x.counts)), Parts),
}
_MAKERS = {kind.__name__: make for kind, (_, make) in _TYPES.items()}


def encode(value: Any) -> bytes:
    """Each entry refers to earlier ones by number, so what is shared is sent once, and stays so."""
    entries: list[Any] = []
    contents: list[Any] = []
    seen: dict[int, tuple[int, Any]] = {}  # with the value, so that its id is not used again

    def number(x: Any) -> int:
        if id(x) not in seen:
            entries.append(entry(x))
            seen[id(x)] = len(entries) - 1, x
        return seen[id(x)][0]

    def entry(x: Any) -> Any:
        if isinstance(x, np.ndarray | np.generic) and not (x.dtype.hasobject or x.dtype.fields):
            array = np.asarray(x, x.dtype.newbyteorder("="), order="C")
            contents.append(array.reshape(-1).view(np.uint8).data)
            name = array.dtype.str if array.dtype.kind in "SU" else array.dtype.name
            return {"dtype": name, "shape": x.shape, "scalar": isinstance(x, np.generic)}
        bases = [*type(x).__mro__, *[Mapping] * isinstance(x, Mapping)]
        if kind := next((base for base in bases if base in _TYPES), None):
            return [kind.__name__, *map(number, _TYPES[kind][0](x))]
        if isinstance(x, str | int | float | None):
            return x
        raise TypeError(f"a {type(x).__name__} cannot be sent to other processes; send plain data")

    number(value)
    return b"".join([json.dumps(entries).encode(), b"\n", *contents])


def decode(message: bytearray) -> Any:
    """Bytes after the end are ignored."""
    values: list[Any] = []
    offset = message.index(b"\n") + 1
    for entry in parse_json(message[:offset]):
        if isinstance(entry, dict):
            flat = np.frombuffer(message, entry["dtype"], math.prod(entry["shape"]), offset)
            offset += flat.nbytes
            entry = flat[0] if entry["scalar"] else flat.reshape(entry["shape"]).copy()
        elif isinstance(entry, list):
            entry = _MAKERS[entry[0]](*(values[number] for number in entry[1:]))
        values.append(entry)
    return values[-1]
