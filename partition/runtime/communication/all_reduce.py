"""Ways to sum one flat buffer over the replicas, inside a `shard_map`, for any number of them.

Each adds a value up on one replica and hands the sum round, so all replicas end with the same bits.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from partition.runtime.mesh.devices import REPLICA


class _Groups(NamedTuple):
    """The first `replicas`, in groups of `size` whose members lie `stride` apart."""

    replicas: int
    size: int
    stride: int = 1

    @property
    def place(self) -> Array:
        """This replica's, in its group."""
        return lax.axis_index(REPLICA) // self.stride % self.size

    def send(self, x: Array, to: Callable[[int], int]) -> Array:
        """From each place in a group, to the place that `to` gives."""
        places = [replica // self.stride % self.size for replica in range(self.replicas)]
        pairs = [
            (r, r + (to(place) % self.size - place) * self.stride) for r, place in enumerate(places)
        ]
        return lax.ppermute(x, REPLICA, pairs)


Sum = Callable[[Array], Array]

_put = partial(lax.dynamic_update_index_in_dim, axis=0)


def _in_slices(x: Array, count: int, total: Sum) -> Array:
    """Calls `total` on the buffer as `count` rows."""
    return total(jnp.pad(x, (0, -len(x) % count)).reshape(count, -1)).reshape(-1)[: len(x)]


def _ring(x: Array, groups: _Groups, between: Sum = lambda own: own) -> Array:
    """Each slice goes round once to be summed, through `between`, and round again to be copied."""
    size, place = groups.size, groups.place

    def onward(x: Array) -> Array:
        return groups.send(x, lambda place: place + 1)

    def total(slices: Array) -> Array:
        def add(turn: Array, so_far: Array) -> Array:
            return onward(so_far) + slices[(place - 1 - turn) % size]

        def copy(turn: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
            arrived = onward(carried[0])
            return arrived, _put(carried[1], arrived, (place - turn) % size)

        own = between(lax.fori_loop(1, size, add, slices[(place - 1) % size]))
        return lax.fori_loop(1, size, copy, (own, _put(slices, own, place)))[1]

    return between(x) if size == 1 else _in_slices(x, size, total)


def _halve_and_double(x: Array, groups: _Groups, distance: int) -> Array:
    """Partners swap halves, each sums its half with ever nearer partners, and they swap back."""
    if not distance:
        return x
    mine = groups.place // distance % 2

    def swap(half: Array) -> Array:
        return groups.send(half, lambda place: place ^ distance)

    def total(halves: Array) -> Array:
        own = _halve_and_double(halves[mine] + swap(halves[1 - mine]), groups, distance // 2)
        return _put(_put(halves, own, mine), swap(own), 1 - mine)

    return _in_slices(x, 2, total)


def _among_first(count: int, x: Array, total: Sum) -> Array:
    """Each further replica leaves its buffer with one of the first `count`, and gets the sum."""
    pairs = [(extra, extra - count) for extra in range(count, lax.axis_size(REPLICA))]
    if not pairs:
        return total(x)
    summed = total(x + lax.ppermute(x, REPLICA, pairs))
    returned = lax.ppermute(summed, REPLICA, [pair[::-1] for pair in pairs])
    return jnp.where(lax.axis_index(REPLICA) < count, summed, returned)


def native(x: Array, replicas: int, together: int) -> Array:
    return lax.psum(x, REPLICA)


def ring(x: Array, replicas: int, together: int) -> Array:
    return _ring(x, _Groups(replicas, replicas))


def halving_doubling(x: Array, replicas: int, together: int) -> Array:
    power = 1 << replicas.bit_length() - 1
    return _among_first(power, x, lambda x: _halve_and_double(x, _Groups(power, power), power // 2))


def shuffle(x: Array, replicas: int, together: int) -> Array:
    """Each replica sums one slice, as a parameter server would, and all gather the slices."""

    def total(slices: Array) -> Array:
        return lax.all_gather(lax.all_to_all(slices, REPLICA, 0, 0).sum(0), REPLICA)

    return _in_slices(x, replicas, total)


def hierarchical(x: Array, replicas: int, together: int) -> Array:
    """A ring among the replicas that are `together` in a host. Only their slices cross hosts."""
    hosts = replicas // together
    inside, across = _Groups(hosts * together, together), _Groups(hosts * together, hosts, together)
    return _among_first(
        inside.replicas, x, lambda x: _ring(x, inside, lambda own: _ring(own, across))
    )


ALL_REDUCES = {f.__name__: f for f in (native, ring, halving_doubling, shuffle, hierarchical)}
