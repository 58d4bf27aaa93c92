"""One `shard_map` program: how arrays enter and leave it, and how a device runs its step."""
