"""The `partition` command: a thin layer over the Python interface."""

from partition.cli.app import main
