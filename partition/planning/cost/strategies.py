"""The examples a second that each strategy is predicted to reach, over the hardware's network.

Each part's shard has a port to itself, and answers one call at a time. An epoch is taken to be
long, so what happens between epochs is left out.
"""

from typing import NamedTuple

from partition.hardware.presets import Hardware

INNER_STEPS = 10, 20, 50, 100, 200, 500  # the last is the paper's
_BUSY = 0.9  # the share of a round that is enough to spend on inner steps
_PORTIONS = 8  # in one of Sandblaster's pushes
_UPDATE_PASSES = 8  # over a shard's weights
_FIRST_WINDOW = 1 << 16  # the bytes beyond which a burst over TCP takes another round trip
_GLOO_WINDOW = 1 << 18  # the bytes that gloo moves in a round trip


class Calls(NamedTuple):
    """What a call to a replica or a shard costs, beside the network."""

    seconds: float
    bandwidth: float  # at which its caller, and again its receiver, packs or unpacks arrays


# Measured on CPUs.
_ON_THREADS, _ON_RAY = Calls(1e-4, Hardware().memory_bandwidth), Calls(1.5e-3, 0.4e9)


def gloo_seconds(size: float, arrays: int, hosts: int, hardware: Hardware) -> float:
    """What summing that many bytes takes between CPU hosts, beyond an ideal all-reduce. Each array
    goes round a ring by itself, as do the loss and a check for errors."""
    sent = 2 * size * (1 - 1 / hosts)
    trips = (arrays + 2) * (hosts - 1) + sent / _GLOO_WINDOW
    return 2 * trips * hardware.network_latency + 2 * sent / _ON_RAY.bandwidth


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
        wire, waiting, packing, update = self._costs(self.touched)
        exchange = self._trip + 2 * (wire + waiting) + 4 * packing + update
        working = self._trip + self.computing + 2 * packing
        return max(exchange, working, self.replicas * max(wire, 2 * packing + update))

    def _meeting(self) -> float:
        """An order, a fetch and a push, which all replicas make at once."""
        wire, waiting, packing, update = self._costs(self.whole)
        each_way = self.replicas * max(wire, packing) + waiting + packing
        return 3 * self._trip + 2 * each_way + update

    def _sandblaster(self) -> float:
        wire, waiting, packing, _ = self._costs(min(self.whole, _PORTIONS * self.touched))
        task = 2 * self._trip + _PORTIONS * self.computing + wire + waiting + 2 * packing
        return max(task, self.replicas * max(wire, packing)) / _PORTIONS

    @property
    def _trip(self) -> float:
        """Of a small call and its answer."""
        return self._calls.seconds + 2 * self.hardware.network_latency * self.remote

    @property
    def _calls(self) -> Calls:
        return _ON_RAY if self.remote else _ON_THREADS

    def _costs(self, size: float) -> tuple[float, float, float, float]:
        """Of that many bytes: on a port, in waiting for TCP, at one end of a call, in an update."""
        wire = size / self.hardware.network_bandwidth * self.remote
        waiting = 2 * self.hardware.network_latency * self.remote * (size > _FIRST_WINDOW)
        update = _UPDATE_PASSES * size / Hardware().memory_bandwidth
        return wire, waiting, size / self._calls.bandwidth, update
