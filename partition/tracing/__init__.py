"""Ordinary JAX code: read from its jaxpr, split by its connectivity, and run in one `shard_map`."""

from partition.tracing.models import trace
from partition.tracing.split import split

__all__ = ["split", "trace"]
