"""What a plan costs in one training step. Bytes are counted; memory and time are predicted."""

from functools import cached_property
from typing import Any

from partition.dsl.graph import Graph
from partition.dsl.nodes import kind
from partition.hardware.machine import REUSED_BYTES
from partition.hardware.presets import Hardware, share_of_a_host, usable_share
from partition.ir.moves import Transfer
from partition.ir.placement import Split
from partition.ir.steps import Step
from partition.planning.cost.memory import input_bytes, memory, untouched_bytes, weight_bytes
from partition.planning.cost.seconds import Clock, Seconds, collective_seconds
from partition.planning.cost.traffic import transfers


class Costs:
    def __init__(
        self, graph: Graph, step: Step, devices: int, batch: int, hardware: Hardware, dtype: str
    ) -> None:
        self._step, self._devices = step, devices
        self._batch, self._hardware, self._dtype = batch, hardware, dtype
        self.memory = memory(graph, step, batch, hardware)

    @cached_property
    def transfers(self) -> dict[str, list[Transfer]]:
        layers, used = self._step.layers, self._step.used.__contains__
        return {name: transfers(filter(used, own), self._batch) for name, own in layers.items()}

    @property
    def temporary_bytes(self) -> int:
        held = self.memory.gradients + self.memory.activations
        return held - input_bytes(self._step, self._batch)

    def capacity(self, replicas: int = 1, usable: float | None = None) -> int:
        memory = self._hardware.memory * (usable or usable_share(self._hardware))
        return int(memory * share_of_a_host(self._hardware, self._devices * replicas))

    def fits(self, replicas: int = 1) -> bool:
        return sum(self.memory) <= self.capacity(replicas)

    def seconds(self, replicas: int = 1) -> dict[str, Seconds]:
        """By layer. They share the time of mapping memory by how much they read and write, and
        evenly the time in which a host gives each of its devices a batch and starts its step."""
        clock = Clock(self._devices, self._batch, self._hardware, self._dtype, replicas)
        step = self._step
        layers = {k: clock.layer(own, k in step.recomputed) for k, own in step.layers.items()}
        mapping = clock.mapping(max(self.temporary_bytes - REUSED_BYTES, 0))
        factor = 1 + mapping / sum(each.memory for each in layers.values())
        fed = min(self._devices * replicas, self._hardware.devices_per_host)
        start = fed * self._hardware.step_latency / len(layers)
        return {
            name: each._replace(memory=each.memory * factor, overhead=each.overhead + start)
            for name, each in layers.items()
        }

    def step_seconds(self, replicas: int = 1) -> float:
        """Of replicas in step, which sum each part's gradients."""
        places, batch = [op.place for op in self._step.computes.values()], self._batch * replicas
        trained = sum(weight_bytes(x, True) - untouched_bytes(x, batch) for x in places)
        on_a_host = max(self._hardware.devices_per_host // self._devices, 1)
        summing = collective_seconds(2 * trained, 2, replicas, on_a_host, self._hardware)
        return sum(map(sum, self.seconds(replicas).values())) + sum(summing)

    def summary(self) -> dict[str, Any]:
        layers = [self._layer(name, seconds) for name, seconds in self.seconds().items()]
        totals = ("parameters", "needed_bytes", "sent_bytes", "step_seconds")
        return {
            **{key: sum(layer[key] for layer in layers) for key in totals},
            "memory_bytes": [sum(self.memory)] * self._devices,
            "memory": self.memory._asdict(),
            "capacity_bytes": self.capacity(),
            "fits": self.fits(),
            "layers": layers,
        }

    def _layer(self, name: str, seconds: Seconds) -> dict[str, Any]:
        compute, moved = self._step.computes[name], self.transfers[name]
        place, layout = compute.place, compute.result.layout
        examples = layout.examples(self._batch) * layout.batch_parts / self._batch
        return {
            "name": name,
            "type": kind(type(place.node.layer)),
            "output_shape": list(place.node.shape),
            "split": place.split.value,
            "steps": place.node.times,
            "recomputed": name in self._step.recomputed or place.node.loop is not None,
            "parameters": place.node.num_parameters,
            "needed_bytes": sum(transfer.needed for transfer in moved),
            "sent_bytes": sum(transfer.sent for transfer in moved),
            "imbalance": 1.0 if place.split is Split.NONE else place.load.imbalance * examples,
            "step_seconds": sum(seconds),
            "seconds": seconds._asdict(),
        }
