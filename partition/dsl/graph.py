"""The model graph: calls of layers on inputs, named and checked when the `Model` is built."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from partition.dsl import arguments
from partition.dsl.connectivity import Connectivity
from partition.errors import UsageError

Shape = tuple[int, ...]


class Wiring(NamedTuple):
    """What a layer makes of its input's shape."""

    connectivity: Connectivity
    shape: Shape
    weights: dict[str, Shape]


@dataclass(frozen=True)
class Layer:
    """An immutable description. Each call of it on a value makes a node with weights of its own."""

    name: str | None = field(default=None, kw_only=True)

    def __call__(self, x: "Value") -> "Value":
        if not isinstance(x, Input | Call):
            raise UsageError(
                f"{self._place} was called on a {type(x).__name__}; call it on pt.Input(shape) or "
                "on another layer's result, and give data to a pt.Network"
            )
        return Call(self, (x,))

    @property
    def _place(self) -> str:
        return type(self).__name__ + (f" {self.name!r}" if self.name else "")

    def _check(self, **checks: Callable[[str, Any], Any]) -> None:
        for argument, check in {"name": arguments.name, **checks}.items():
            value = check(f"{self._place}: {argument}", getattr(self, argument))
            object.__setattr__(self, argument, value)

    def _wire(self, *shapes: Any) -> Wiring:
        raise NotImplementedError


def kind(layer: type[Layer]) -> str:
    """A layer type's word in default names and in saved files, such as "max_pool"."""
    return re.sub(r"(?<!^)(?=[A-Z])", "_", layer.__name__).lower()


@dataclass(frozen=True, eq=False)
class Input:
    """A model's input. `shape` is the grid axes and then the features, without the batch axis."""

    shape: Shape
    name: str = "x"

    def __post_init__(self) -> None:
        if arguments.name("Input: name", self.name) is None:
            raise UsageError("Input: name is None; give a string, or leave it out")
        shape = arguments.sizes(f"Input {self.name!r}: shape (with no batch axis)", self.shape)
        if not shape:
            raise UsageError(f"Input {self.name!r}: shape is (); it needs at least the features")
        object.__setattr__(self, "shape", (shape,) if isinstance(shape, int) else shape)


@dataclass(frozen=True, eq=False)
class Call:
    """The result of a layer, before the model is built."""

    layer: Layer
    inputs: tuple["Value", ...] = field(repr=False)


Value = Input | Call


@dataclass(frozen=True)
class Node:
    """A named value of a built model: a grid of sites, each with a vector of features.

    A plain vector, such as a dense layer's output, counts as a line of sites with one feature each.
    """

    name: str
    shape: Shape

    @property
    def grid(self) -> Shape:
        return self.shape[:-1] or self.shape

    @property
    def sites(self) -> int:
        return math.prod(self.grid)

    @property
    def features(self) -> int:
        return math.prod(self.shape) // self.sites


@dataclass(frozen=True)
class LayerNode(Node):
    layer: Layer
    inputs: tuple[str, ...]
    connectivity: Connectivity = field(compare=False)
    weights: dict[str, Shape] = field(compare=False)

    @property
    def num_parameters(self) -> int:
        return sum(map(math.prod, self.weights.values()))


class Graph:
    """A model as the other packages see it: nodes by name, each after those that it reads."""

    def __init__(self, nodes: Sequence[Node], outputs: str | dict[str, str]) -> None:
        self.nodes = {node.name: node for node in nodes}
        self.inputs = [node for node in nodes if not isinstance(node, LayerNode)]
        self.layers = [node for node in nodes if isinstance(node, LayerNode)]
        self.outputs = outputs
        self.output_names = [outputs] if isinstance(outputs, str) else sorted({*outputs.values()})
        self.key = tuple(nodes), outputs if isinstance(outputs, str) else tuple(outputs.items())

    def source(self, node: LayerNode) -> Node:
        return self.nodes[node.inputs[0]]

    def map_outputs(self, value_of: Callable[[str], Any]) -> Any:
        """One value, or a dict of them, as the model's outputs were given."""
        if isinstance(self.outputs, str):
            return value_of(self.outputs)
        return {key: value_of(name) for key, name in self.outputs.items()}


class Model:
    """A graph of layers, from one input or a list to one output or a dict. It holds no weights.

    >>> from partition import Dense, Local
    >>> x = Input((8, 8, 1))
    >>> Model(x, Dense(10)(Local(4, 3)(x))).num_parameters
    5130
    """

    def __init__(
        self, inputs: Input | Sequence[Input], outputs: Value | Mapping[str, Value]
    ) -> None:
        starts = list(inputs) if isinstance(inputs, Sequence) else [inputs]
        ends = list(outputs.values()) if isinstance(outputs, Mapping) else [outputs]
        if not starts or not all(isinstance(x, Input) for x in starts):
            raise UsageError(f"Model: inputs is {inputs!r}; give a pt.Input, or a list of them")
        named = not isinstance(outputs, Mapping) or all(isinstance(key, str) for key in outputs)
        if not ends or not named or not all(isinstance(y, Call) for y in ends):
            raise UsageError(
                f"Model: outputs is {outputs!r}; give a layer's result, or a dict of them by name"
            )
        nodes = _build(starts, _calls_in_order(starts, ends))
        self._graph = Graph(
            list(nodes.values()),
            {key: nodes[y].name for key, y in outputs.items()}
            if isinstance(outputs, Mapping)
            else nodes[outputs].name,
        )

    @property
    def num_parameters(self) -> int:
        return sum(node.num_parameters for node in self._graph.layers)

    @property
    def output_shape(self) -> Shape | dict[str, Shape]:
        """Without the batch axis."""
        return self._graph.map_outputs(lambda name: self._graph.nodes[name].shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self._graph.key == other._graph.key

    def __hash__(self) -> int:
        return hash(tuple(self._graph.nodes))  # not the layers: a user's callable may not hash

    def __repr__(self) -> str:
        nodes = ", ".join(f"{node.name} {node.shape}" for node in self._graph.nodes.values())
        return f"<Model of {self.num_parameters:,} parameters: {nodes}>"


def sequential(input_shape: Sequence[int], *layers: Layer) -> Model:
    """A chain of layers on one input, named "x"."""
    if isinstance(input_shape, Layer):
        raise UsageError(
            f"sequential starts with {input_shape._place}; put the input's shape first, such as "
            "(28, 28, 1)"
        )
    if not layers:
        raise UsageError("sequential has no layers; give at least one after the input's shape")
    x = Input(input_shape)  # type: ignore[arg-type]
    y: Value = x
    for position, layer in enumerate(layers, 1):
        if not isinstance(layer, Layer):
            raise UsageError(
                f"sequential: layer {position} is {layer!r}; give each layer, such as "
                "pt.Dense(10), as an argument of its own"
            )
        y = layer(y)
    return Model(x, y)


def _calls_in_order(inputs: list[Input], outputs: list[Value]) -> list[Call]:
    """Depth first and without recursion, so that a model may be of any depth."""
    done: dict[Value, None] = {}
    stack = outputs[::-1]
    while stack:
        value = stack[-1]
        waiting = [x for x in value.inputs if x not in done] if isinstance(value, Call) else []
        if waiting:
            stack.extend(reversed(waiting))
        else:
            done[stack.pop()] = None
    for x in done:
        if isinstance(x, Input) and x not in inputs:
            raise UsageError(f"Model: the outputs read Input {x.name!r}; add it to the inputs")
    for x in inputs:
        if x not in done:
            raise UsageError(f"Model: no output reads Input {x.name!r}; use it, or remove it")
    return [value for value in done if isinstance(value, Call)]


def _build(inputs: list[Input], calls: list[Call]) -> dict[Value, Node]:
    taken: set[str] = set()
    for name in [x.name for x in inputs] + [c.layer.name for c in calls if c.layer.name]:
        if name in taken:
            raise UsageError(
                f"Model: the name {name!r} is used twice; give each input and each use of a layer "
                "its own name"
            )
        taken.add(name)
    counters: dict[str, itertools.count[int]] = defaultdict(itertools.count)
    nodes: dict[Value, Node] = {x: Node(x.name, x.shape) for x in inputs}
    for call in calls:
        word = kind(type(call.layer))
        defaults = (f"{word}_{n}" for n in counters[word])
        name = call.layer.name or next(n for n in defaults if n not in taken)
        layer = replace(call.layer, name=name)
        sources = [nodes[x] for x in call.inputs]
        try:
            connectivity, shape, weights = layer._wire(*(x.shape for x in sources))
        except UsageError as error:
            raise UsageError(f"layer {name!r}: {error}") from None
        names = tuple(x.name for x in sources)
        nodes[call] = LayerNode(name, shape, layer, names, connectivity, weights)
    return nodes
