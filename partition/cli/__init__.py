"""The `partition` command: a thin layer over the Python interface."""

from partition.cli.commands import main

__all__ = ["main"]
