"""`train`, and the strategies by which replicas work together."""

from partition.errors import ClusterError
from partition.training.loop import train
from partition.training.optimizer.ftrl import ftrl
from partition.training.optimizer.lazy import lazy
from partition.training.strategies.diloco import DiLoCo
from partition.training.strategies.downpour import Downpour
from partition.training.strategies.sandblaster import Sandblaster
from partition.training.strategies.sync import Sync

__all__ = ["ClusterError", "DiLoCo", "Downpour", "Sandblaster", "Sync", "ftrl", "lazy", "train"]
