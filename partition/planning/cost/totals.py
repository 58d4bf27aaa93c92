"""What a plan costs in one training step. Bytes are counted; memory and time are predicted."""

import math
from functools import cached_property
from typing import Any

from partition.hardware.machine import REUSED_BYTES
from partition.hardware.measured import as_measured
from partition.hardware.presets import Hardware, share_of_a_host, usable_share
from partition.ir.dataflow import Dataflow, LayerNode
from partition.ir.layouts import FLOAT_BYTES
from partition.ir.moves import Transfer
from partition.ir.placement import Split
from partition.ir.steps import Step
from partition.planning.cost.memory import input_bytes, memory, untouched_bytes, weight_bytes
from partition.planning.cost.seconds import Clock, Seconds, collective_seconds, transfer_seconds
from partition.planning.cost.strategies import Replicas, gloo_seconds


class Costs:
    def __init__(
        self, flow: Dataflow, step: Step, devices: int, batch: int, hardware: Hardware, dtype: str
    ) -> None:
        self._flow, self._step, self._devices = flow, step, devices
        self._batch, self._hardware, self._dtype = batch, hardware, dtype
        self.memory = memory(flow, step, batch, hardware)

    @cached_property
    def transfers(self) -> dict[str, list[Transfer]]:
        """By layer. They equal the compiled program's."""
        if self.traced:
            last = self._flow.layers[-1].name
            return {name: self.traced.transfers * (name == last) for name in self._step.layers}
        return {
            name: [x for op in own if op in self._step.used for x in op.transfers(self._batch)]
            for name, own in self._step.layers.items()
        }

    @cached_property
    def _timed(self) -> Hardware:
        return as_measured(self._hardware)

    @cached_property
    def _again(self) -> set[str]:
        """The layers that the backward pass computes again, other than in a loop."""
        chains = self._step.chains
        own = (self._step.computes[name].node for name in chains)
        return self._step.recomputed | {x.scope for x in own if x.in_chain != "sum"}

    @property
    def traced(self) -> Any:
        """The plan of a traced function. Its costs count as those of the last layer."""
        code = self._flow.code
        return code and code.plan(self._devices, self._batch, self._hardware)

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
        """By layer. They share the time of preparing memory by how much they read and write, and
        evenly the time in which a host gives each of its devices a batch and starts its step."""
        clock = Clock(self._devices, self._batch, self._timed, self._dtype, replicas)
        layers = {k: clock.layer(own, k in self._again) for k, own in self._step.layers.items()}
        joined = ((name, x) for name, own in self.transfers.items() for x in own if x.joined)
        if first := next(joined, None):  # whose gradient comes last
            latency = transfer_seconds(first[1], self._devices, self._timed)[1]
            layers[first[0]] = (own := layers[first[0]])._replace(latency=own.latency + latency)
        fresh = max(self.temporary_bytes - REUSED_BYTES, 0)
        preparing = clock.preparing(fresh, input_bytes(self._step, self._batch))
        factor = 1 + preparing / sum(each.memory for each in layers.values())
        if self.traced:
            layers[self._flow.layers[-1].name], factor = self.traced.seconds, 1
        fed = min(self._devices * replicas, self._timed.devices_per_host)
        start = fed * self._timed.step_latency / len(layers)
        return {
            name: each._replace(memory=each.memory * factor, overhead=each.overhead + start)
            for name, each in layers.items()
        }

    def step_seconds(self, replicas: int = 1) -> float:
        """Of replicas in step, which sum each part's gradients."""
        together = self.replicas(replicas)
        return together.computing + together.summing

    def replicas(self, count: int) -> Replicas:
        places, timed = [op.place for op in self._step.computes.values()], self._timed

        def trained(batch: int) -> int:
            return sum(weight_bytes(x, True) - untouched_bytes(x, batch) for x in places)

        on_a_host = max(timed.devices_per_host // self._devices, 1)
        size, remote = 2 * trained(self._batch * count), count > on_a_host
        summing = sum(collective_seconds(size, 2, count, on_a_host, timed))
        if remote and timed.name == "cpu":
            arrays = sum(len(layer.weights) for layer in self._flow.layers)
            summing += gloo_seconds(size / 2, arrays, math.ceil(count / on_a_host), timed)
        whole = FLOAT_BYTES * sum(x.num_parameters for x in self._flow.layers) / self._devices
        computing, touched = sum(map(sum, self.seconds(count).values())), trained(self._batch)
        sizes = whole, min(touched, whole)
        return Replicas(count, self._batch, computing, summing, *sizes, timed, remote)

    def summary(self) -> dict[str, Any]:
        seconds = self.seconds()
        layers = [self._layer(layer, seconds[layer.name]) for layer in self._flow.layers]
        totals = ("parameters", "needed_bytes", "sent_bytes", "step_seconds")
        return {
            **{key: sum(layer[key] for layer in layers) for key in totals},
            "memory_bytes": [sum(self.memory)] * self._devices,
            "memory": self.memory._asdict(),
            "capacity_bytes": self.capacity(),
            "fits": self.fits(),
            "layers": layers,
        } | {key: self.traced.summary()[key] for key in ("whole", "axes", "groups") if self.traced}

    def _layer(self, layer: LayerNode, seconds: Seconds) -> dict[str, Any]:
        name = layer.name
        compute, moved = self._step.computes[layer.lead.name], self.transfers[name]
        place, layout = compute.place, compute.result.layout
        examples = layout.examples(self._batch) * layout.batch_parts / self._batch
        return {
            "name": name,
            "type": layer.kind,
            "output_shape": list(layer.shape),
            "split": place.split.value,
            "steps": layer.times,
            "recomputed": name in self._again or layer.loop is not None,
            "block": chain.size if (chain := self._step.chains.get(name)) else None,
            "parameters": layer.num_parameters,
            "needed_bytes": sum(transfer.needed for transfer in moved),
            "sent_bytes": sum(transfer.sent for transfer in moved),
            "imbalance": 1.0 if place.split is Split.NONE else place.load.imbalance * examples,
            "step_seconds": sum(seconds),
            "seconds": seconds._asdict(),
        }
