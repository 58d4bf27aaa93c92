"""A reduction by a function of the user."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from partition.errors import UsageError
from partition.ir.connectivity import Edges, Window
from partition.ir.nodes import Node, Param
from partition.ir.operations import Compute, Target
from partition.ir.parts import Parts
from partition.ir.primitive import Primitive
from partition.ir.tables import Recipe, Tables
from partition.primitives.deferred import Array, Context, OnnxContext, jnp, kernels, lax


class ReduceWith(Primitive):
    """For each site and example, `function(weights, x, mask)` of all the rows that it reads."""

    def __init__(
        self,
        function: Callable[..., Any],
        x: Node,
        reads: Window | Edges,
        features: int,
        params: Mapping[str, Param],
    ) -> None:
        super().__init__((*reads.grid, features), [x], [reads], params)
        self.function, self.mixes = function, bool(params)

    def tables(self, compute: Compute, target: Target, usual: Tables) -> Tables:
        """On a graph, "groups" has the slots of the sites by their padded number of connections."""
        if not self.edges:
            return usual
        parts, widths, groups = compute.place.parts, _widths(self.edges.degrees), {}
        for width in np.unique(widths).tolist():
            most = int(np.bincount(parts.owners[widths == width]).max())
            groups[str(width)] = Recipe((most,), _members, (self.edges, parts, width))
        return usual | {"groups": groups}

    def run(self, c: Context, *operands: Array) -> Array:
        by_kind: dict[str, dict[str, Array]] = {"site": {}, "connection": {}, "layer": {}}
        for name, param in self.params.items():
            by_kind[param.per][name] = c.weights[name]
        if graph := c.reads.get("graph"):
            members = {int(width): slots for width, slots in c.tables["groups"].items()}
            groups = kernels.Groups(graph["starts"], graph["sources"], members)
        else:
            count, width = (taps := c.reads["taps"]).shape
            slots = jnp.where(c.tables["sites"] >= 0, lax.iota(jnp.int32, count), -1)
            starts = lax.iota(jnp.int32, count + 1) * width
            groups = kernels.Groups(starts, taps.ravel(), {width: slots})
            by_tap = by_kind["connection"].items()
            by_kind["connection"] = {k: lax.collapse(w, 0, 2) for k, w in by_tap}
        given = kernels.Operands(operands[0], **by_kind)
        return kernels.map_sites(self._site, self.features, groups, given)

    def _site(self, weights: dict[str, Array], x: Array, mask: Array) -> Array:
        try:
            y = self.function(weights, x, mask)
        except Exception as error:
            shapes = {name: weight.shape for name, weight in weights.items()}
            error.add_note(
                f"The function of layer {self.scope!r} is called as function(weights, x, mask), "
                f"for one site and one example, with the shapes {shapes}, {x.shape} and "
                f"{mask.shape}."
            )
            raise
        if getattr(y, "shape", None) not in [(self.features,), *[()] * (self.features == 1)]:
            found = f"the shape {y.shape}" if hasattr(y, "shape") else f"a {type(y).__name__}"
            raise UsageError(
                f"layer {self.scope!r}: its function gave {found}; it must give one site's "
                f"features for one example, an array of shape {(self.features,)}"
            )
        return kernels.vary_like(jnp.asarray(y, x.dtype).reshape(self.features), x)

    def export(self, c: OnnxContext, *operands: str) -> str:
        c.refuse("it calls a function of your own on each site's connections")


def _widths(degrees: np.ndarray) -> np.ndarray:
    """Powers of two, so that padding at most doubles the connections."""
    return 2 ** np.ceil(np.log2(np.maximum(degrees, 1))).astype(np.int64)


def _members(edges: Edges, parts: Parts, width: int, device: int) -> np.ndarray:
    return np.flatnonzero(_widths(edges.degrees[parts.sites(device)]) == width)
