"""Layers, their connectivity and the model graph. Nothing here knows of devices."""

from partition.dsl import layers
from partition.dsl.edges import edge_matrix
from partition.dsl.graph import Model, sequential
from partition.dsl.layers import *  # noqa: F403
from partition.dsl.nodes import Input
from partition.dsl.scan import Scan
from partition.dsl.weights import Weight

__all__ = ["Input", "Model", "Scan", "Weight", "edge_matrix", "sequential"]
__all__ += layers.__all__
