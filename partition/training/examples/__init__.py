"""A run's examples: which sets it has, their labels, and their way to the devices."""
