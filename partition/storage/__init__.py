"""The versioned files of trained networks, checkpoints and runs."""

from partition.storage.checkpoints import Checkpoint, Checkpoints, LazyArrays
from partition.storage.networks import SavedNetwork, write_network
from partition.storage.runs import RUN_FORMAT, RunFolder, SavedRun, read_run

__all__ = [
    "RUN_FORMAT",
    "Checkpoint",
    "Checkpoints",
    "LazyArrays",
    "RunFolder",
    "SavedNetwork",
    "SavedRun",
    "read_run",
    "write_network",
]
