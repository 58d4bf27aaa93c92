"""This machine's own figures, which `partition calibrate` measures once.

They change only predicted times. The planner decides by the preset, so that a model gets the same
plan on every machine.
"""

import os
import platform
from pathlib import Path

from partition.errors import UsageError
from partition.formats import writing
from partition.hardware.machine import cores
from partition.hardware.presets import Hardware, in_full


def figures_file() -> Path:
    """One for each host and number of cores, since hosts may share a home folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    usual = cache / "partition" / f"{platform.node()}-{cores()}-cores.txt"
    return Path(os.environ.get("PARTITION_CALIBRATION") or usual)


def remember(hardware: Hardware) -> None:
    with writing(figures_file()) as file:
        file.write(f"{in_full(hardware)}\n".encode())


def as_measured(hardware: Hardware) -> Hardware:
    """The "cpu" preset stands for this machine, unless some of its figures were changed."""
    if hardware != Hardware() or not os.path.isfile(path := figures_file()):
        return hardware
    try:
        return Hardware(path.read_text("utf-8-sig", "replace"))
    except UsageError as error:
        raise UsageError(f"{path}: {error}; or delete that file, or calibrate again") from None
