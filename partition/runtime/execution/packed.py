"""A batch of graphs as the devices take it: one graph for each replica, whose tables are data.

A value on it is `[row, feature, 1]`. A device's rows are in order of their examples.
"""

from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from partition.errors import UsageError
from partition.ir.connectivity import Edges, On
from partition.ir.halos import Rounds
from partition.ir.primitive import Primitive
from partition.ir.tables import Tables
from partition.kernels.buffers import add_at
from partition.kernels.ragged import End, Ragged

jax.tree_util.register_static(Rounds)

KINDS = "site", "connection"


class Sizes(NamedTuple):
    """The room on each device. A program is compiled for each."""

    sites: int
    connections: int
    rounds: Rounds

    def lengths(self, examples: int) -> dict[str, int]:
        """Of the tables. A row's "number" is that within its example."""
        halo, found = sum(x.size for x in self.rounds.each), dict[str, int]()
        for kind, rows in zip(KINDS, self[:2], strict=True):
            found |= {f"{kind} numbers": rows, f"{kind} examples": rows}
            found |= {f"{kind} starts": examples + 1}
        lists = dict.fromkeys(["sources", "targets", "by_source", "readers"], self.connections)
        starts = {"starts": self.sites + 1, "source_starts": self.sites + halo + 1}
        return found | lists | starts | {"send": halo}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """What a loss gets for a `GraphInput`. Each value on it is an array `(rows, features)`."""

    tables: Any  # [replica × part, ...]: all of them, end to end
    values: Any  # [replica × part, connection]: the matrices' own, if the model reads them
    counts: Any  # [replica, kind, example]: of each example's rows
    sizes: Sizes = field(metadata={"static": True})
    total: int = field(metadata={"static": True})  # the examples

    def __len__(self) -> int:
        return self.total

    def rows(self, connections: bool) -> int:
        """Of a value, with padding. Different kinds of value never have equally many."""
        return len(self.tables) * (self.sizes.connections if connections else self.sizes.sites)

    def sum(self, x: Array) -> Array:
        """Of a value on the sites or on the connections: the sum of each example's own rows."""
        replicas, _, size = self.counts.shape
        examples = self._split()[f"{KINDS[self._kind(x)]} examples"]
        zeros = jnp.zeros((size, *x.shape[1:]), x.dtype)
        own = jax.vmap(add_at, (None, 0, 0))(
            zeros, examples, x.reshape(examples.shape + x.shape[1:])
        )
        return lax.collapse(own.reshape(replicas, -1, *zeros.shape).sum(1), 0, 2)[: self.total]

    def mean(self, x: Array) -> Array:
        """Likewise. It is 0 for an example that has no rows."""
        counts = self.counts[:, self._kind(x)].reshape(-1, *[1] * (x.ndim - 1))[: self.total]
        return (sums := self.sum(x) * 1.0) / jnp.maximum(counts, 1).astype(sums.dtype)

    def holds(self, x: Any) -> bool:
        return jnp.shape(x)[:1] in [(self.rows(False),), (self.rows(True),)]

    def _kind(self, x: Array) -> int:
        if not self.holds(x):
            raise UsageError(
                f"a value of shape {jnp.shape(x)} does not lie on this batch's graph; give one "
                f"with {self.rows(False)} rows for sites, or {self.rows(True)} for connections"
            )
        return int(len(x) == self.rows(True))

    def _split(self) -> dict[str, Array]:
        lengths = self.sizes.lengths(self.counts.shape[2])
        return dict(zip(lengths, lax.split(self.tables, [*lengths.values()], 1), strict=True))

    def on_device(self) -> "OnDevice":
        values = None if self.values is None else self.values[0]
        own = {name: x[0] for name, x in self._split().items()}
        return OnDevice(own, values, self.counts[0], self.sizes.rounds)


class OnDevice(NamedTuple):
    own: dict[str, Array]
    values: Array | None
    counts: Array
    rounds: Rounds

    def tables(self, node: Primitive, on: On, typical: Tables) -> Tables:
        """For a primitive whose work lies there, in place of those of the plan's graph."""
        own, kind = self.own, KINDS[on.connections]
        graph = {name: own[name] for name in Ragged._fields}
        halo = {"graph": graph, "send": own["send"], "rounds": self.rounds}
        links = {str(i): halo for i, x in enumerate(node.reads) if isinstance(x, Edges)}
        return typical | {
            "sites" if node.on else "work": own[f"{kind} numbers"],
            "examples": End(own[f"{kind} examples"], own[f"{kind} starts"]),
            "counts": self.counts[int(on.connections)],
            "links": typical["links"] | links,
            "graph": graph,
            "data": self.values,
        }


def count_examples(arrays: dict[str, Any]) -> int:
    graphs = (x for x in arrays.values() if isinstance(x, Packed))
    return len(next(chain(graphs, arrays.values())))


def by_example(arrays: dict[str, Any], losses: Any) -> Any:
    """Losses for the rows of a graph become each example's mean. Others stay as they are."""
    own = (x for x in arrays.values() if isinstance(x, Packed) and x.holds(losses))
    return graph.mean(losses) if (graph := next(own, None)) and np.ndim(losses) == 1 else losses
