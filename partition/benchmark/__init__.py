"""Times training on this machine, beside the machine's measured limits."""

from partition.benchmark.scores import Wishes, bench

__all__ = ["Wishes", "bench"]
