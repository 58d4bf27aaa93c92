"""Replicas and parameter shards, for the strategies that have a parameter server."""

from partition.training.server.actors import Backend, Remote
from partition.training.server.clocks import Clocks
from partition.training.server.crew import Crew, by_home, in_order
from partition.training.server.replicas import Habits, Receipt
from partition.training.server.servers import Server
from partition.training.server.shards import OptimizingShard, VectorShard
from partition.training.server.threads import Threads

__all__ = [
    "Backend",
    "Clocks",
    "Crew",
    "Habits",
    "OptimizingShard",
    "Receipt",
    "Remote",
    "Server",
    "Threads",
    "VectorShard",
    "by_home",
    "in_order",
]
