"""Recurrence. A call of a `Scan` puts its cell's layers into the model that is being built."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from partition.dsl import arguments
from partition.dsl.calls import Call, ScanCall, Symbol, as_value
from partition.dsl.layers.loops import MOST_STEPS, ScanInput, ScanOutput, ScanVectors
from partition.dsl.layers.reshaping import Reshape
from partition.dsl.models import Model
from partition.errors import UsageError, check_name, whole_number
from partition.ir.dataflow import Dataflow


@dataclass(frozen=True)
class Scan:
    """Applies `cell`, a model with a dict of outputs, `steps` times with one set of weights.

    Call it with values by the names of the cell's inputs. An input with an output's name is state,
    and its value is the start, by default zero. Any other has the input's shape, or that with a
    leading axis of `steps`. The result is a dict like the cell's outputs: of the last step, or with
    `return_sequences` of all.

    >>> from partition import Add, Input
    >>> total, x = Input((3, 1), "total"), Input((3, 1))
    >>> cell, sequence = Model([total, x], {"total": Add()(total, x)}), Input((10, 3, 1))
    >>> Model(sequence, Scan(cell, steps=10)(x=sequence)).output_shape
    {'total': (3, 1)}
    """

    cell: Model
    _: KW_ONLY
    steps: int
    return_sequences: bool = False
    name: str | None = None

    def __post_init__(self) -> None:
        place = self._place
        arguments.name("Scan: name", self.name)
        arguments.flag(f"{place}: return_sequences", self.return_sequences)
        whole_number(f"{place}: steps", self.steps, most=MOST_STEPS)
        if not isinstance(self.cell, Model) or isinstance(self.cell.dataflow.outputs, str):
            raise UsageError(
                f"{place}: cell is {self.cell!r}; give a pt.Model with a dict of outputs, in which "
                "each state has the name of its input"
            )
        flow = self.cell.dataflow
        if self.cell.frozen:
            raise UsageError(
                f"{place}: its cell has the frozen layers {self.cell.frozen}; give "
                "cell.with_frozen([]), and freeze them in the whole model with with_frozen"
            )
        if any(node.border for node in flow.primitives):
            raise UsageError(
                f"{place}: its cell holds another Scan, and they cannot be nested; repeat the "
                "inner cell's layers with tied_to= instead"
            )
        for x in flow.inputs:
            if (after := flow.nodes[self._outputs.get(x.name, x.name)].shape) != x.shape:
                raise UsageError(
                    f"{place}: the state {x.name!r} enters the cell with shape {x.shape} and "
                    f"leaves it with {after}; keep its shape, or give the output another name"
                )

    @property
    def _place(self) -> str:
        return f"Scan {self.name!r}" if self.name else "Scan"

    @property
    def _outputs(self) -> dict[str, str]:
        outputs = self.cell.dataflow.outputs
        assert isinstance(outputs, dict)
        return outputs

    def __call__(self, /, *unnamed: Any, **given: Any) -> dict[str, Symbol]:
        flow, call = self.cell.dataflow, ScanCall(self.name)
        values = self._entered(flow, call, self._checked(flow, unnamed, given))
        named = self.cell._named | {getattr(node.layer, "tied_to", None) for node in flow.layers}
        for node in flow.layers:
            inputs = tuple(values[name] for name in node.inputs)
            own = Call(node.layer, inputs, renamable=node.name not in named)
            values[node.name] = self.cell._values.get(node.name, own)  # which may be used outside
        states, results = {x.name for x in flow.inputs}, dict[str, Symbol]()
        for key, name in self._outputs.items():
            shape, stacked = flow.nodes[name].shape, bool(self.return_sequences)
            layer = ScanOutput("", key, shape, self.steps, key in states, stacked)
            call.outputs.append(end := Call(layer, (values[name],), call))
            results[key] = Reshape((self.steps, *shape))(end) if stacked and not shape[1:] else end
        return results

    def _checked(self, flow: Dataflow, unnamed: Any, given: dict[str, Any]) -> dict[str, Symbol]:
        names = [x.name for x in flow.inputs]
        if unnamed:
            raise UsageError(
                f"{self._place} was called on a value without a name; give each by the name of "
                f"one of the cell's inputs, {names}, such as scan({names[-1]}=value)"
            )
        for key in given:
            check_name(f"{self._place}: the cell's inputs", key, names)
        if missing := [name for name in names if name not in given | self._outputs]:
            raise UsageError(
                f"{self._place}: the cell's input {missing[0]!r} has no value; give "
                f"{missing[0]}=, or make it state by giving one of the cell's outputs that name"
            )
        if zero := [x.name for x in flow.inputs if x.on and x.name not in given]:
            raise UsageError(
                f"{self._place}: the state {zero[0]!r} lies on a GraphInput, and so needs a start; "
                f"give {zero[0]}=, such as a Linear layer of an input"
            )
        return {key: as_value(self._place, x) for key, x in given.items()}

    def _entered(
        self, flow: Dataflow, call: ScanCall, given: dict[str, Symbol]
    ) -> dict[str, Symbol]:
        values, anew = dict[str, Symbol](), self._read_anew(flow)
        for x in flow.inputs:
            state, sources = x.name in self._outputs, tuple(filter(None, [given.get(x.name)]))
            if not state and len(x.shape) == 1:
                sources = (Call(ScanVectors("", x.name, x.shape, self.steps), sources, call),)
            layer = ScanInput("", x.name, x.shape, self.steps, state, x.name in anew)
            values[x.name] = Call(layer, sources, call)
        return values

    def _read_anew(self, flow: Dataflow) -> set[str]:
        """What a dropout or a batch norm reads, if it does not read the state too."""
        reads = {x.name: {x.name} for x in flow.inputs}
        for node in flow.layers:
            reads[node.name] = set().union(*(reads[name] for name in node.inputs))
        changing = (reads[x.name] for x in flow.layers if x.random or x.running)
        return set().union(*(names for names in changing if names.isdisjoint(self._outputs)))
