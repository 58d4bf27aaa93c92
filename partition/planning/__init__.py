"""Who owns each site, which messages that takes, and what it costs. NumPy only, and no weights."""

from partition.planning.planner import plan
from partition.planning.plans import Plan

__all__ = ["Plan", "plan"]
