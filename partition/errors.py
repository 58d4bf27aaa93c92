"""The errors that carry a message for the user, and the checks that every package makes."""

import difflib
import numbers
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class UsageError(ValueError):
    """A user's mistake. The message names the place, the value and the fix."""


class MissingError(UsageError, FileNotFoundError):
    """A file or folder that should be read is not there."""


class OccupiedError(UsageError, FileExistsError):
    """Writing would destroy something that the user may want."""


class TrainingError(RuntimeError):
    """A run that started well cannot go on."""


class ClusterError(TrainingError):
    """A cluster has lost more than a run can make up for, or has no room for it."""


@contextmanager
def prefixed(place: object) -> Iterator[None]:
    """Puts the place before the message of any `UsageError`."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


class LostError(TrainingError):
    """An actor's process has died, or has stalled and been ended. It never answers again."""


class ShardError(TrainingError):
    """A shard has failed, which no replica can make up for."""


class ShardLostError(ShardError, LostError):
    """A replica, which is itself alive, has found that a shard is lost."""


def whole_number(place: str, value: Any, least: int = 1, most: int | None = None) -> int:
    """`value` as an int, if it is one and in range."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{place} is {value!r}; it must be a whole number, {least} or more")
    if most is not None and int(value) > most:
        raise UsageError(f"{place} is {int(value):,}; the limit is {most:,}")
    return int(value)


def check_name(place: str, name: Any, known: Iterable[str]) -> None:
    """Refuses a name that is not among `known`, and suggests the nearest."""
    known = list(known)
    if isinstance(name, str) and name in known:
        return
    nearest = difflib.get_close_matches(str(name), known, n=1)
    hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
    choices = f"use one of {', '.join(map(repr, known))}" if known else "there is none to choose"
    raise UsageError(f"{place}: {name!r} is unknown{hint}; {choices}")
