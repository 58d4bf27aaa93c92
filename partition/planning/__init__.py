"""Chooses each layer's owners and split, and predicts what a step costs. It needs no JAX."""

from partition.hardware.presets import Hardware
from partition.planning.making import plan
from partition.planning.plans import Plan

__all__ = ["Hardware", "Plan", "plan"]
