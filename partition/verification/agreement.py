"""Runs a plan and the one-device plan from the same seed, and measures how far apart they are."""

import math
from collections.abc import Mapping

import jax
import numpy as np
from flax import nnx

from partition.planning.making import plan as make_plan
from partition.planning.plans import Plan
from partition.training.examples.feeding import Feeder
from partition.training.stepping.objective import Objective
from partition.verification.probe import probe_job, random_batch

EXAMPLES = 4

Arrays = Mapping[str, list[np.ndarray]]


def bytes_to_compare(plan: Plan) -> int:
    """Both networks' gradients, one's weights, and room to turn a layer into its public shape."""
    costs = plan.costs.memory
    activations = costs.activations * EXAMPLES // plan.batch_size
    return 5 * 4 * plan.model.num_parameters + plan.devices * (costs.tables + activations)


def differences(plan: Plan, kernel: str) -> tuple[dict[str, float], dict[str, float]]:
    """Of each output, and of each layer's gradient: the norm of the difference over the norm."""
    other = "xla" if plan.devices == 1 and kernel != "xla" else "auto"  # and so not itself
    alone = _results(make_plan(plan.model, 1, plan.batch_size, dtype=plan.dtype), other)
    split = _results(plan, kernel)
    return _relative(split[0], alone[0]), _relative(split[1], alone[1])


def _results(plan: Plan, kernel: str) -> tuple[Arrays, Arrays]:
    """The outputs in inference mode, and the gradients in training mode."""
    job, batch = probe_job(plan, kernel), random_batch(plan, EXAMPLES)
    network = job.network()
    outputs, names = network.predict(batch.arrays), plan.dataflow.outputs
    outputs = {names: outputs} if isinstance(names, str) else outputs
    objective = Objective(job, network)
    batch = Feeder(network.program).place(batch, EXAMPLES)
    _, gradient, _ = jax.jit(objective.gradient)(job.leaves(network), objective.tables, batch)
    nnx.update(network, {"layers": gradient})
    gradients = {
        layer: [array for name, array in network._get_layer(layer).items() if name in trained]
        for layer, trained in gradient.items()
    }
    return {name: [y] for name, y in outputs.items()}, gradients


def _relative(found: Arrays, expected: Arrays) -> dict[str, float]:
    def norm(arrays: list[np.ndarray]) -> float:
        return math.sqrt(sum(np.einsum("i,i", x.ravel(), x.ravel(), dtype=float) for x in arrays))

    norms = {name: norm(arrays) for name, arrays in expected.items()}
    # A gradient that is zero but for rounding has no scale of its own.
    least = max(norms.values(), default=0) * 1e-4 + 1e-30
    return {
        name: norm([a - b for a, b in zip(found[name], arrays, strict=True)])
        / (norms[name] + least)
        for name, arrays in expected.items()
    }
