"""The versioned files of trained networks, checkpoints and runs."""

from partition.storage.checkpoints import Checkpoint, Checkpoints, LazyArrays, OnDemand
from partition.storage.networks import SavedNetwork, write_network
from partition.storage.runs import RUN_FORMAT, RunFolder, SavedRun, read_run
