"""The Flax module that holds a plan's weights and tables on their devices, and runs it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.errors import TraceContextError
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from partition.dsl.inputs import (
    Weights,
    check_ids,
    check_weights,
    conform,
    for_device,
    is_sparse,
    length,
    name_inputs,
)
from partition.dsl.listed import Graphs, flattened
from partition.errors import UsageError, check_name, whole_number
from partition.formats import PathLike, local_path
from partition.ir.connectivity import On
from partition.ir.layouts import WHOLE, Value
from partition.kernels.choice import choose_kernel
from partition.planning.plans import Plan
from partition.runtime.execution.boundary import Fed
from partition.runtime.execution.compacted import Compacted, compact
from partition.runtime.execution.packing import Placed
from partition.runtime.execution.program import Mode, Program, Summing
from partition.runtime.exporting import exporter
from partition.runtime.mesh.devices import (
    along,
    check_mesh,
    part_mesh,
    shares_threads,
    spans_processes,
    to_host,
)
from partition.runtime.mesh.processes import compile_alike, on_first
from partition.storage import write_network


class Table(nnx.Variable[jax.Array]):
    """Indices or constants. As a variable it reaches `jit` as an argument, and is not baked in."""


class Feeds:
    """For inputs that a training step has twice: the ordinary array, and the one that was fed."""

    def __init__(self, pairs: Mapping[str, tuple[jax.Array, Fed]]) -> None:
        self._pairs = pairs

    def instead_of(self, name: str, x: Any) -> Fed | None:
        ordinary, fed = self._pairs.get(name, (None, None))
        return fed if x is ordinary else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Feeds) and (self is other or not (self._pairs or other._pairs))

    def __hash__(self) -> int:
        return len(self._pairs)


class Network(nnx.Module):
    """A model, running as its plan says. Each weight lives only on its owner.

    Parts lie along the mesh's axis "part", and an axis "replica", if there is one, splits the
    batch. The default mesh is the first `plan.devices` devices. `kernel="xla"` forces the portable
    kernel, and `kernel="cuda"` asks for the fused one on NVIDIA GPUs.

    A new network is in training mode, in which a call draws dropout masks from the stream "dropout"
    of `rngs`, and updates running statistics (`nnx.BatchStat`). `eval()` and `train()` switch.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        rngs: nnx.Rngs,
        mesh: Mesh | AbstractMesh | None = None,
        kernel: str = "auto",
        _draw: bool = True,
        _stored: str = "float32",
    ) -> None:
        if not isinstance(plan, Plan):
            raise UsageError(f"plan is {plan!r}; make one with pt.plan(model, devices, batch_size)")
        if not isinstance(rngs, nnx.Rngs):
            raise UsageError(f"rngs is {rngs!r}; give flax.nnx.Rngs(seed)")
        mesh = part_mesh(plan.devices) if mesh is None else mesh
        check_mesh(mesh, plan.devices)
        compile_alike()
        self._plan = plan
        backend = choose_kernel(kernel, mesh, plan.dtype)
        self.program = program = Program(plan, mesh, backend, _stored)
        key = rngs.params()
        tables = program.make_tables(traced=isinstance(key, jax.core.Tracer))

        def variable(kind: type, spec: PartitionSpec, value: jax.Array) -> Any:
            # With this metadata, the leaves of an abstract network know their shardings too.
            return kind(value, out_sharding=tuple(spec), mesh=mesh, eager_sharding=False)

        def weight(path: Any, spec: PartitionSpec, value: jax.Array) -> Any:
            running = path[1].key in plan.dataflow.running.get(path[0].key, ())
            return variable(nnx.BatchStat if running else nnx.Param, spec, value)

        weights = program.draw(tables, key) if _draw else program.abstract_weights()
        self.layers = nnx.data(jax.tree.map_with_path(weight, program.specs(weights), weights))
        self.tables = nnx.data(
            jax.tree.map(lambda spec, t: variable(Table, spec, t), program.table_specs, tables)
        )
        drops = any(node.random for node in plan.dataflow.layers)
        if drops and "dropout" not in rngs and "default" not in rngs:
            raise UsageError(
                "the model has a Dropout layer, but rngs has no stream for it; give "
                "nnx.Rngs(seed), or add dropout=seed"
            )
        self.dropout = nnx.RngStream(rngs.dropout(), tag="dropout") if drops else None
        self.deterministic = self.use_running_average = False  # the names that Flax switches
        self._frozen: tuple[str, ...] = ()  # layers that keep their running statistics in any mode
        self._summing: Summing | None = None
        self._whole, self._pulled = False, tuple[str, ...]()
        self._feeds = Feeds({})

    def set_view(
        self, deterministic: bool | None = None, use_running_average: bool | None = None
    ) -> None:
        """For `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic
        if use_running_average is not None:
            self.use_running_average = use_running_average

    @property
    def plan(self) -> Plan:
        return self._plan

    def __call__(self, x: Any) -> Any:
        """The outputs for `(batch, *input_shape)`, or for a dict of such arrays by input name."""
        inputs = self._named(x)
        running = () if self.use_running_average else self.program.plan.dataflow.running
        measuring = tuple(name for name in running if name not in self._frozen)
        try:
            key = None if self.deterministic or self.dropout is None else self.dropout()
            # Other processes' pieces could not be read from a result that is not traced.
            whole = spans_processes(self.program.mesh) and not self._is_traced(inputs)
            outputs: Any = "whole" if whole or self._whole else "sharded"
            mode = Mode(measuring, self._summing, outputs, self._pulled)
            return self.program.plan.dataflow.map_outputs(self._run(inputs, key, mode).__getitem__)
        except TraceContextError as error:
            error.add_note(
                "In training mode, Dropout and BatchNorm change the network. Pass it as an "
                "argument of nnx.grad, use nnx.merge(..., copy=True), or call net.eval()."
            )
            raise

    def _named(self, x: Any) -> dict[str, Any]:
        inputs = name_inputs(self.program.plan.dataflow, x)
        for name in filter(lambda name: is_sparse(inputs[name]), inputs):
            check_ids(inputs[name], f"input {name!r}")
        return inputs

    def _is_traced(self, inputs: dict[str, Any]) -> bool:
        leaves = jax.tree.leaves((_values(self.layers), _values(self.tables), flattened(inputs)))
        return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)

    def _input(self, value: Value, x: Any, traced: bool) -> Any:
        name, layout = value.node.name, value.layout
        if (fed := self._feeds.instead_of(name, x)) is not None:
            return fed
        if value.node.on:
            return self._put(x)
        if value.node.sparse:
            return x if isinstance(x, Compacted) else compact(x, self.program.mesh)
        x = conform(value.node, self._put(x), name)
        if traced or layout == WHOLE or not isinstance(x, np.ndarray) or not len(x):
            return x
        return self.program.boundary.feed(
            value, x.__getitem__, len(x), x.dtype, jax.make_array_from_callback
        )

    def _run(self, inputs: dict[str, Any], key: Any, mode: Mode) -> dict[str, Any]:
        weights, tables, program = _values(self.layers), _values(self.tables), self.program
        traced, flow, placed = self._is_traced(inputs), program.plan.dataflow, dict[On, Placed]()
        if any(isinstance(x, Graphs) for x in inputs.values()):
            packed, placed = program.packer(inputs)
            inputs = inputs | packed
        ends = program.plan.step.inputs.items()
        inputs = inputs | {k: self._input(x, inputs[k], traced) for k, x in ends}
        key = None if key is None else self._put(key)
        outputs, statistics = program.compiled.run(weights, tables, inputs, key, mode)
        if shares_threads(self.program.mesh):
            jax.block_until_ready(outputs)  # unless they are traced
        for layer, values in statistics.items():
            for name, value in values.items():
                self.layers[layer][name].set_value(value)
        for name, y in outputs.items() if placed else ():
            if on := flow.nodes[name].on:
                y = program.boundary.lay_out(y, along(program.mesh, None)) if traced else to_host(y)
                outputs[name] = placed[on].unpack(y, on)
        return outputs

    def predict(self, x: Any, batch_size: int | None = None) -> Any:
        """The outputs in inference mode, as NumPy, in batches (by default of the plan's size)."""
        flow = self.program.plan.dataflow
        inputs = self._named(x)
        total = length(next(iter(inputs.values())))
        size = self.plan.batch_size if batch_size is None else batch_size
        size = max(1, min(whole_number("batch_size", size), total))
        ends = self.program.plan.step.outputs
        outputs: dict[str, Any] = {
            x.name: [None] * total if x.on else np.empty((total, *x.shape), np.float32)
            for x in map(flow.nodes.__getitem__, ends)
        }
        for start in range(0, total, size):
            # The last batch overlaps the one before, so that one compiled size serves.
            rows = slice(min(start, total - size), start + size)
            given = {name: array[rows] for name, array in inputs.items()}
            for name, result in self._run(given, None, Mode(outputs="padded")).items():
                y, slabs = (
                    result if flow.nodes[name].on else to_host(result)[:size],
                    ends[name].slabs,
                )
                outputs[name][rows] = slabs.unpadded(y, 1) if slabs else y
        return flow.map_outputs(outputs.__getitem__)

    def get_weights(self) -> Weights:
        """`{layer: {"kernel": ..., "bias": ...}}`, in shapes that do not depend on the plan."""
        return {name: self._get_layer(name) for name in self.program.layouts}

    def get_params(self) -> Any:
        """For a model from `pt.trace`: the weights, in the tree that its function takes."""
        if not (code := self.plan.dataflow.code):
            raise UsageError("get_params is for a model from pt.trace; call get_weights()")
        return code.params(self.get_weights())

    def weights(self, name: str) -> dict[str, jax.Array]:
        """One layer of `get_weights`, as differentiable arrays, for penalties in a loss.

        On several devices they lie in slabs, so that a sum over them gathers nothing.
        """
        check_name("weights: layers with weights", name, self.program.layouts)
        return self._view(name, _values(self.layers[name]))

    def _view(self, layer: str, leaves: dict[str, Any]) -> dict[str, jax.Array]:
        whole = spans_processes(self.program.mesh) and not self._is_traced(leaves)
        return self.program.compiled.view(layer, whole, leaves, _values(self.tables))

    def as_weights(self, state: Mapping[str, Any]) -> dict[str, dict[str, jax.Array]]:
        """A tree like this network's `nnx.Param` state, such as its gradient, in the names and
        shapes of `get_weights`. Leading axes, as from `vmap`, are kept."""
        if not isinstance(state, Mapping) or "layers" not in state:
            raise UsageError(
                f"as_weights got a {type(state).__name__} without 'layers'; give a tree like "
                "nnx.state(net, nnx.Param), such as the result of nnx.grad"
            )
        return {
            layer: {name: self._as_weight(layer, name, leaf) for name, leaf in own.items()}
            for layer, own in state["layers"].items()
        }

    def _as_weight(self, layer: str, name: str, leaf: Any) -> jax.Array:
        check_name("as_weights: layers with weights", layer, self.program.layouts)
        check_name(f"as_weights: layer {layer!r}", name, self.program.layouts[layer])
        leaf = leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
        own = self.program.layouts[layer][name].whole_shape
        if (leading := leaf.ndim - len(own)) < 0 or leaf.shape[leading:] != own:
            raise UsageError(
                f"as_weights: the {name} of layer {layer!r} has shape {leaf.shape}, but this "
                f"network's leaf has {own}; give a tree that was made for the same plan"
            )

        def view(leaf: jax.Array) -> jax.Array:
            return self._view(layer, {name: leaf})[name]

        return reduce(lambda f, _: jax.vmap(f), range(leading), view)(leaf)

    def set_weights(self, weights: Mapping[str, Mapping[str, Any]]) -> None:
        """Takes what `get_weights` gives, or any part of it. A mistake changes nothing."""
        checked = check_weights("set_weights", self.program.plan.dataflow, weights)
        for layer, arrays in checked.items():
            self._set_layer(layer, arrays)

    def save(self, path: PathLike) -> None:
        """Writes the model and its weights into a folder, for `pt.load` on any devices.

        If the network spans processes, all of them call this, and the first writes.
        """
        self._write(partial(write_network, local_path(path), self.program.plan))

    def export(self, path: PathLike) -> None:
        """Writes inference for any batch size into a file that runs without this package: ONNX for
        `.onnx`, and a serialised `jax.export.Exported` for `.jax`."""
        self._write(exporter(local_path(path), self.plan.model))

    def _write(self, write: Callable[[Any], None]) -> None:
        if spans_processes(self.program.mesh):
            return on_first(write, self._get_layer)
        return write(self._get_layer)

    def _set_layer(self, layer: str, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            leaf = self.program.layouts[layer][name].scatter(self.program.mesh, array)
            self.layers[layer][name].set_value(leaf)

    def _get_layer(self, layer: str) -> dict[str, np.ndarray]:
        return {
            name: layout.gather(self.layers[layer][name].get_value())
            for name, layout in self.program.layouts[layer].items()
        }

    def _put(self, x: Any) -> Any:
        if isinstance(x, jax.core.Tracer):
            return x
        if not isinstance(x, jax.Array):
            return for_device(np.asarray(x))
        mesh = self.program.mesh
        if isinstance(mesh, Mesh) and x.committed and x.devices() != set(mesh.devices.flat):
            return jax.device_put(x, along(mesh, None))
        return x


def without_weights(
    plan: Plan, mesh: Mesh | None = None, kernel: str = "auto", kind: Callable[..., Any] = Network
) -> Network:
    """A network with real tables and abstract weights, for weights that come from elsewhere."""
    network = kind(plan, rngs=nnx.Rngs(0), mesh=mesh, kernel=kernel, _draw=False)
    if network.dropout is not None:
        network.dropout = nnx.Rngs(dropout=0).dropout
    return network


def with_weights(plan: Plan, weights: Weights, seed: int, **options: Any) -> Network:
    """A network that starts from some or all `weights`. Given all, it draws none."""
    layers = plan.dataflow.layers
    lacking = any(name not in weights.get(x.name, {}) for x in layers for name in x.weights)
    network = Network(plan, rngs=nnx.Rngs(seed), _draw=lacking, **options)
    network.set_weights(weights)
    return network


def share_cores(network: Network, networks: int) -> None:
    """Limits its threads, so that this many networks can compute on the machine at once."""
    program = network.program
    network.program = replace(program, backend=program.backend.shared_by(networks))


def start_step(network: Network, frozen: tuple[str, ...], feeds: Feeds, mode: Mode) -> None:
    """Puts it in training mode, for one step."""
    given = {"_summing": mode.summing, "_whole": mode.outputs == "whole", "_pulled": mode.pulled}
    network.train(_frozen=frozen, _feeds=feeds, **given)


def _values(variables: Mapping[str, Any]) -> dict[str, Any]:
    return {k: _values(v) if isinstance(v, dict) else v.get_value() for k, v in variables.items()}
