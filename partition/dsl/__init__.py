"""Layers, their connectivity and the model graph. Nothing here knows of devices."""

from partition.dsl.graph import Input, Model, sequential
from partition.dsl.layers import AvgPool, Dense, Local, MaxPool, Rescale

__all__ = ["AvgPool", "Dense", "Input", "Local", "MaxPool", "Model", "Rescale", "sequential"]
