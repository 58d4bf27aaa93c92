"""Run on each of two hosts, as the manual's script is. It is given a rank and a folder."""

import sys

import jax
from distributed import train

import partition as pt

rank, folder = int(sys.argv[1]), sys.argv[2]
jax.distributed.initialize(
    "host1:7000", 2, rank, cluster_detection_method="deactivate", heartbeat_timeout_seconds=20
)
train(devices=1, epochs=4, strategy=pt.Sync(2), out=folder, resume=True)
