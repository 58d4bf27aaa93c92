"""The examples a second that each strategy is predicted to reach, over the hardware's network.

Each part's shard has a port to itself, and answers one call at a time. An epoch is taken to be
long, so what happens between epochs is left out.
"""

import math
from typing import NamedTuple

from partition.hardware.presets import Hardware

INNER_STEPS = 10, 20, 50, 100, 200, 500  # the last is the paper's
_BUSY = 0.9  # the share of a round that is enough to spend on inner steps
_PORTIONS = 8  # in one of Sandblaster's pushes
_UPDATE_PASSES = 8  # over a shard's weights


class Calls(NamedTuple):
    """What a call to a replica or a shard costs, beside the network."""

    seconds: float
    bandwidth: float  # at which its caller, and again its receiver, packs or unpacks arrays


# Measured on CPUs.
_ON_THREADS, _ON_RAY = Calls(1e-4, Hardware().memory_bandwidth), Calls(1.5e-3, 0.6e9)


class Replicas(NamedTuple):
    """Sizes are the bytes for one shard."""

    replicas: int
    batch: int
    computing: float  # the seconds of one replica's step
    summing: float  # those of Sync's all-reduce
    whole: float  # all weights
    touched: float  # those that a batch reads
    hardware: Hardware
    remote: bool  # whether they are on several hosts

    def speeds(self, inner_steps: int) -> dict[str, float]:
        seconds = {
            "sync": self.computing + self.summing,
            "downpour": self._downpour(),
            "diloco": self.computing + self._meeting() / inner_steps,
            "sandblaster": self._sandblaster(),
        }
        return {name: self.replicas * self.batch / each for name, each in seconds.items()}

    def inner_steps(self) -> int:
        """The fewest that keep the replicas busy."""
        needed = _BUSY / (1 - _BUSY) * self._meeting() / self.computing
        return next((n for n in INNER_STEPS if n >= needed), INNER_STEPS[-1])

    def _downpour(self) -> float:
        """A push, whose answer is the next fetch, overlaps the next order and its step."""
        wire, packing, update = self._costs(self.touched)
        exchange = self._trip + 2 * wire + 4 * packing + update
        working = self._trip + self.computing + 2 * packing
        return max(exchange, working, self.replicas * max(wire, 2 * packing + update))

    def _meeting(self) -> float:
        """An order, a fetch and a push, which all replicas make at once."""
        wire, packing, update = self._costs(self.whole)
        return 3 * self._trip + 2 * (self.replicas * max(wire, packing) + packing) + update

    def _sandblaster(self) -> float:
        wire, packing, _ = self._costs(min(self.whole, _PORTIONS * self.touched))
        task = 2 * self._trip + _PORTIONS * self.computing + wire + 2 * packing
        return max(task, self.replicas * max(wire, packing)) / _PORTIONS

    @property
    def _trip(self) -> float:
        """Of a small call and its answer."""
        return self._calls.seconds + 2 * self.hardware.network_latency * self.remote

    @property
    def _calls(self) -> Calls:
        return _ON_RAY if self.remote else _ON_THREADS

    def _costs(self, size: float) -> tuple[float, float, float]:
        """Of that many bytes: on the network, at either end of a call, and in an update."""
        network = self.hardware.network_bandwidth if self.remote else math.inf
        update = _UPDATE_PASSES * size / Hardware().memory_bandwidth
        return size / network, size / self._calls.bandwidth, update
