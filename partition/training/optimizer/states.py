"""An optimiser's state as named arrays, and back. They are Optax's own for `get_weights()`.

A state is held as a list of trees: one for all devices together, or one for each shard. Where a
run has several optimisers, the names of all but the first begin with their owner's.
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from partition.errors import UsageError
from partition.runtime import Network
from partition.runtime.execution.program import ByLayer
from partition.storage import LazyArrays, OnDemand
from partition.training.optimizer.dependence import is_key

if TYPE_CHECKING:  # the shards import this module
    from partition.training.server.division import Division

OUTER = "outer"  # the owner of the state of DiLoCo's outer optimiser


class Public(NamedTuple):
    """The state of an optimiser that sees the weights' public shapes. Each device has it all."""

    public: Any


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path).removeprefix(".public")


def owner_of(name: str) -> str:
    return re.split(r"[.\[]", name, maxsplit=1)[0]


def owned_by(owner: str, state: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    names = (name for name in state if owner_of(name) == owner)
    return OnDemand({x.removeprefix(owner): partial(state.__getitem__, x) for x in names})


def place_of(path: Any) -> tuple[Any, Any]:
    """The layer and the name of the weight that a leaf of the state is kept under, if any."""
    layer, name = [None, None, *(getattr(entry, "key", None) for entry in path)][-2:]
    return layer, name


def weight_of(weights: ByLayer, path: Any) -> Any:
    """The weight whose place in the tree a leaf of the state has, or None."""
    layer, name = place_of(path)
    return weights.get(layer, {}).get(name)


def mirrored(weights: ByLayer, path: Any, pieces: Sequence[Any]) -> tuple[str, str] | None:
    """The weight whose place in the tree and whose layout a leaf of the state has, if any has."""
    if (weight := weight_of(weights, path)) is None or getattr(path[0], "name", None) == "public":
        return None
    held = [piece.shape for piece in pieces if piece.size] or [pieces[0].shape]
    whole = held[0]
    if len(held) > 1:  # they lie end to end, along the axis in which they are short
        axis = next((a for a, n in enumerate(whole) if (n,) != weight.shape[a : a + 1]), 0)
        length = sum(sum(shape[axis : axis + 1]) for shape in held)
        whole = *whole[:axis], length, *whole[axis + 1 :]
    return (path[-2].key, path[-1].key) if whole == weight.shape else None


def export_state(
    network: Network, weights: ByLayer, trees: Sequence[Any], shards: "Division | None" = None
) -> LazyArrays:
    """Leaves that mirror one of the `weights` take its public shape."""
    layouts = network.program.layouts

    def array(path: Any, pieces: Sequence[Any]) -> np.ndarray:
        if not (found := mirrored(weights, path, pieces)):
            return _plain(pieces[0])  # which all shards have alike
        leaf = shards.leaf(*found, [*map(np.asarray, pieces)]) if shards else pieces[0]
        return layouts[found[0]][found[1]].gather(leaf)

    return {name_of(path): partial(array, path, pieces) for path, pieces in _leaves(trees)}


def import_state(
    network: Network,
    weights: ByLayer,
    like: Sequence[Any],
    saved: Mapping[str, np.ndarray],
    shards: "Division | None" = None,
    what: str = "optimiser",
) -> list[Any]:
    """Trees `like` the given ones. A leaf that mirrors a weight is on the network's devices if
    there are no `shards`, and every other leaf is NumPy."""
    program, leaves = network.program, _leaves(like)
    saved = owned_by("", saved)
    names = [name_of(path) for path, _ in leaves]
    if unmatched := sorted(set(names) ^ set(saved)):
        has = "lacks" if unmatched[0] in names else "has"
        raise UsageError(
            f"resume: the run was saved with another {what}, whose state {has} {unmatched[0]}; "
            f"give the {what} that it began with (a schedule or a momentum has a state, and a "
            "fixed rate has none), or start a new run from its weights"
        )

    def pieces(name: str, path: Any, wanted: Sequence[Any]) -> list[Any]:
        array = saved[name]
        if found := mirrored(weights, path, wanted):
            layout = program.layouts[found[0]][found[1]]
            if array.shape == layout.shape:
                leaf = layout.scatter(program.mesh, array).astype(wanted[0].dtype)
                return shards.pieces(*found, leaf) if shards else [leaf]
        elif array.shape == _plain(wanted[0]).shape:
            return [_like(piece, array) for piece in wanted]
        raise UsageError(
            f"resume: the run was saved with another {what}, whose state {name} has the shape "
            f"{array.shape}; give the {what} that it began with, or start a new run from its "
            "weights"
        )

    restored = [pieces(name, *leaf) for name, leaf in zip(names, leaves, strict=True)]
    structure: Any = jax.tree.structure(like[0])
    return [structure.unflatten([each[i] for each in restored]) for i in range(len(like))]


def _leaves(trees: Sequence[Any]) -> list[tuple[Any, list[Any]]]:
    """Each leaf's path, and its piece in every tree."""
    paths = [path for path, _ in jax.tree.leaves_with_path(trees[0])]
    pieces = zip(*map(jax.tree.leaves, trees), strict=True)
    return [(path, list(each)) for path, each in zip(paths, pieces, strict=True)]


def _plain(leaf: Any) -> np.ndarray:
    return np.array(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def _like(leaf: Any, array: np.ndarray) -> Any:
    if is_key(leaf):
        return jax.random.wrap_key_data(jax.numpy.asarray(array), impl=jax.random.key_impl(leaf))
    return array.astype(leaf.dtype)
