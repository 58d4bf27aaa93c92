"""Replicas and parameter shards, for the strategies that have a parameter server."""

from partition.training.server.clocks import Clocks
from partition.training.server.inner import InnerReplica
from partition.training.server.replicas import Receipt, Replica, ReplicaOptions
from partition.training.server.rounds import Rounds
from partition.training.server.scheduler import Scheduler, by_home, in_order
from partition.training.server.servers import Server
from partition.training.server.shards import AveragingShard, OptimizingShard, VectorShard
