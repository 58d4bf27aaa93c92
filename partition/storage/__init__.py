"""The versioned files of trained networks and of runs."""

from partition.storage.networks import SavedNetwork, write_network
from partition.storage.runs import RUN_FORMAT, RunFolder

__all__ = ["RUN_FORMAT", "RunFolder", "SavedNetwork", "write_network"]
