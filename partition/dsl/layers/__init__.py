"""The layers. Each checks its arguments, and expands to primitives."""

from partition.dsl.layers.conv_transpose import ConvTranspose
from partition.dsl.layers.custom import Custom
from partition.dsl.layers.elementwise import Activation, Dropout, Rescale
from partition.dsl.layers.global_pool import GlobalPool
from partition.dsl.layers.graphs import Aggregate, EdgeSoftmax, Gather, Propagate
from partition.dsl.layers.group_norm import GroupNorm
from partition.dsl.layers.joins import Add, Concat, Map, Multiply
from partition.dsl.layers.loops import ScanInput, ScanOutput, ScanVectors
from partition.dsl.layers.matrices import Dense, Linear, Sparse
from partition.dsl.layers.norms import BatchNorm, LayerNorm, LocalContrastNorm
from partition.dsl.layers.pools import AvgPool, L2Pool, MaxPool
from partition.dsl.layers.reshaping import Flatten, Reshape
from partition.dsl.layers.traced import Module, Traced
from partition.dsl.layers.upsample import Upsample
from partition.dsl.layers.values import Constant, Parameter
from partition.dsl.layers.windows import Conv, Local, LocalTranspose
