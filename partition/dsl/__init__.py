"""Layers and models. Nothing here knows of devices."""

from partition.dsl.calls import Input
from partition.dsl.edges import edge_matrix
from partition.dsl.graph_input import GraphInput
from partition.dsl.layers import *  # noqa: F403
from partition.dsl.models import Model, sequential
from partition.dsl.scan import Scan
from partition.dsl.weights import Weight
