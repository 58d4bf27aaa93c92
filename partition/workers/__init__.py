"""Where replicas and shards run. It imports nothing, so that a new process answers at once."""
