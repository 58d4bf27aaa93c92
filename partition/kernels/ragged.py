"""The table of a layer whose sites have unequal numbers of connections."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Ragged(NamedTuple):
    """Connections in order of their output site. Those past `starts[-1]` are padding, and -1."""

    starts: Array  # [sites + 1]: where each output site's connections begin
    sources: Array  # [connections]: the input site of each
    targets: Array  # [connections]: the output site of each
    by_source: Array  # [connections]: their numbers, in order of their input site
    readers: Array  # [connections]: `targets`, in that order
    source_starts: Array  # [inputs + 1]: where each input site's begin in `by_source`

    def reversed(self) -> "Ragged":
        """From the targets to the sources, for a forward pass only."""
        ends = self.sources.at[self.by_source].get(mode="fill", wrap_negative_indices=False)
        return self._replace(starts=self.source_starts, sources=self.readers, targets=ends)

    def towards(self, sources: bool) -> tuple[Array, Array, Array | None]:
        """For sums at one end: the starts of its rows, the sites that they read, and the numbers of
        their connections unless those are in order."""
        if sources:
            return self.source_starts, self.readers, self.by_source
        return self.starts, self.sources, None


class End(NamedTuple):
    """The sites at one end of those connections: their targets, or their sources."""

    sites: Array  # [connections]: that of each
    starts: Array  # [sites + 1]: where each site's connections begin in the `order`
    order: Array | None = None  # [connections]: their numbers, unless they are in order already


Table = Array | Ragged


def count_sites(table: Table) -> int:
    return len(table.starts) - 1 if isinstance(table, Ragged) else len(table)


def for_each_site(table: Table, bias: Array) -> Array:
    """A bias with one row serves all sites."""
    return bias if len(bias) > 1 else jnp.broadcast_to(bias, (count_sites(table), bias.shape[1]))
