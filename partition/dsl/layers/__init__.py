"""The layers. Each declares its connectivity, its output and its weights, and nothing more."""

from partition.dsl.layers.custom import Custom
from partition.dsl.layers.elementwise import Activation, Dropout, Rescale
from partition.dsl.layers.graphs import Aggregate, EdgeSoftmax, Gather, Propagate
from partition.dsl.layers.joins import Add, Concat, Flatten, Map, Multiply, Reshape
from partition.dsl.layers.loops import ScanInput, ScanOutput, ScanVectors
from partition.dsl.layers.matrices import Dense, Linear, Sparse
from partition.dsl.layers.norms import BatchNorm, LayerNorm, LocalContrastNorm
from partition.dsl.layers.pools import AvgPool, L2Pool, MaxPool
from partition.dsl.layers.values import Constant, Parameter
from partition.dsl.layers.windows import Conv, Local, LocalTranspose

__all__ = [
    "Activation",
    "Add",
    "Aggregate",
    "AvgPool",
    "BatchNorm",
    "Concat",
    "Constant",
    "Conv",
    "Custom",
    "Dense",
    "Dropout",
    "EdgeSoftmax",
    "Flatten",
    "Gather",
    "L2Pool",
    "LayerNorm",
    "Linear",
    "Local",
    "LocalContrastNorm",
    "LocalTranspose",
    "Map",
    "MaxPool",
    "Multiply",
    "Parameter",
    "Propagate",
    "Rescale",
    "Reshape",
    "ScanInput",
    "ScanOutput",
    "ScanVectors",
    "Sparse",
]
