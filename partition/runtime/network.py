"""The Flax module that holds a plan's weights and tables on their devices, and runs it."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from partition import planning
from partition.dsl import Model
from partition.dsl.inputs import for_device, name_inputs
from partition.errors import UsageError, check_name, whole_number
from partition.formats import PathLike
from partition.kernels import choose_kernel
from partition.planning import Plan
from partition.runtime.devices import PART, along, check_mesh, device_grid
from partition.runtime.program import ByLayer, Program
from partition.runtime.weights import layouts
from partition.storage import SavedNetwork, write_network

Weights = dict[str, dict[str, np.ndarray]]


class Table(nnx.Variable[jax.Array]):
    """An index table. As a variable it reaches `jit` as an argument, and is not baked in."""


class Network(nnx.Module):
    """A model, running as its plan says. Each weight lives only on its owner.

    Parts lie along the mesh's axis "part", and an axis "replica", if there is one, splits the
    batch. The default mesh is the first `plan.devices` devices. `kernel="xla"` forces the portable
    kernel.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        rngs: nnx.Rngs,
        mesh: Mesh | AbstractMesh | None = None,
        kernel: str = "auto",
    ) -> None:
        if not isinstance(plan, Plan):
            raise UsageError(f"plan is {plan!r}; make one with pt.plan(model, devices, batch_size)")
        if not isinstance(rngs, nnx.Rngs):
            raise UsageError(f"rngs is {rngs!r}; give flax.nnx.Rngs(seed)")
        mesh = Mesh(device_grid(1, plan.devices)[0], (PART,)) if mesh is None else mesh
        check_mesh(mesh, plan.devices)
        self._program = program = Program(plan, mesh, choose_kernel(kernel, mesh))
        key = rngs.params()
        tables = program.make_tables(traced=isinstance(key, jax.core.Tracer))

        def variable(kind: type, spec: PartitionSpec, value: jax.Array) -> Any:
            # With this metadata, the leaves of an abstract network know their shardings too.
            return kind(value, out_sharding=tuple(spec), mesh=mesh, eager_sharding=False)

        weights, by_part = program.initialise(tables, key), along(mesh, PART).spec
        self.layers = nnx.data(jax.tree.map(lambda w: variable(nnx.Param, by_part, w), weights))
        self.tables = nnx.data(
            jax.tree.map(lambda spec, t: variable(Table, spec, t), program.table_specs, tables)
        )

    @property
    def plan(self) -> Plan:
        return self._program.plan

    def __call__(self, x: Any) -> Any:
        """The outputs for `(batch, *input_shape)`, or for a dict of such arrays by input name."""
        inputs = jax.tree.map(self._put, name_inputs(self.plan._graph, x))
        return self._program.run(_values(self.layers), _values(self.tables), inputs)

    def predict(self, x: Any, batch_size: int | None = None) -> Any:
        """The outputs as NumPy arrays, computed in batches (by default, of the plan's size)."""
        graph = self.plan._graph
        inputs = name_inputs(graph, x)
        total = len(next(iter(inputs.values())))
        size = whole_number(
            "batch_size", self.plan.batch_size if batch_size is None else batch_size
        )
        size = max(1, min(size, total))
        outputs = graph.map_outputs(lambda n: np.empty((total, *graph.nodes[n].shape), np.float32))
        for start in range(0, total, size):
            # The last batch overlaps the one before, so that one compiled size serves.
            rows = slice(min(start, total - size), start + size)
            results = self({name: array[rows] for name, array in inputs.items()})
            for output, result in zip(*map(jax.tree.leaves, (outputs, results)), strict=True):
                output[rows] = result
        return outputs

    def get_weights(self) -> Weights:
        """`{layer: {"kernel": ..., "bias": ...}}`, in shapes that do not depend on the plan."""
        return {
            name: self._get_layer(name) for name in self.plan._placements if name in self.layers
        }

    def set_weights(self, weights: Mapping[str, Mapping[str, Any]]) -> None:
        """Takes what `get_weights` gives, or any part of it. A mistake changes nothing."""
        changes = []
        for layer, arrays in weights.items():
            check_name("set_weights: layers with weights", layer, self.layers)
            known = layouts(self.plan._placements[layer])
            if not isinstance(arrays, Mapping):
                raise UsageError(f"set_weights: layer {layer!r} needs a dict with {list(known)}")
            for name, array in arrays.items():
                check_name(f"set_weights: layer {layer!r}", name, known)
                array = np.asarray(array)
                if array.shape != known[name].shape or not np.can_cast(array.dtype, np.longdouble):
                    raise UsageError(
                        f"set_weights: the {name} of layer {layer!r} is {array.dtype} of shape "
                        f"{array.shape}; give real numbers of shape {known[name].shape}"
                    )
                changes.append((self.layers[layer][name], known[name], array))
        for variable, layout, array in changes:
            variable.set_value(layout.scatter(self._program.mesh, array))

    def save(self, path: PathLike) -> None:
        """Writes the model and its weights into a folder, for `pt.load` on any devices."""
        write_network(Path(path), self.plan.model, self.plan.batch_size, self._get_layer)

    def _get_layer(self, layer: str) -> dict[str, np.ndarray]:
        return {
            name: layout.gather(self.layers[layer][name].get_value())
            for name, layout in layouts(self.plan._placements[layer]).items()
        }

    def _put(self, x: Any) -> Any:
        if isinstance(x, jax.core.Tracer):
            return x
        if not isinstance(x, jax.Array):
            return for_device(np.asarray(x))
        mesh = self._program.mesh
        if isinstance(mesh, Mesh) and x.committed and x.devices() != set(mesh.devices.flat):
            return jax.device_put(x, along(mesh, None))
        return x


def load(path: PathLike, devices: int = 1, *, model: Model | None = None) -> Network:
    """Opens what `Network.save` wrote, or a run folder, on any number of devices.

    Loading runs no code: pass `model` if it holds activation functions of your own.
    """
    with closing(SavedNetwork(Path(path), model)) as saved:
        network = without_weights(planning.plan(saved.model, devices, saved.batch_size))
        for layer in network.layers:
            network.set_weights({layer: saved.weights(layer)})
    network.eval()
    return network


def without_weights(plan: Plan, mesh: Mesh | None = None) -> Network:
    """A network with real tables and abstract weights, for weights that come from elsewhere."""
    network = nnx.eval_shape(lambda: Network(plan, rngs=nnx.Rngs(0), mesh=mesh))
    nnx.update(network, {"tables": network._program.make_tables(traced=False)})
    return network


def _values(variables: Any) -> ByLayer:
    return {layer: {k: v.get_value() for k, v in own.items()} for layer, own in variables.items()}
