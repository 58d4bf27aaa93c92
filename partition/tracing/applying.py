"""The function behind a model from `pt.trace`. Plans and networks call it in place of layers."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from partition.dsl.inputs import Weights
from partition.hardware.presets import Hardware
from partition.runtime.execution.program import ByLayer, Mode, Program
from partition.runtime.mesh.devices import REPLICA, hardware_here
from partition.tracing.blocks import has_large_rows
from partition.tracing.calling import Flat
from partition.tracing.examples import sample
from partition.tracing.plans import SplitPlan


class Code:
    def __init__(
        self,
        apply: Callable[[Any, Any], Any],
        params: Any,
        names: Mapping[int, tuple[str, str]],
        examples: Mapping[str, np.ndarray],
        takes_dict: bool,
    ) -> None:
        self.__name__ = getattr(apply, "__name__", "apply")
        self._apply, self.names, self.examples, self._takes_dict = (
            apply,
            names,
            examples,
            takes_dict,
        )
        leaves, self._tree = jax.tree.flatten(params)
        # Copies, on the host, since the user may change or donate the arrays.
        self._leaves = [np.array(x) if i in names else x for i, x in enumerate(leaves)]
        self._known: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": {}}

    @property
    def start(self) -> Weights:
        weights: Weights = {}
        for i, (layer, name) in self.names.items():
            weights.setdefault(layer, {})[name] = self._leaves[i]
        return weights

    @cached_property
    def behaviour(self) -> np.ndarray:
        """For telling, without its code, whether a saved network had this function."""
        return sample(self, [0]).ravel()

    def params(self, weights: Any) -> Any:
        return self._params([weights[layer][name] for layer, name in self.names.values()])

    def _params(self, trained: Sequence[Any]) -> Any:
        leaves = dict(enumerate(self._leaves))
        for i, x in zip(self.names, trained, strict=False):
            leaves[i] = x.astype(jax.dtypes.canonicalize_dtype(leaves[i].dtype))
        return jax.tree.unflatten(self._tree, leaves.values())

    def apply(self, *arguments: Any) -> Any:
        """Of the trained leaves and then the inputs, which are in float32 or in their own type."""
        inputs = {
            name: x.reshape(-1, *like.shape[1:]).astype(jax.dtypes.canonicalize_dtype(like.dtype))
            for (name, like), x in zip(
                self.examples.items(), arguments[len(self.names) :], strict=True
            )
        }
        return self._apply(self._params(arguments), inputs if self._takes_dict else inputs["x"])

    def outputs(self, *arguments: Any) -> list[jax.Array]:
        results = jax.tree.leaves(self.apply(*arguments))
        return [(y if y.ndim > 1 else y[:, None]).astype(jnp.float32) for y in results]

    def types(self, batch: int) -> list[jax.ShapeDtypeStruct]:
        types = [jax.ShapeDtypeStruct(self._leaves[i].shape, np.float32) for i in self.names]
        for x in self.examples.values():
            dtype = jax.dtypes.canonicalize_dtype(x.dtype)
            types.append(jax.ShapeDtypeStruct((batch, *(x.shape[1:] or (1,))), dtype))
        return types

    def shapes(self, batch: int) -> Any:
        return jax.eval_shape(self.apply, *self.types(batch))

    def flat(self, batch: int) -> Flat:
        if batch not in self._known:
            self._known[batch] = Flat.of(self.outputs, self.types(batch))
        return self._known[batch]

    def plan(self, devices: int, batch: int, hardware: Hardware) -> SplitPlan:
        """Of a forward pass, and of the backward pass, which repeats it."""
        if (key := (devices, batch, hardware)) not in self._known:
            forward = self.flat(batch)
            backward = forward.derivative(range(len(self.names)), backward=True)
            passes = [forward] * (devices > 1 or self._in_blocks(batch, hardware)) + [backward]
            calls = [(x, _types(x), ()) for x in passes]
            self._known[key] = SplitPlan(self.__name__, calls, devices, hardware)
        return self._known[key]

    def _in_blocks(self, batch: int, hardware: Hardware) -> bool:
        """Whether its backward pass works in blocks on one device."""
        if not has_large_rows(self.flat(batch).closed.jaxpr, hardware):
            return False
        backward = self.flat(batch).derivative(range(len(self.names)), backward=True)
        return bool(backward.function(_types(backward), 1, hardware).blocks)

    def run(self, program: Program, weights: ByLayer, tables: Any, inputs: Any, mode: Mode) -> Any:
        """As `Program.run`. Replicas divide the examples, and copies of the last fill the gaps."""
        mesh, total = program.mesh, len(next(iter(inputs.values())))
        viewed = {layer: program.view(layer, False, own, tables) for layer, own in weights.items()}
        trained, replicas = (
            [viewed[layer][name] for layer, name in self.names.values()],
            mesh.shape.get(REPLICA, 1),
        )
        size = -(-total // replicas)
        types = self.types(size)[len(trained) :]
        xs = [inputs[name].astype(x.dtype) for name, x in zip(self.examples, types, strict=True)]
        if not total:
            ys = [jnp.zeros((0, *y.shape[1:])) for y in self.flat(1).closed.out_avals]
        elif program.plan.devices == 1 and not self._in_blocks(size, hardware_here()):
            ys = self.outputs(*trained, *xs)
        elif replicas == 1:
            ys = self.flat(size)(mesh, [*trained, *xs])
        else:
            widths = ([(0, size * replicas - total)] + [(0, 0)] * (x.ndim - 1) for x in xs)
            xs = [
                jnp.pad(x, each, "edge").reshape(replicas, size, *x.shape[1:])
                for x, each in zip(xs, widths, strict=True)
            ]
            ys = self.flat(size)(
                mesh, [*trained, *xs], (), [False] * len(trained) + [True] * len(xs)
            )
            ys = [jax.lax.collapse(y, 0, 2)[:total] for y in ys]
        if mode.outputs == "whole":
            ys = jax.lax.with_sharding_constraint(ys, program.boundary.sharding())
        names = program.plan.dataflow.outputs
        ordered = [names] if isinstance(names, str) else [names[key] for key in sorted(names)]
        return dict(zip(ordered, ys, strict=True)), {}


def _types(flat: Flat) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in flat.closed.in_avals]
