"""A built model, as the packages below the layers see it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from partition.ir.connectivity import Everything, SameSite
from partition.ir.nodes import Node
from partition.ir.primitive import Primitive


class LayerNode(Node):
    """A named list of primitives that share one choice of split and owners. The last gives the
    result. Each lies on the result's sites, or is a sum over them."""

    def __init__(
        self, layer: Any, kind: str, inputs: Sequence[str], primitives: Sequence[Primitive]
    ) -> None:
        self.layer, self.kind = layer, kind  # the user's description, and its word in a plan
        self.inputs, self.primitives = tuple(inputs), tuple(primitives)
        self.result = y = primitives[-1]
        super().__init__(y.name, y.shape, index=y.index, batched=y.batched, loop=y.loop, on=y.on)
        # The lead is the one that brings an input from other sites. The planner decides for it.
        leads = (x for x in primitives if not x.source.inside and _reads_others(x))
        self.lead = next(leads, y)
        self.connectivity, self.edges = self.lead.connectivity, self.lead.edges
        self.follows, self.tied_to = self.lead.follows, self.lead.tied_to
        self.params = {k: x for each in primitives for k, x in each.params.items()}
        self.running = tuple(name for each in primitives for name in each.running)
        trained_first = sorted(primitives, key=lambda each: bool(each.running))
        self.weights = {k: x for each in trained_first for k, x in each.weights.items()}
        self.random = any(x.random for x in primitives)

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(x) for name, x in self.weights.items() if name not in self.running)

    @property
    def multiply_adds(self) -> float:
        return sum(x.multiply_adds for x in self.primitives)

    @property
    def pointwise(self) -> bool:
        return all(x.pointwise for x in self.primitives)


def _reads_others(node: Primitive) -> bool:
    own = node.connectivity
    return not isinstance(own, SameSite | Everything) or (node.mixes and node.trains)


class Dataflow:
    """Inputs and layers by name, each after those that it reads."""

    def __init__(self, nodes: Sequence[Node], outputs: str | dict[str, str]) -> None:
        self.nodes = {node.name: node for node in nodes}
        self.inputs = [node for node in nodes if not isinstance(node, LayerNode)]
        self.layers = layers = [node for node in nodes if isinstance(node, LayerNode)]
        self.primitives = [x for layer in layers for x in layer.primitives]
        self.running = {x.name: x.running for x in layers if x.running}
        self.tied = {x.tied_to for x in layers} - {None}
        self.edges = {x.name: x.edges for x in layers if x.edges}
        self.bounds = {x.name: w.bounds for x in layers for w in x.params.values() if w.bounds}
        self.lookups = {x.scope: x.source.name for x in self.primitives if x.source.sparse}
        self.graphs = {x.on.graph.name: x.on.graph for x in nodes if x.on}  # of each example
        self.learned = _learned(self.primitives)
        self.code = next((x.code for x in self.primitives if x.code), None)
        self.outputs = outputs
        self.output_names = [outputs] if isinstance(outputs, str) else sorted({*outputs.values()})
        self.key = (
            [(x.name, x.shape, x.sparse, x.on) for x in self.inputs],
            [(x.layer, x.inputs) for x in layers],
            outputs if isinstance(outputs, str) else [*outputs.items()],
        )

    def sources(self, layer: LayerNode) -> list[Node]:
        return [self.nodes[name] for name in layer.inputs]

    def map_outputs(self, value_of: Callable[[str], Any]) -> Any:
        """One value, or a dict of them, as the model's outputs were given."""
        if isinstance(self.outputs, str):
            return value_of(self.outputs)
        return {key: value_of(name) for key, name in self.outputs.items()}


def _learned(primitives: list[Primitive]) -> set[str]:
    """The values that depend on trained weights, and so have a gradient."""
    learned, before = set[str](), -1
    while before < len(learned):  # a loop's state does if its next value does
        before = len(learned)
        for node in primitives:
            if node.trains or any(x.name in learned for x in node.operands):
                learned.update(filter(None, [node.name, node.follows]))
    return learned
