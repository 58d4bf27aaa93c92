"""Group normalisation."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from partition.dsl.arguments import Count, NotNegative
from partition.dsl.calls import Layer
from partition.dsl.layers.norms import normalised, scale_and_bias
from partition.errors import UsageError
from partition.ir.nodes import Node
from partition.ir.primitive import Primitive
from partition.primitives import Rows, Total, Whole
from partition.primitives.deferred import lax


@dataclass(frozen=True)
class GroupNorm(Layer):
    """Normalises each example over all sites and a group of consecutive features (Wu and He 2018).

        y = (x − mean) / √(variance + epsilon) × scale + bias

    There is a scale and a bias for each feature.
    """

    num_groups: Count
    _: KW_ONLY
    epsilon: NotNegative = 1e-6

    def _expand(self, x: Node) -> Primitive:
        if x.shape[-1] % self.num_groups:
            raise UsageError(
                f"num_groups is {self.num_groups}, which does not divide the {x.shape[-1]} "
                f"features of its input {x.shape}; give a number that does"
            )
        params = scale_and_bias(x)
        if x.is_vector:  # its features are its sites, so no total over those gives a group's
            y = Whole(self._standardise, x)
            return Rows(lambda y, scale, bias: y * scale + bias, y, params=params, finite=True)
        return normalised(x, self.epsilon, params, lambda y, _: Total(y, groups=self.num_groups))

    def _standardise(self, x: Any) -> Any:
        groups = x.reshape(self.num_groups, len(x) // self.num_groups, x.shape[2])
        centred = groups - groups.mean(1, keepdims=True)
        variance = (centred**2).mean(1, keepdims=True)
        return (centred * lax.rsqrt(variance + self.epsilon)).reshape(x.shape)
