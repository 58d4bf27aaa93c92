"""Runs a plan: index tables, the exchange of halos, and the `Network` that holds the weights."""

from partition.runtime.loading import load
from partition.runtime.mesh.devices import use_cpu_devices
from partition.runtime.network import Network

__all__ = ["Network", "load", "use_cpu_devices"]
