"""Replicas and shards on Ray. Nothing is imported here, so that a new process answers at once."""
