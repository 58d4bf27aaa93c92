"""The data that a command's flags name."""

from pathlib import Path
from typing import Any

from partition.cli.options import pairs
from partition.data.sources import HALVES, Renamed
from partition.errors import UsageError


def source(data: str | Path | None, datasets: list[str] | None, own: bool = True) -> Any:
    """A file that is not the command's `own` --data takes only names such as x=images."""
    names = pairs("--dataset", datasets, "x_train=images")
    if not own:
        names = {k: v for k, v in names.items() if k.rpartition("_")[2] not in HALVES}
    return Renamed(Path(data), names, own) if names and data is not None else data


def named_half(datasets: list[str] | None) -> str:
    """Of the examples to measure or predict: those that the user has named, or the test ones."""
    ends = {name.rpartition("_")[2] for name in pairs("--dataset", datasets, "x=images")}
    return "test" if not ends or "test" in ends else "val" if "val" in ends else "train"


def class_weights(text: str | None) -> Any:
    if text is None or text == "balanced":
        return text
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise UsageError(
            f"--class-weight is {text!r}; give balanced, or a number for each class, as in 1,5"
        ) from None
