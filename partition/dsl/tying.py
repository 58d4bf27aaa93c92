"""Layers that can use the weights of an earlier layer of their kind."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from partition.dsl import arguments
from partition.dsl.calls import Layer
from partition.errors import UsageError
from partition.ir.dataflow import LayerNode
from partition.ir.nodes import Node
from partition.ir.primitive import Primitive


@dataclass(frozen=True)
class Tieable(Layer):
    """Its expansion is one primitive."""

    tied_to: arguments.Name = field(default=None, kw_only=True)

    def _expand_among(self, earlier: Mapping[str, LayerNode], *sources: Node) -> Primitive:
        own = self._expand(*sources)
        if self.tied_to is None:
            return own
        holder = self._holder(earlier).result
        if own.source.sparse or holder.source.sparse:
            raise UsageError(
                f"it is tied to {holder.name!r}, but a layer on a sparse input cannot be tied; "
                "give each its own kernel, or put both inputs' ids into one matrix"
            )
        if own.weights != holder.weights:
            raise UsageError(
                f"it needs weights of the shapes {own.weights}, but {holder.name!r} has "
                f"{holder.weights}; give both the same sizes and use_bias"
            )
        divided = own.params["kernel"].per != "layer"
        if own.edges != holder.edges:
            raise UsageError(f"its matrix is not that of {holder.name!r}; give both the same one")
        if holder.params["kernel"].per != own.params["kernel"].per or (
            divided and holder.source.features != own.source.features
        ):
            raise UsageError(
                f"its input has shape {own.source.shape}, and that of {holder.name!r} "
                f"{holder.source.shape}; bring them to one shape, such as with pt.Flatten()"
            )
        own.params = {name: replace(x, tied_to=holder.name) for name, x in own.params.items()}
        own.follows = holder.name if divided else None
        return own

    def _holder(self, earlier: Mapping[str, LayerNode]) -> LayerNode:
        alike = {name: node for name, node in earlier.items() if type(node.layer) is type(self)}
        if self.tied_to not in alike:
            raise UsageError(
                f"tied_to is {self.tied_to!r}, but the {type(self).__name__} layers before it are "
                f"{list(alike)}; name one of those"
            )
        return alike[alike[self.tied_to].tied_to or self.tied_to]
