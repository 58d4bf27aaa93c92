"""The strategies, by the names that commands and summaries use."""

from partition.training.job import Job, Trainer
from partition.training.strategies.diloco import DiLoCo
from partition.training.strategies.downpour import Downpour
from partition.training.strategies.sandblaster import Sandblaster
from partition.training.strategies.sync import Sync
from partition.workers.actors import Backend

Strategy = Sync | Downpour | DiLoCo | Sandblaster
STRATEGIES = {kind.__name__.lower(): kind for kind in (Sync, Downpour, DiLoCo, Sandblaster)}
