"""Layers that can use the weights of an earlier layer of their kind."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from partition.dsl import arguments
from partition.dsl.nodes import Layer, LayerNode, Node, Wiring
from partition.errors import UsageError


@dataclass(frozen=True)
class Tieable(Layer):
    tied_to: str | None = field(default=None, kw_only=True)

    def _wire_among(self, earlier: Mapping[str, Node], *sources: Node) -> Wiring:
        wiring = self._wire(*sources)
        if arguments.name("tied_to", self.tied_to) is None:
            return wiring
        holder = self._holder(earlier)
        if wiring.looks_up or holder.wiring.looks_up:
            raise UsageError(
                f"it is tied to {holder.name!r}, but a layer on a sparse input cannot be tied; "
                "give each its own kernel, or put both inputs' ids into one matrix"
            )
        own, source = LayerNode("", wiring.shape, self, (), wiring), earlier[holder.inputs[0]]
        if own.weights != holder.weights:
            raise UsageError(
                f"it needs weights of the shapes {own.weights}, but {holder.name!r} has "
                f"{holder.weights}; give both the same sizes and use_bias"
            )
        divided = wiring.weights["kernel"].per != "layer"
        if own.edges != holder.edges:
            raise UsageError(f"its matrix is not that of {holder.name!r}; give both the same one")
        if holder.wiring.weights["kernel"].per != wiring.weights["kernel"].per or (
            divided and source.features != sources[0].features
        ):
            raise UsageError(
                f"its input has shape {sources[0].shape}, and that of {holder.name!r} "
                f"{source.shape}; bring them to one shape, such as with pt.Flatten()"
            )
        return replace(
            wiring,
            tied_to=holder.name,
            borrowed=tuple(wiring.weights),
            follows=holder.name if divided else None,
        )

    def _holder(self, earlier: Mapping[str, Node]) -> LayerNode:
        alike = {
            name: node
            for name, node in earlier.items()
            if isinstance(node, LayerNode) and type(node.layer) is type(self)
        }
        if self.tied_to not in alike:
            raise UsageError(
                f"tied_to is {self.tied_to!r}, but the {type(self).__name__} layers before it are "
                f"{list(alike)}; name one of those"
            )
        return alike[alike[self.tied_to].wiring.tied_to or self.tied_to]
