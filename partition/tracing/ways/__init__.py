"""The ways in which each of JAX's operations can be divided along one axis."""
