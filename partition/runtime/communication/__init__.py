"""The messages between the parts of a replica, and between replicas."""
