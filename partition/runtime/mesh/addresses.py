"""The address at which CPU processes under `jax.distributed` reach each other.

Gloo listens wherever the host's name resolves to, and JAX has no option for that. On Debian and
Ubuntu that is 127.0.1.1, which no other host reaches.
"""

import ipaddress
import socket
from contextlib import suppress
from functools import partial
from typing import Any

import jax
from jaxlib import xla_client

_KEY = "partition/the coordinator as seen by"
_WAIT_MILLISECONDS = 60_000

_native: Any = xla_client._xla
_make = _native.make_gloo_tcp_collectives


def listen_at(address: str | None) -> None:
    """For when JAX starts. With None, it is the one from which the coordinator is reached."""
    own = partial(_make, hostname=address) if address else _toward_coordinator
    _native.make_gloo_tcp_collectives = own


def _toward_coordinator(distributed_client: Any, **options: Any) -> Any:
    # Where none can be found, as behind a proxy, JAX's own choice stands.
    with suppress(OSError, jax.errors.JaxRuntimeError):
        options = {"hostname": _own_address(distributed_client)} | options
    return _make(distributed_client=distributed_client, **options)


def _own_address(client: Any) -> str:
    state: Any = jax._src.distributed.global_state  # no public function gives the address
    host, _, port = state.coordinator_address.rpartition(":")
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(found, key=lambda each: each[0])  # IPv4, if there is both
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # which sends nothing
        own, theirs = probe.getsockname()[0], probe.getpeername()[0]
    client.key_value_set(f"{_KEY} {state.process_id}", theirs, True)
    if not _is_loopback(own):
        return own
    # This is the coordinator's host, whose address the others know.
    keys = (f"{_KEY} {number}" for number in range(state.num_processes))
    seen = (client.blocking_key_value_get(key, _WAIT_MILLISECONDS) for key in keys)
    return next((address for address in seen if not _is_loopback(address)), own)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
