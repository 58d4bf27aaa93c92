"""Where examples come from, how they are checked, and the order in which they are used."""

from partition.data.batches import Batch, Batches, Position
from partition.data.examples import Examples
from partition.data.labels import Labels
from partition.data.libsvm_files import is_libsvm
from partition.data.npy import read_array
from partition.data.sources import held_out, open_data
