"""Puts a model's primitives together, in the order in which a step runs them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from partition.errors import UsageError
from partition.ir.dataflow import Dataflow
from partition.ir.nodes import Node
from partition.ir.operations import Compute
from partition.ir.primitive import Primitive
from partition.ir.steps import Loop, Step
from partition.to_onnx.builder import Builder
from partition.to_onnx.context import OnnxContext
from partition.to_onnx.functions import NoOperatorError

_OPSET, _IR_VERSION = 18, 8  # the first with a scattered maximum


def to_onnx(flow: Dataflow, step: Step, get_layer: Callable[[str], dict[str, np.ndarray]]) -> bytes:
    names = [x.name for x in flow.inputs]
    outputs = {}
    keyed = {flow.outputs: flow.outputs} if isinstance(flow.outputs, str) else flow.outputs
    for key, layer in keyed.items():
        while key in names:  # ONNX has one name for one value
            key += "_output"
        names.append(key)
        outputs[key] = flow.nodes[layer]
    walk = _Walk(flow, Builder(names), cache(get_layer))
    walk.run(step.schedule)
    b = walk.b
    for key, node in outputs.items():
        y = b.reshape(walk.value(node, batched=True), *node.shape)
        b.nodes.append(helper.make_node("Identity", [y], [key]))
    ends = (
        [_floats(name, ("batch", *node.shape)) for name, node in named.items()]
        for named in ({x.name: x for x in flow.inputs}, outputs)
    )
    whole = helper.make_graph(b.nodes, "model", *ends, initializer=[*b.constants.values()])
    opsets = [helper.make_opsetid("", _OPSET)]
    options: Any = {"producer_name": "partition", "ir_version": _IR_VERSION}
    return helper.make_model(whole, opset_imports=opsets, **options).SerializeToString()


def _floats(name: str, shape: Sequence[Any]) -> Any:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


class _Walk:
    def __init__(self, flow: Dataflow, builder: Builder, get_layer: Callable[[str], Any]) -> None:
        self.b, self._get_layer = builder, get_layer
        self._values = {x.name: builder.reshape(x.name, x.sites, x.features) for x in flow.inputs}
        self._example = flow.inputs[0].name

    def value(self, node: Node, batched: bool) -> str:
        """One that is the same for all examples has a batch of 1, unless it must be `batched`."""
        x = self._values[node.name]
        return self.b.spread(x, self._example, 1, 1) if batched and not node.batched else x

    def run(self, schedule: Sequence[Any]) -> None:
        for item in schedule:
            if isinstance(item, Loop):
                self._loop(item)
            elif isinstance(item.operation, Compute):
                node = item.operation.node
                self._values[node.name] = self._primitive(node)

    def _inputs(self, node: Primitive) -> list[str]:
        return [self.value(x, node.batched) for x in node.operands]

    def _primitive(self, node: Primitive) -> str:
        weights = {k: self._get_layer(x.tied_to or node.scope)[k] for k, x in node.params.items()}
        try:
            return node.export(OnnxContext(self.b, node, weights), *self._inputs(node))
        except NoOperatorError as error:
            raise UsageError(
                f"layer {node.scope!r} cannot be exported to ONNX, since {error}; export to a .jax "
                "file, which takes every layer"
            ) from None

    def _zeros(self, node: Node) -> str:
        return self.b.spread(0.0, self._example, node.sites, node.features)

    def _loop(self, loop: Loop) -> None:
        b, values = self.b, self._values
        entries, exits = ([op.node for op in ops] for ops in (loop.entries, loop.exits))
        for node in entries:
            values[node.name] = next(iter(self._inputs(node)), None) or self._zeros(node)
        carried = [x for x in exits if x.follows or x.crosses == "last"]
        stacked = [x for x in exits if x.crosses == "all"]
        starts = [values.get(x.follows or "") or self._zeros(x) for x in carried]
        sequences = {
            x.name: b.reshape(values[x.name], loop.steps, x.sites, x.features)
            for x in entries
            if x.crosses == "sequence"
        }

        outer, b.nodes = b.nodes, []
        number, going, *states = (b.name() for _ in range(2 + len(carried)))
        pairs = zip(carried, states, strict=True)
        values |= {x.follows: name for x, name in pairs if x.follows}
        values |= {name: b("Gather", x, number, axis=1) for name, x in sequences.items()}
        self.run(loop.body)
        ends = [b("Identity", self.value(x.source, True)) for x in carried + stacked]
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
