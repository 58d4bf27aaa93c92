"""A training job for any model, on random data, whose loss depends on every output value."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from partition.data import Batch, Examples, open_data
from partition.errors import UsageError
from partition.ir.nodes import Node
from partition.planning.plans import Plan
from partition.runtime import Network
from partition.training.job import Job
from partition.training.optimizer.named import named_optimizer


def probe_job(plan: Plan, kernel: str = "auto") -> Job:
    source = open_data(random_batch(plan, 1).arrays, "")["train"]
    examples = Examples(source, plan.dataflow, "", None)
    return Job(plan, examples, _loss, named_optimizer("adagrad"), seed=0, kernel=kernel)


def probe_batch(plan: Plan, size: int, dense: Callable[[tuple[int, ...]], Any]) -> Batch:
    """A sparse input gets random ids, and any other `dense(shape)`."""
    inputs = plan.dataflow.inputs
    if plan.dataflow.graphs:
        raise UsageError(
            "a model with a GraphInput has a program for each size of batch; to measure or verify "
            "one, build the model with a fixed matrix in its place"
        )
    arrays = {x.name: _random_ids(x, size) if x.sparse else dense((size, *x.shape)) for x in inputs}
    return Batch(arrays, size, 0)


def random_batch(plan: Plan, size: int) -> Batch:
    return probe_batch(plan, size, partial(np.random.default_rng(0).random, dtype=np.float32))


def _random_ids(node: Node, size: int) -> Any:
    """As many as a plan expects."""
    ids = np.random.default_rng(0).integers(node.shape[0], size=size * node.features)
    starts = np.arange(size + 1) * node.features
    return sparse.csr_array((np.ones(len(ids), np.float32), ids, starts), (size, *node.shape))


def _loss(net: Network, batch: dict[str, Any]) -> Any:
    """The squared distance from targets that differ by place and example, and take no memory.

    It is the batch's mean for each example, so that it adds up one number for each output.
    """

    def distance(y: jax.Array) -> jax.Array:
        example, *places = jnp.indices(y.shape, sparse=True)
        target = sum((a + 1) * place for a, place in enumerate(places)) % 7 / 10 + example % 3 / 10
        # The barrier keeps a GPU's compiler from merging the sums of several outputs.
        return jnp.full(len(y), jax.lax.optimization_barrier(((y - target) ** 2).mean()))

    return sum(map(distance, jax.tree.leaves(net(batch))))
