"""All that primitives call, to compute on one device."""

from partition.kernels.buffers import add_at, take
from partition.kernels.graphs import aggregate, for_comparing, gather, largest, propagate, softmax
from partition.kernels.norms import row_norm
from partition.kernels.operations import *  # noqa: F403
from partition.kernels.ragged import End, Ragged
from partition.kernels.sitewise import Groups, Operands, map_sites
from partition.kernels.varying import vary_like, zeros
