"""Runs a plan: index tables, the exchange of halos, and the `Network` that holds the weights."""

from partition.runtime.devices import use_cpu_devices
from partition.runtime.network import Network
from partition.runtime.serving import load

__all__ = ["Network", "load", "use_cpu_devices"]
