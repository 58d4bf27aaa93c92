"""A plan as one `shard_map` program, which every device of the mesh runs on its own tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Literal, NamedTuple

import jax
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from partition.dsl.inputs import Weights
from partition.errors import UsageError
from partition.hardware.machine import REUSED_BYTES
from partition.ir.operations import Target
from partition.ir.placement import Placement
from partition.ir.tables import Recipe, Tables, recipes
from partition.kernels.choice import KernelBackend
from partition.kernels.operations import with_huge_pages
from partition.kernels.tangents import with_tangent
from partition.kernels.varying import vary_like
from partition.planning.plans import Plan
from partition.runtime.communication.buckets import one_for_each_replica, stacked
from partition.runtime.execution.boundary import Boundary, Fed
from partition.runtime.execution.interpreter import ByLayer, Interpreter
from partition.runtime.execution.packed import count_examples
from partition.runtime.execution.packing import Packer
from partition.runtime.mesh.devices import PART, REPLICA, along, from_parts, on_every_device
from partition.runtime.weights.initialise import drawing, initialise, salts
from partition.runtime.weights.layouts import Divided, WeightLayout, by_layer
from partition.runtime.weights.narrow import stored_layouts

KEPT_PROGRAMS = 4  # whose compiled code outlives their networks
_MANY_ALIKE = 3


class Summing(NamedTuple):
    """For a step that updates these layers: how the replicas' gradients are added up."""

    all_reduce: str
    layers: tuple[str, ...]


class Mode(NamedTuple):
    """How a program is run."""

    measuring: tuple[str, ...] = ()  # the layers that use the batch's statistics
    summing: Summing | None = None
    outputs: Literal["sharded", "whole", "padded"] = "sharded"
    pulled: tuple[str, ...] = ()  # the layers that are given only the rows that the batch touches


class Compiled(NamedTuple):
    """A program's methods of these names, under `jit`."""

    initialise: Callable[..., ByLayer]
    view: Callable[..., dict[str, Array]]
    run: Callable[..., tuple[Any, ByLayer]]


@dataclass(frozen=True)
class Program:
    """All of a network that does not change: its plan, its devices and its kernel."""

    plan: Plan
    mesh: Mesh | AbstractMesh
    backend: KernelBackend
    stored: str = "float32"  # the type of the kernels. With any other, it is for inference

    @cached_property
    def compiled(self) -> Compiled:
        """Shared with recent equal programs."""
        return _compiled(self)

    @cached_property
    def layouts(self) -> dict[str, dict[str, WeightLayout]]:
        """Of the layers that have weights."""
        return by_layer(self.plan, partial(stored_layouts, dtype=self.stored))

    @property
    def _target(self) -> Target:
        return Target(self.backend.costs, self.plan.batch_size)

    @cached_property
    def _recipes(self) -> Tables:
        return recipes(self.plan.step, self._target)

    @cached_property
    def _distinct(self) -> dict[Recipe, str]:
        """A name for each table that a network holds."""
        recipes = dict.fromkeys(jax.tree.leaves(self._recipes))
        return {recipe: str(number) for number, recipe in enumerate(recipes)}

    @cached_property
    def _table_names(self) -> Tables:
        return jax.tree.map(self._distinct.__getitem__, self._recipes)

    def by_primitive(self, tables: Tables) -> Tables:
        return jax.tree.map(tables.__getitem__, self._table_names)

    @property
    def boundary(self) -> Boundary:
        return Boundary(self.mesh)

    @cached_property
    def packer(self) -> Packer:
        """For calls on a batch of graphs. A feeder has its own."""
        return Packer(self.plan.dataflow, self.boundary)

    @property
    def table_specs(self) -> Any:
        return {name: _spec(self.mesh, x) for x, name in self._distinct.items()}

    def shardings(self, weights: Any) -> dict[str, dict[str, NamedSharding]]:
        """For some or all weights, given as any tree `{layer: names}`."""
        return {
            layer: {name: along(self.mesh, self.layouts[layer][name].axis) for name in names}
            for layer, names in weights.items()
        }

    def specs(self, weights: Any) -> Any:
        return jax.tree.map(lambda sharding: sharding.spec, self.shardings(weights))

    def real_rows(self, weights: ByLayer) -> Weights:
        """For those of `weights` that are padded: each device's rows before its padding."""
        return {
            layer: {
                name: layout.real
                for name, layout in self.layouts[layer].items()
                if name in own and isinstance(layout, Divided) and layout.parts.padded
            }
            for layer, own in weights.items()
        }

    def make_tables(self, *, traced: bool) -> Tables:
        make = _table_when_run if traced else _table
        return {name: make(recipe, self.mesh) for recipe, name in self._distinct.items()}

    def abstract_weights(self) -> Any:
        """What `initialise` gives, as shapes."""

        def abstract(layout: WeightLayout) -> jax.ShapeDtypeStruct:
            sharding = along(self.mesh, layout.axis)
            return jax.ShapeDtypeStruct(layout.whole_shape, layout.dtype, sharding=sharding)

        return jax.tree.map(abstract, self.layouts)

    def draw(self, tables: Tables, key: Array) -> ByLayer:
        """The first weights. Layers drawn alike share one program, and the rest another."""
        if code := self.plan.dataflow.code:
            return jax.tree.map(lambda x, w: x.scatter(self.mesh, w), self.layouts, code.start)
        places, kinds = (
            by_layer(self.plan, lambda x: {x.node.name: x}),
            list[tuple[Any, list[str]]](),
        )
        salted = by_layer(self.plan, salts)
        for name, own in places.items():
            kind = [(drawing(place), self._table_names[k]) for k, place in own.items()]
            if not (alike := next((names for each, names in kinds if each == kind), [])):
                kinds.append((kind, alike))
            alike.append(name)
        groups = [names for _, names in kinds if len(names) >= _MANY_ALIKE]
        rest = self.layouts.keys() - {name for names in groups for name in names}
        weights = self.compiled.initialise(tables, key, {k: salted[k] for k in rest})
        for names in groups:
            for name in names:
                drawn = self.compiled.initialise(tables, key, {names[0]: salted[name]})
                weights[name] = drawn[names[0]]
        return weights

    def initialise(self, tables: Tables, key: Array, salts: ByLayer) -> ByLayer:
        def body(tables: Tables, key: Array, salts: ByLayer) -> ByLayer:
            def draw(place: Placement) -> dict[str, Array]:
                return initialise(place, own[place.node.name], key, salts[place.node.scope])

            own = self.by_primitive(tables)
            return by_layer(self.plan, draw, salts)

        specs, result = (self.table_specs, PartitionSpec(), PartitionSpec()), self.specs(salts)
        draw = jax.shard_map(body, mesh=self.mesh, in_specs=specs, out_specs=result)
        return draw(tables, key, salts)

    def view(self, layer: str, whole: bool, weights: dict[str, Array], tables: Tables) -> Any:
        """One layer's weights as users see them: in slabs, unless they must be `whole`."""
        own = self.by_primitive(tables)
        tables = by_layer(
            self.plan, lambda x: dict.fromkeys(x.node.weights, own[x.node.name]), [layer]
        )
        layouts = self.layouts[layer]
        found = {k: layouts[k].view(self.mesh, tables[layer][k], x) for k, x in weights.items()}
        whole = whole and not self.mesh.explicit_axes  # on which they are so already
        return jax.lax.with_sharding_constraint(found, along(self.mesh, None)) if whole else found

    def run(
        self,
        weights: ByLayer,
        tables: Tables,
        inputs: dict[str, Array | Fed],
        key: Array | None,
        mode: Mode,
    ) -> tuple[Any, ByLayer]:
        """Each output by its layer's name, and the new running statistics.

        Inputs are `(batch, *shape)`. Dropout needs a `key`.
        """
        if code := self.plan.dataflow.code:
            return code.run(self, weights, tables, inputs, mode)
        step, boundary, summing = self.plan.step, self.boundary, mode.summing
        batch, flow = boundary.batch(count_examples(inputs)), self.plan.dataflow
        measuring = mode.measuring if batch.total else ()
        running = {name: self.plan.dataflow.running[name] for name in measuring}
        if self.stored == "float32":
            weights = self._paged(weights, summing.layers if summing else [*weights])
        else:
            weights, inputs = _for_inference(self.stored, (weights, inputs))
        stacks = self._stacks(weights, summing) if summing and batch.replicas > 1 else {}
        packed = {*flow.graphs, *(x.name for x in flow.nodes.values() if x.on)}
        entered = {
            k: boundary.enter_packed(x) if k in packed else boundary.enter(step.inputs[k], x)
            for k, x in inputs.items()
        }
        arrays, input_specs = ({k: pair[i] for k, pair in entered.items()} for i in range(2))
        output_specs = {
            name: boundary.packed_specs(None)
            if name in packed
            else boundary.sharding(1 + op.slabs.axis if op.slabs else None, REPLICA).spec
            for name, op in step.outputs.items()
        }

        def on_device(weights: ByLayer, stacks: ByLayer, tables: Tables, own: Any, key: Any) -> Any:
            tables, own = self.by_primitive(tables), dict(own)
            graphs = {name: own.pop(name).on_device() for name in flow.graphs}
            for node in flow.primitives if graphs else ():
                if on := node.on or node.source.on:
                    tables[node.name] = graphs[on.graph.name].tables(node, on, tables[node.name])
            own = {
                k: x.astype(jax.numpy.float32)[:, :, None]
                if k in packed
                else boundary.arrive(step.inputs[k], inputs[k], x, tables.get(k), self.backend)
                for k, x in own.items()
            }
            weights = self._varying(weights, stacks, tables, own)
            given = weights, tables, batch, key, measuring, summing.layers if summing else ()
            interpreter = Interpreter(self.backend, self._target, self.layouts, *given, mode.pulled)
            return interpreter.run(step, own)

        weight_specs = self.specs(weights), stacked(self.specs(stacks))
        outputs, statistics = jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=(*weight_specs, self.table_specs, input_specs, PartitionSpec()),
            out_specs=(output_specs, self.specs(running)),
        )(weights, stacks, tables, arrays, key)
        for name in step.outputs.keys() - packed if mode.outputs != "padded" else ():
            whole, op = mode.outputs == "whole", step.outputs[name]
            outputs[name] = boundary.leave(op.slabs, outputs[name], batch.total, whole)
        return outputs, statistics

    def _paged(self, weights: ByLayer, trained: Sequence[str]) -> ByLayer:
        """Asks for huge pages, if each step maps its memory afresh. The request needs a result to
        hang on, and takes the smallest gradient."""
        running = self.plan.dataflow.running
        own = [(w.size, n, k) for n in trained for k, w in weights[n].items() if n not in running]
        if not own or self.plan.costs.temporary_bytes <= 2 * REUSED_BYTES:
            return weights
        _, layer, name = min(own)
        paged = with_huge_pages(self.backend, weights[layer][name])
        return weights | {layer: weights[layer] | {name: paged}}

    def _stacks(self, weights: ByLayer, summing: Summing) -> ByLayer:
        running = self.plan.dataflow.running
        chosen = {
            layer: {k: w for k, w in weights[layer].items() if k not in running.get(layer, ())}
            for layer in summing.layers
        }
        specs = self.specs(chosen)
        in_order = {layer: specs[layer] for layer in summing.layers}
        return one_for_each_replica(chosen, in_order, self.plan, self.mesh, summing.all_reduce)

    def _varying(self, weights: ByLayer, stacks: ByLayer, tables: Tables, inputs: Any) -> ByLayer:
        """Marks the weights as differing between devices. JAX then sums each one's gradient once,
        here, and not at each use."""

        def varying(layer: str, name: str, w: Array) -> Array:
            if name in self.plan.dataflow.running.get(layer, ()):
                return w
            w = stacks[layer][name][0] if name in stacks.get(layer, {}) else w
            return vary_like(w, tables[layer]["sites"], *jax.tree.leaves(inputs))

        return {n: {k: varying(n, k, w) for k, w in own.items()} for n, own in weights.items()}


def _spec(mesh: Mesh | AbstractMesh, recipe: Recipe) -> PartitionSpec:
    return along(mesh, None if recipe.shared else PART).spec


def _table(recipe: Recipe, mesh: Mesh | AbstractMesh) -> Array:
    if recipe.shared:
        return on_every_device(mesh, recipe.make(0))
    return from_parts(mesh, recipe.shape, recipe.make)


def _table_when_run(recipe: Recipe, mesh: Mesh | AbstractMesh) -> Array:
    """For a network that is being traced: an abstract one then never makes its tables."""

    def body() -> Array:
        result = jax.ShapeDtypeStruct(recipe.shape, recipe.dtype)
        device = jax.lax.axis_index(PART) if _spec(mesh, recipe) else jax.numpy.int32(0)
        return jax.pure_callback(recipe.make, result, device, vmap_method="sequential")

    return jax.shard_map(body, mesh=mesh, in_specs=(), out_specs=_spec(mesh, recipe))()


def _no_tangent(stored: str, *_: Any) -> Any:
    raise UsageError(
        f"a network that was loaded with dtype={stored!r} is for inference, and has no "
        "derivatives; load it with dtype='float32'"
    )


@with_tangent(_no_tangent, static=1)
def _for_inference(stored: str, operands: Any) -> Any:
    return operands


@lru_cache(KEPT_PROGRAMS)
def _compiled(program: Program) -> Compiled:
    """A cache of our own, since `jit` would keep a static argument and its code for ever."""
    own = replace(program)  # which has no `compiled`, so no cycle keeps the code alive
    return Compiled(
        jax.jit(own.initialise),
        jax.jit(own.view, static_argnums=(0, 1)),
        jax.jit(own.run, static_argnums=4),
    )
