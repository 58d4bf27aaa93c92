"""A model: calls of layers on inputs, named and checked when the `Model` is built."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from partition.dsl.building import Replay, build, in_order
from partition.dsl.calls import Call, Input, Layer, Symbol, value_of
from partition.dsl.graph_input import GraphInput
from partition.dsl.site_names import SiteNames, checked_site_names
from partition.errors import UsageError, check_name
from partition.ir.dataflow import Dataflow
from partition.ir.nodes import Shape


class Model:
    """A graph of layers, from one input or a list to one output or a dict. It holds no weights.

    >>> from partition import Dense, Local
    >>> x = Input((8, 8, 1))
    >>> Model(x, Dense(10)(Local(4, 3)(x))).num_parameters
    5130
    """

    def __init__(
        self, inputs: Input | Sequence[Input | GraphInput], outputs: Symbol | Mapping[str, Symbol]
    ) -> None:
        given = list(inputs) if isinstance(inputs, Sequence) else [inputs]
        starts = [x for x in given if not isinstance(x, GraphInput)]
        if given and not starts:
            raise UsageError("Model: inputs has only a graph; add a value on it, from graph.sites")
        ends = [*map(value_of, outputs.values() if isinstance(outputs, Mapping) else [outputs])]
        if not starts or not all(isinstance(x, Input) for x in starts):
            raise UsageError(f"Model: inputs is {inputs!r}; give a pt.Input, or a list of them")
        named = not isinstance(outputs, Mapping) or all(isinstance(key, str) for key in outputs)
        if not ends or not named or not all(isinstance(y, Call) for y in ends):
            raise UsageError(
                f"Model: outputs is {outputs!r}; give a layer's result, or a dict of them by name"
            )
        nodes = build(starts, ends)
        for y in map(nodes.__getitem__, ends):
            if y.loop:
                raise UsageError(f"Model: {_inside(y.name, y.loop.name)}")
        names = [nodes[y].name for y in ends]
        self.dataflow = Dataflow(
            list(nodes.values()),
            dict(zip(outputs, names, strict=True)) if isinstance(outputs, Mapping) else names[0],
        )
        _check_graphs(self.dataflow, [x for x in given if isinstance(x, GraphInput)])
        self._named = {x.layer.name for x in nodes if isinstance(x, Call)}  # not by default
        self._values = {nodes[x].name: x for x in nodes if isinstance(x, Call) and not x.inputs}
        self._site_names: SiteNames = {}
        self._frozen: tuple[str, ...] = ()
        self.numbering: Any = None  # of the ids and labels in the LIBSVM files that trained it

    @property
    def num_parameters(self) -> int:
        return sum(node.num_parameters for node in self.dataflow.layers)

    @property
    def output_shape(self) -> Shape | dict[str, Shape]:
        """Without the batch axis."""
        return self.dataflow.map_outputs(lambda name: self.dataflow.nodes[name].shape)

    @property
    def layer_names(self) -> list[str]:
        """Each after those that it reads."""
        return [node.name for node in self.dataflow.layers]

    def edges(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The source site and the target site of each connection of a layer on a graph.

        They are in the order of the layer's weights: `kernel[i]` is of `source[i] → target[i]`.
        """
        graphs = self.dataflow.edges
        check_name("edges: layers on a graph", name, graphs)
        return graphs[name].columns.copy(), graphs[name].rows()

    @property
    def site_names(self) -> dict[str, list[str | int]]:
        """What `with_site_names` was given."""
        return {key: list(names) for key, names in self._site_names.items()}

    def with_site_names(self, names: Mapping[str, Sequence[str | int]]) -> "Model":
        """The same model, with names for the sites of some inputs and layers. They are saved.

        >>> from partition import Dense
        >>> sequential(2, Dense(1)).with_site_names({"x": ["APOE", "TOMM40"]}).site_names
        {'x': ['APOE', 'TOMM40']}
        """
        named = copy.copy(self)
        named._site_names = self._site_names | checked_site_names(self.dataflow.nodes, names)
        return named

    @property
    def frozen(self) -> tuple[str, ...]:
        """The layers whose weights `train` leaves alone, unless it is given `trainable`."""
        return self._frozen

    def with_numbering(self, numbering: Any) -> "Model":
        if numbering == self.numbering:
            return self
        model = copy.copy(self)
        model.numbering = numbering
        return model

    def with_frozen(self, names: Collection[str]) -> "Model":
        """The same model, with those layers frozen and no others. They are saved.

        >>> from partition import Dense
        >>> sequential(2, Dense(3, name="a"), Dense(1)).with_frozen(["a"]).frozen
        ('a',)
        """
        names = [names] if isinstance(names, str) else names
        for name in names:
            check_name("with_frozen", name, self.layer_names)
        model = copy.copy(self)
        model._frozen = tuple(x.name for x in self.dataflow.layers if x.weights and x.name in names)
        return model

    def with_head(self, after: str, *layers: Layer) -> "Model":
        """A new model: this one as far as the layer `after`, and then a chain of `layers`.

        >>> from partition import Dense
        >>> sequential(4, Dense(3, name="a"), Dense(2)).with_head("a", Dense(5, name="b"))
        <Model of 35 parameters: x (4,), a (3,), b (5,)>
        """
        check_name("with_head", after, self.layer_names)
        inputs, ends = _replayed(self, [after])
        return _like(self, Model(inputs, _chained("with_head", ends[after], layers)), ends)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self.dataflow.key == other.dataflow.key

    def __hash__(self) -> int:
        return hash(tuple(self.dataflow.nodes))  # not the layers: a user's callable may not hash

    def __repr__(self) -> str:
        nodes = ", ".join(f"{node.name} {node.shape}" for node in self.dataflow.nodes.values())
        return f"<Model of {self.num_parameters:,} parameters: {nodes}>"


def _check_graphs(flow: Dataflow, given: list[GraphInput]) -> None:
    for x in given:
        if x.name not in flow.graphs:
            raise UsageError(f"Model: no output reads {x}; use it, or remove it")
    for graph in (x.on.graph for x in flow.nodes.values() if x.on):
        if graph != flow.graphs[graph.name] or graph.name in flow.nodes:
            raise UsageError(
                f"Model: the name {graph.name!r} is used twice; give each GraphInput its own name"
            )
    if flow.graphs and flow.lookups:
        raise UsageError(
            "Model: it has a GraphInput and a sparse input, which cannot be combined; make the "
            "sparse input a dense one"
        )


def _inside(name: str, scan: str) -> str:
    return (
        f"{name!r} is computed anew at each step of {scan!r}; use one of that Scan's own outputs, "
        f"which are named '{scan}.<key>'"
    )


def sequential(input_shape: Sequence[int], *layers: Layer) -> Model:
    """A chain of layers on one input, named "x"."""
    if isinstance(input_shape, Layer):
        raise UsageError(
            f"sequential starts with {input_shape._place}; put the input's shape first, such as "
            "(28, 28, 1)"
        )
    if isinstance(input_shape, Input):
        raise UsageError("sequential starts with a pt.Input; give a shape, or build a pt.Model")
    if not layers:
        raise UsageError("sequential has no layers; give at least one after the input's shape")
    x = Input(input_shape)  # type: ignore[arg-type]
    return Model(x, _chained("sequential", x, layers))


def _chained(place: str, y: Symbol, layers: Sequence[Layer]) -> Symbol:
    for position, layer in enumerate(layers, 1):
        if type(layer).__name__ == "Scan":
            raise UsageError(
                f"{place}: layer {position} is a Scan, which takes values by name; build a "
                "pt.Model, with a call such as scan(x=value)['y']"
            )
        if not isinstance(layer, Layer):
            raise UsageError(
                f"{place}: layer {position} is {layer!r}; give each layer, such as "
                "pt.Dense(10), as an argument of its own"
            )
        y = layer(y)
    return y


def with_outputs(model: Model, outputs: str | Sequence[str]) -> Model:
    """The part of a model that gives one layer's result, or a dict of several by their names."""
    names: list[Any] = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    for name in names or [outputs]:
        check_name("outputs", name, model.layer_names)
    inputs, ends = _replayed(model, names)
    return _like(model, Model(inputs, ends[outputs] if isinstance(outputs, str) else ends), ends)


def _like(old: Model, new: Model, ends: dict[str, Symbol]) -> Model:
    """With all that is noted of the model that it has as far as `ends`."""
    before, now = old.dataflow.nodes, new.dataflow.nodes
    kept = (key for key in old._site_names if key in now and now[key].grid == before[key].grid)
    new.numbering = old.numbering
    new._site_names = {key: old._site_names[key] for key in kept}
    taken = {x.layer.name for x in in_order([*ends.values()]) if isinstance(x, Call)}
    return new.with_frozen([name for name in old.frozen if name in taken])


def with_dense_inputs(model: Model) -> Model:
    flow = model.dataflow
    inputs, ends = _replayed(model, flow.output_names, dense=True)
    return Model(inputs, flow.map_outputs(ends.__getitem__))


def _replayed(
    model: Model, names: Sequence[str], dense: bool = False
) -> tuple[list[Input], dict[str, Symbol]]:
    """The inputs that some layers need, and those layers' results, to build another model of."""
    if model.dataflow.code:
        raise UsageError(
            "a model from pt.trace has no layers to take apart; trace a function that gives the "
            "outputs that you want"
        )
    inputs = [
        Input(node.shape, node.name, sparse=node.sparse and not dense, _on=node.on)
        for node in model.dataflow.inputs
    ]
    replay = Replay(inputs)
    for node in model.dataflow.layers:
        replay.call(node.layer, node.inputs)
    ends = {name: replay.values[name] for name in model.layer_names if name in names}
    needed = in_order(list(ends.values()))
    for name in ends:
        if loop := model.dataflow.nodes[name].loop:
            raise UsageError(_inside(name, loop.name))
    if not any(x in needed for x in inputs):
        raise UsageError(f"{names[0]!r} depends on no input; name a layer that does")
    return [x for x in inputs if x in needed], ends
