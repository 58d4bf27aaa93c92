"""A plan as one `shard_map` program, which every device of the mesh runs on its own tables."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from partition.kernels import Kernel
from partition.planning import Plan
from partition.runtime.devices import PART, REPLICA, along
from partition.runtime.exchange import fetch, make_whole
from partition.runtime.initialise import initialise
from partition.runtime.layers import Share, compute
from partition.runtime.tables import Recipe, recipes

ByLayer = dict[str, dict[str, Array]]


@dataclass(frozen=True)
class Program:
    """The static half of a network. Equal programs share their compiled code."""

    plan: Plan
    mesh: Mesh | AbstractMesh
    kernel: Kernel

    @cached_property
    def _recipes(self) -> dict[str, dict[str, Recipe]]:
        outputs = self.plan._graph.output_names
        return {name: recipes(p, name in outputs) for name, p in self.plan._placements.items()}

    @property
    def table_specs(self) -> Any:
        return jax.tree.map(lambda recipe: along(self.mesh, recipe.axis).spec, self._recipes)

    def make_tables(self, *, traced: bool) -> ByLayer:
        make = Recipe.when_run if traced else Recipe.now
        return jax.tree.map(lambda recipe: make(recipe, self.mesh), self._recipes)

    @partial(jax.jit, static_argnums=0)
    def initialise(self, tables: ByLayer, key: Array) -> ByLayer:
        def body(tables: ByLayer, key: Array) -> ByLayer:
            return {
                name: initialise(place, tables[name], key)
                for name, place in self.plan._placements.items()
                if place.node.weights
            }

        specs, result = (self.table_specs, PartitionSpec()), along(self.mesh, PART).spec
        return jax.shard_map(body, mesh=self.mesh, in_specs=specs, out_specs=result)(tables, key)

    @partial(jax.jit, static_argnums=0)
    def run(self, weights: ByLayer, tables: ByLayer, inputs: dict[str, Array]) -> Any:
        """The model's outputs for inputs `(batch, *shape)`."""
        batch = len(next(iter(inputs.values())))
        extra = -batch % self.mesh.shape.get(REPLICA, 1)
        spec = along(self.mesh, REPLICA).spec

        def enter(x: Array) -> Array:
            if extra:  # copies of a real example, since zeros may have no finite gradient
                x = jnp.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1), mode="edge")
            return self._lay_out(x, REPLICA)

        def leave(y: Array) -> Array:
            return self._lay_out(y, None)[:batch] if extra else y

        specs = along(self.mesh, PART).spec, self.table_specs, spec
        program = jax.shard_map(self._on_device, mesh=self.mesh, in_specs=specs, out_specs=spec)
        return jax.tree.map(leave, program(weights, tables, jax.tree.map(enter, inputs)))

    def _lay_out(self, x: Array, axis: str | None) -> Array:
        """On a mesh with explicit axes, JAX moves nothing unless it is told to."""
        return jax.reshard(x, along(self.mesh, axis)) if self.mesh.explicit_axes else x

    def _on_device(self, weights: ByLayer, tables: ByLayer, inputs: dict[str, Array]) -> Any:
        values = {name: x.astype(jnp.float32) for name, x in inputs.items()}
        for name, place in self.plan._placements.items():
            with jax.named_scope(name):
                with jax.named_scope("fetch"):
                    x = fetch(self.kernel, place, tables[name], values[place.source.name])
                share = Share(self.kernel, place, tables[name], weights.get(name, {}))
                values[name] = compute(place.node.layer, share, x)
        for name in self.plan._graph.output_names:
            place = self.plan._placements[name]
            if place.result_parts is not None:
                values[name] = make_whole(self.kernel, place, tables[name], values[name])
        return self.plan._graph.map_outputs(values.__getitem__)
