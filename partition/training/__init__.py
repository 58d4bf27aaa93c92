"""`train`, and the strategies by which replicas work together."""

from partition.errors import ClusterError
from partition.training.downpour import Downpour
from partition.training.loop import train
from partition.training.sandblaster import Sandblaster
from partition.training.sync import Sync

__all__ = ["ClusterError", "Downpour", "Sandblaster", "Sync", "train"]
