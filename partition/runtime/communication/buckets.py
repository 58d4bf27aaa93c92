"""Sums the replicas' gradients by a chosen all-reduce, packed into flat buckets.

The gradient of an array that replicas share is summed by JAX's own collective. So each replica is
given the weights as its own row of a stack, which moves nothing, and the sum is that step's
backward pass.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from partition.kernels.forms import linear
from partition.planning.plans import Plan
from partition.runtime.communication.all_reduce import ALL_REDUCES
from partition.runtime.mesh.devices import REPLICA

BUCKET_VALUES = 1 << 18  # a larger array is a bucket by itself, which needs no copy


def stacked(specs: Any) -> Any:
    return jax.tree.map(lambda spec: PartitionSpec(REPLICA, *spec), specs)


def one_for_each_replica(
    weights: Any, specs: Any, plan: Plan, mesh: Mesh | AbstractMesh, all_reduce: str
) -> Any:
    """`weights`, with a first axis along the replicas. They are packed in the order of `specs`."""
    replicas = mesh.shape[REPLICA]
    together = plan.hardware.devices_per_host // plan.devices
    if plan.hardware.name == "cpu" or not 1 < together < replicas:  # hosts give no two levels
        together = math.isqrt(replicas)

    @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=stacked(specs))
    def stack(weights: Any) -> Any:
        return jax.tree.map(lambda w: lax.pcast(w, REPLICA, to="varying")[None], weights)

    # No type can show that messages from replica to replica leave all of them with the same sum.
    @jax.shard_map(mesh=mesh, in_specs=(stacked(specs),), out_specs=specs, check_vma=False)
    def total(gradients: Any) -> Any:
        sums: Any = {layer: {} for layer in specs}
        # The last layer's gradient is ready first.
        arrays = {(a, b): gradients[a][b][0] for a in reversed(specs) for b in specs[a]}
        for bucket in _buckets(arrays):
            flat = _pack([array.ravel() for array in bucket.values()])
            flat = ALL_REDUCES[all_reduce](flat, replicas, together) if flat.size else flat
            pieces = lax.split(flat, [array.size for array in bucket.values()])
            for ((layer, name), array), piece in zip(bucket.items(), pieces, strict=True):
                sums[layer][name] = piece.reshape(array.shape)
        return sums

    with jax.named_scope("all_reduce"):
        return linear(stack, total, weights)


def _pack(arrays: list[Array]) -> Array:
    """XLA's CPU code for a fused `concatenate` moves one value at a time."""
    flat, start = jnp.zeros(sum(map(len, arrays)), arrays[0].dtype), 0
    for array in arrays:
        flat, start = lax.dynamic_update_slice(flat, array, [start]), start + len(array)
    return flat


def _buckets(arrays: dict[Any, Array]) -> Iterator[dict[Any, Array]]:
    bucket: dict[Any, Array] = {}
    filled = 0
    for key, array in arrays.items():
        if bucket and filled + array.size > BUCKET_VALUES:
            yield bucket
            bucket, filled = {}, 0
        bucket[key], filled = array, filled + array.size
    if bucket:
        yield bucket
