"""Puts a model's layers together, in the order in which a step runs them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from partition.dsl.graph import Graph
from partition.dsl.nodes import LayerNode, Node
from partition.errors import UsageError
from partition.ir.operations import Compute
from partition.ir.steps import Loop, Recomputed, Step, Task
from partition.to_onnx.builder import Builder
from partition.to_onnx.functions import NoOperatorError
from partition.to_onnx.layers import Context, convert

_OPSET, _IR_VERSION = 18, 8  # the first with a scattered maximum


def to_onnx(graph: Graph, step: Step, get_layer: Callable[[str], dict[str, np.ndarray]]) -> bytes:
    names = [x.name for x in graph.inputs]
    outputs = {}
    keyed = {graph.outputs: graph.outputs} if isinstance(graph.outputs, str) else graph.outputs
    for key, layer in keyed.items():
        while key in names:  # ONNX has one name for one value
            key += "_output"
        names.append(key)
        outputs[key] = graph.nodes[layer]
    walk = _Walk(graph, Builder(names), cache(get_layer))
    walk.run(step.schedule)
    b = walk.b
    for key, node in outputs.items():
        y = b.reshape(walk.value(node, batched=True), *node.shape)
        b.nodes.append(helper.make_node("Identity", [y], [key]))
    ends = (
        [_floats(name, ("batch", *node.shape)) for name, node in named.items()]
        for named in ({x.name: x for x in graph.inputs}, outputs)
    )
    whole = helper.make_graph(b.nodes, "model", *ends, initializer=[*b.constants.values()])
    opsets = [helper.make_opsetid("", _OPSET)]
    options: Any = {"producer_name": "partition", "ir_version": _IR_VERSION}
    return helper.make_model(whole, opset_imports=opsets, **options).SerializeToString()


def _floats(name: str, shape: Sequence[Any]) -> Any:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


class _Walk:
    def __init__(self, graph: Graph, builder: Builder, get_layer: Callable[[str], Any]) -> None:
        self._graph, self.b, self._get_layer = graph, builder, get_layer
        self._values = {x.name: builder.reshape(x.name, x.sites, x.features) for x in graph.inputs}
        self._example = graph.inputs[0].name

    def value(self, node: Node, batched: bool) -> str:
        """One that is the same for all examples has a batch of 1, unless it must be `batched`."""
        x = self._values[node.name]
        return self.b.spread(x, self._example, 1, 1) if batched and not node.batched else x

    def run(self, schedule: Sequence[Task | Loop | Recomputed]) -> None:
        for item in schedule:
            if isinstance(item, Loop):
                self._loop(item)
            elif isinstance(item, Recomputed):
                self.run(item.body)
            elif isinstance(item.operation, Compute):
                node = item.operation.place.node
                self._values[node.name] = self._layer(node)

    def _inputs(self, node: LayerNode) -> list[str]:
        return [self.value(x, node.batched) for x in self._graph.sources(node)]

    def _layer(self, node: LayerNode) -> str:
        wiring = node.wiring
        weights = dict(self._get_layer(node.name)) if node.weights else {}
        weights |= {name: self._get_layer(wiring.tied_to or "")[name] for name in wiring.borrowed}
        context = Context(self.b, node, self._graph.sources(node), weights)
        try:
            return convert(node.layer, context, *self._inputs(node))
        except NoOperatorError as error:
            raise UsageError(
                f"layer {node.name!r} cannot be exported to ONNX, since {error}; export to a .jax "
                "file, which takes every layer"
            ) from None

    def _zeros(self, node: Node) -> str:
        return self.b.spread(0.0, self._example, node.sites, node.features)

    def _loop(self, loop: Loop) -> None:
        b, values = self.b, self._values
        entries, exits = ([op.place.node for op in ops] for ops in (loop.entries, loop.exits))
        for node in entries:
            values[node.name] = next(iter(self._inputs(node)), None) or self._zeros(node)
        carried = [x for x in exits if x.wiring.follows or x.wiring.crosses == "last"]
        stacked = [x for x in exits if x.wiring.crosses == "all"]
        starts = [values.get(x.wiring.follows or "") or self._zeros(x) for x in carried]
        sequences = {
            x.name: b.reshape(values[x.name], loop.steps, x.sites, x.features)
            for x in entries
            if x.wiring.crosses == "sequence"
        }

        outer, b.nodes = b.nodes, []
        number, going, *states = (b.name() for _ in range(2 + len(carried)))
        pairs = zip(carried, states, strict=True)
        values |= {x.wiring.follows: name for x, name in pairs if x.wiring.follows}
        values |= {name: b("Gather", x, number, axis=1) for name, x in sequences.items()}
        self.run(loop.body)
        ends = [b("Identity", self.value(self._graph.source(x), True)) for x in carried + stacked]
        counter = helper.make_tensor_value_info(number, TensorProto.INT64, ())
        before, after = (
            [helper.make_tensor_value_info(flag, TensorProto.BOOL, ())]
            + [_floats(name, [None] * 3) for name in names]
            for flag, names in ((going, states), (b("Identity", going), ends))
        )
        body, b.nodes = helper.make_graph(b.nodes, "step", [counter, *before], after), outer

        results = b.several(len(ends), "Loop", loop.steps, True, *starts, body=body)
        values |= {x.name: name for x, name in zip(carried, results, strict=False)}
        for x, stack in zip(stacked, results[len(carried) :], strict=True):
            values[x.name] = b.reshape(
                b("Transpose", stack, perm=[1, 0, 2, 3]), x.sites, x.features
            )
